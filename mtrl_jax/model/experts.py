"""A mixture of experts (Shazeer et al. 2017) that computes an expert only for its own tokens.

The choices are sorted by expert and cut into tiles, and a grouped product runs each tile through
its expert. No token is dropped, and no shape depends on the routes. `lax.ragged_dot` would do the
same, but it computes every expert for every token, on a CPU and before JAX 0.12 on a GPU.
"""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from mtrl_jax.model import hopper
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.families import Experts
from mtrl_jax.model.grouped import Groups, grouped_linear, uses_kernel
from mtrl_jax.model.placement import AXIS

SMALLEST_TILE, LARGEST_TILE = 16, 512


class Bank(NamedTuple):
    """One layer's experts, within a stack of layers.

    A scan would copy each layer's experts out of the stack, which takes far longer than running the
    few that are chosen.
    """

    weights: Any
    """By name, each [layers, experts, ...]: `gate_up_proj`, `down_proj`, and any biases."""
    layer: Any

    @property
    def size(self) -> int:
        return self.weights["down_proj"].shape[1]


def route(experts: Experts, scores: Array) -> tuple[Array, Array]:
    """Each token's experts and their shares: both [tokens, active]."""
    best, choices = jax.lax.top_k(scores, experts.active)
    total = jax.nn.logsumexp(best if experts.renormalised else scores, axis=-1, keepdims=True)
    return choices, jnp.exp(best - total)


def mix_experts(config: ModelConfig, bank: Bank, x: Array, choices: Array, shares: Array) -> Array:
    """The chosen experts' outputs, added up by their shares: [tokens, width].

    When sharded, each device runs the experts that it holds.
    """
    devices = jax.sharding.get_abstract_mesh().shape.get(AXIS, 1)
    if devices == 1 or bank.size % devices:
        return _mix(config, bank, x, choices, shares)

    def on_device(bank: Bank, x: Array, choices: Array, shares: Array) -> Array:
        first = jax.lax.axis_index(AXIS) * bank.size
        return _mix(config, bank, x, choices - first, shares)[None]

    split, whole = PartitionSpec(AXIS), PartitionSpec()
    specs = Bank(PartitionSpec(None, AXIS), whole), whole, whole, whole
    spread = jax.shard_map(on_device, in_specs=specs, out_specs=split, check_vma=False)
    return spread(bank, x, choices, shares).sum(0)


def _mix(config: ModelConfig, bank: Bank, x: Array, choices: Array, shares: Array) -> Array:
    assert config.experts
    chex.assert_shape([choices, shares], (len(x), config.experts.active))
    groups, picks = _sort_into_tiles(bank, choices, _tile_rows(config, choices))
    tokens = picks // choices.shape[1]

    def project(name: str, inputs: Array) -> Array:
        outputs = grouped_linear(config, inputs, bank.weights[name], groups)
        if (biases := bank.weights.get(f"{name}_bias")) is None:
            return outputs
        return outputs + biases[bank.layer, groups.experts][:, None]

    inner = project("gate_up_proj", _take(x, tokens))
    if config.experts.clamp:
        limit, slope = config.experts.clamp
        gate, up = jnp.minimum(inner[..., ::2], limit), jnp.clip(inner[..., 1::2], -limit, limit)
        gated = gate * jax.nn.sigmoid(slope * gate) * (up + 1)
    else:
        gate, up = jnp.split(inner, 2, axis=-1)
        gated = jax.nn.silu(gate) * up
    outputs = project("down_proj", gated) * _take(shares.ravel(), picks)[..., None]
    return jnp.zeros_like(x).at[tokens].add(outputs, mode="drop")


def _tile_rows(config: ModelConfig, choices: Array) -> int:
    """About half of an average expert's load, so that about a fifth of the rows are padding."""
    assert config.experts
    half_load = 1 << max(choices.size // config.experts.count // 2, 1).bit_length() - 1
    if uses_kernel(config):
        return min(max(half_load, hopper.BLOCK), hopper.LARGEST_TILE)
    return min(max(half_load, SMALLEST_TILE), LARGEST_TILE, len(choices))


def _sort_into_tiles(bank: Bank, choices: Array, rows: int) -> tuple[Groups, Array]:
    """The choices that this bank serves, as indices [tiles, rows] into the flattened `choices`.

    Those that pad a tile lie beyond them.
    """
    order = jnp.argsort(choices.ravel())
    bounds = (choices.ravel() < jnp.arange(bank.size + 1)[:, None]).sum(1)
    tiles_before = jnp.cumulative_sum(-(-jnp.diff(bounds) // rows), include_initial=True)
    # Each expert that is chosen leaves at most one tile partly empty.
    tiles = jnp.arange(min(choices.size // rows + bank.size, choices.size))
    experts = jnp.minimum((tiles_before <= tiles[:, None]).sum(1) - 1, bank.size - 1)
    places = (bounds[experts] + (tiles - tiles_before[experts]) * rows)[:, None] + jnp.arange(rows)
    picks = jnp.where(places < bounds[experts + 1, None], _take(order, places), choices.size)
    return Groups(bank.layer, experts, tiles_before[-1]), picks


def _take(values: Array, index: Any) -> Array:
    return values.at[index].get(mode="fill", fill_value=0)
