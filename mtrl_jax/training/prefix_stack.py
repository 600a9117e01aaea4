"""The stack on which rows leave their keys, values and recurrent states for the rows beneath.

Keys and values lie at their depth, and states at their row's level. A second stack of the same
shape sums the gradients by them. These small programs move data between the stacks and the rows, so
a row's own programs depend on the depth of its prefix, and not on the size of the stack.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtrl_jax.algorithms.packing import NOWHERE, Row, pad
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.kept import Kept, kept_shapes


class Place(NamedTuple):
    """Where a row stands on the stack. A row without children leaves nothing there."""

    slots: Any  # [tokens]: for its keys and values
    level: Any  # of the states that it starts from. Level 0 is empty
    next_level: Any  # for its final states


def place_of(row: Row, length: int) -> Place:
    depths = row.tree.depths + np.int32(row.depth)
    if not row.children:
        return Place(pad(depths[:0], length, NOWHERE), np.int32(row.level), np.int32(NOWHERE))
    return Place(pad(depths, length, NOWHERE), np.int32(row.level), np.int32(row.level + 1))


def empty_stack(
    config: ModelConfig, capacity: int, levels: int, kv_dtype: str, zero: Array
) -> Kept:
    return [
        {
            name: jnp.full(shape, zero, kv_dtype if name == "kv" else "float32")
            for name, shape in shapes.items()
        }
        for shapes in kept_shapes(config, capacity, levels)
    ]


def read_prefix(size: int, stack: Kept, place: Place) -> Kept:
    """What a row sees of the rows above it, with the keys and values padded to `size`."""

    def read(path: Any, array: Array) -> Array:
        return array[:, :size] if _is_kv(path) else array[:, place.level]

    return jax.tree.map_with_path(read, stack)


def push(stack: Kept, place: Place, kept: Kept) -> Kept:
    def write(path: Any, array: Array, new: Array) -> Array:
        return _top(path, array, place).set(new.astype(array.dtype), mode="drop")

    return jax.tree.map_with_path(write, stack, kept)


def read_top(gradients: Kept, place: Place) -> Kept:
    """The gradient that the rows beneath have left for this row."""
    return jax.tree.map_with_path(
        lambda path, array: _top(path, array, place).get(mode="fill", fill_value=0), gradients
    )


def pass_up(gradients: Kept, place: Place, by_prefix: Kept) -> Kept:
    """Clears a finished row's place, and adds its gradient to those of the rows above."""

    def add(path: Any, array: Array, new: Array) -> Array:
        array = _top(path, array, place).set(0, mode="drop")
        above = slice(new.shape[1]) if _is_kv(path) else place.level
        return array.at[:, above].add(new)

    return jax.tree.map_with_path(add, gradients, by_prefix)


def _top(path: Any, array: Array, place: Place) -> Any:
    return array.at[:, place.slots if _is_kv(path) else place.next_level]


def _is_kv(path: Any) -> bool:
    return path[-1].key == "kv"
