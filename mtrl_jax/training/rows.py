"""The model on one packed row: pure functions of fixed-shape arrays."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtrl_jax.algorithms.losses import SUMS, Objective
from mtrl_jax.algorithms.packing import TARGETS_PER_TOKEN, Row, Targets, pad
from mtrl_jax.model.attention import Visibility, attend, plan_visibility
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.logprobs import target_logprobs
from mtrl_jax.model.transformer import Weights, forward, output_embedding


class PaddedRow(NamedTuple):
    tokens: Any
    positions: Any
    slots: Any
    """Where on the trunk stack each token's keys and values go; beyond it for a leaf's."""
    view: Visibility
    targets: Targets


class Gradients(NamedTuple):
    """Sums over the rows done so far."""

    weights: Weights
    trunk: Array
    sums: dict[str, Array]


def pad_row(row: Row, length: int, trunk_capacity: int, tile: int, block: int) -> PaddedRow:
    nodes = np.arange(len(row), dtype=np.int32)
    positions = row.tree.depths + np.int32(row.depth)
    # The keys are the trunk stack, whose first `depth` entries all tokens see, then the row's own.
    trunk_end = pad(np.full(row.depth, length, np.int32), trunk_capacity)
    first = np.concatenate([np.zeros_like(trunk_end), pad(nodes, length, length)])
    end = np.concatenate([trunk_end, pad(row.tree.subtree_end, length)])
    tile, block = int(np.gcd(length, tile)), int(np.gcd(len(end), block))
    room = TARGETS_PER_TOKEN * length
    targets = Targets(*(pad(column, room) for column in row.targets))
    return PaddedRow(
        tokens=pad(row.tree.values, length),
        positions=pad(positions, length),
        slots=pad(positions if row.children else nodes[:0], length, trunk_capacity),
        view=plan_visibility(pad(nodes, length, -1), first, end, tile, block),
        targets=targets._replace(source=pad(row.targets.source, room, -1)),
    )


def empty_totals(
    config: ModelConfig, capacity: int, trainable: Weights, zero: Array
) -> tuple[Array, Gradients]:
    """An empty trunk stack, and gradients of 0."""
    trunk = jnp.full((config.layers, capacity, 2, config.kv_heads, config.head_size), zero)
    zeros = jax.tree.map(lambda weight: jnp.full(weight.shape, zero), trainable)
    return trunk, Gradients(zeros, trunk, dict.fromkeys(SUMS, zero))


def push_trunk(config: ModelConfig, weights: Weights, row: PaddedRow, trunk: Array) -> Array:
    """The stack with this trunk row's keys and values on top."""
    _, kv = _hidden_and_kv(config, weights, row, trunk)
    return trunk.at[:, row.slots].set(kv, mode="drop")


def row_logprobs(
    config: ModelConfig, weights: Weights, temperature: Array, row: PaddedRow, trunk: Array
) -> Array:
    hidden, _ = _hidden_and_kv(config, weights, row, trunk)
    head, targets = output_embedding(config, weights), row.targets
    return target_logprobs(config, head, hidden, targets.source, targets.label, temperature)[0]


def add_row_gradient(
    config: ModelConfig,
    objective: Objective,
    trainable: Weights,
    frozen: Weights,
    temperature: Array,
    row: PaddedRow,
    trunk: Array,
    totals: Gradients,
) -> Gradients:
    """Add a row's gradient. A trunk row also passes back what the rows beneath it left for it."""
    from_beneath = totals.trunk.at[:, row.slots].get(mode="fill", fill_value=0.0)

    def row_loss(trainable: Weights, trunk: Array) -> tuple[Array, dict[str, Array]]:
        weights = trainable | frozen
        hidden, kv = _hidden_and_kv(config, weights, row, trunk)
        logprobs, entropies = target_logprobs(
            config,
            output_embedding(config, weights),
            hidden,
            row.targets.source,
            row.targets.label,
            temperature,
            with_entropy=bool(objective.entropy_coef or objective.exploration_coef),
        )
        loss, sums = objective(logprobs, entropies, row.targets)
        return loss + (kv * from_beneath).sum(), sums

    gradients, sums = jax.grad(row_loss, argnums=(0, 1), has_aux=True)(trainable, trunk)
    totals = totals._replace(trunk=totals.trunk.at[:, row.slots].set(0.0, mode="drop"))
    return jax.tree.map(jnp.add, totals, Gradients(gradients[0], gradients[1], sums))


def _hidden_and_kv(
    config: ModelConfig, weights: Weights, row: PaddedRow, trunk: Array
) -> tuple[Array, Array]:
    def attend_row(queries: Array, kv: Array, _: None, stack: Array) -> tuple[Array, None, Array]:
        return attend(queries, jnp.concatenate([stack, kv]), row.view, config.dtype), None, kv

    hidden, _, kv = forward(config, weights, row.tokens, row.positions, attend_row, None, trunk)
    return hidden, kv
