"""The model on one packed row: pure functions of fixed-shape arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtrl_jax.algorithms.packing import TARGETS_PER_TOKEN, Row, pad
from mtrl_jax.algorithms.tokens import Tokens
from mtrl_jax.model.attention import Visibility, attend, plan_visibility
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.logprobs import target_logprobs
from mtrl_jax.model.transformer import Weights, forward, output_embedding

RowLoss = Callable[[Tokens], tuple[Array, dict[str, Array]]]
"""A sum over the tokens whose weight is not 0, and any of the `MEANS` over them."""
MEANS = ("clip_frac", "logprob_gap")


class PaddedRow(NamedTuple):
    tokens: Any
    positions: Any
    slots: Any
    """Where on the trunk stack each token's keys and values go; beyond it for a leaf's."""
    view: Visibility
    sources: Any
    """Of the targets; -1 for padding."""
    labels: Any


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
    return PaddedRow(
        tokens=pad(row.tree.values, length),
        positions=pad(positions, length),
        slots=pad(positions if row.children else nodes[:0], length, trunk_capacity),
        view=plan_visibility(pad(nodes, length, -1), first, end, tile, block),
        sources=pad(row.targets.source, TARGETS_PER_TOKEN * length, -1),
        labels=pad(row.targets.label, TARGETS_PER_TOKEN * length),
    )


def pad_targets(row: Row, length: int, tokens: Tokens) -> Tokens:
    """The row's share of a batch's tokens. Padding has weight 0."""

    def share(values: np.ndarray) -> np.ndarray:
        return pad(values[row.targets.number], TARGETS_PER_TOKEN * length)

    return jax.tree.map(share, tokens.replace(episodes=0))


def empty_trunk(config: ModelConfig, capacity: int, zero: Array) -> Array:
    return jnp.full((config.layers, capacity, 2, config.kv_heads, config.head_size), zero)


def empty_totals(trainable: Weights, trunk: Array, zero: Array) -> Gradients:
    weights, trunk = jax.tree.map(lambda array: jnp.full(array.shape, zero), (trainable, trunk))
    return Gradients(weights, trunk, dict.fromkeys(("loss", "targets", *MEANS), zero))


def push_trunk(config: ModelConfig, weights: Weights, row: PaddedRow, trunk: Array) -> Array:
    """The stack with this trunk row's keys and values on top."""
    _, kv = _hidden_and_kv(config, weights, row, trunk)
    return trunk.at[:, row.slots].set(kv, mode="drop")


def score_row(
    config: ModelConfig,
    with_entropy: bool,
    weights: Weights,
    temperature: Array,
    row: PaddedRow,
    trunk: Array,
) -> tuple[Array, Array, Array]:
    """The log-probs and entropies of the row's targets, and its tokens' keys and values."""
    hidden, kv = _hidden_and_kv(config, weights, row, trunk)
    head = output_embedding(config, weights)
    targets = row.sources, row.labels
    return *target_logprobs(config, head, hidden, *targets, temperature, with_entropy), kv


def row_scores(config: ModelConfig, with_entropy: bool, *inputs: Any) -> Array:
    """`score_row`'s log-probs and entropies: [2, targets]."""
    return jnp.stack(score_row(config, with_entropy, *inputs)[:2])


def add_row_gradient(
    config: ModelConfig,
    row_loss: RowLoss,
    with_entropy: bool,
    trainable: Weights,
    frozen: Weights,
    temperature: Array,
    row: PaddedRow,
    targets: Tokens,
    trunk: Array,
    totals: Gradients,
) -> Gradients:
    """Add a row's gradient. A trunk row also passes back what the rows beneath it left for it."""
    from_beneath = totals.trunk.at[:, row.slots].get(mode="fill", fill_value=0.0)
    count = (targets.weights != 0).sum(dtype=jnp.float32)

    def loss_of(trainable: Weights, trunk: Array) -> tuple[Array, dict[str, Array]]:
        weights = trainable | frozen
        logprobs, entropies, kv = score_row(config, with_entropy, weights, temperature, row, trunk)
        loss, means = row_loss(targets.replace(logprobs=logprobs, entropies=entropies))
        sums = {name: count * means.get(name, 0.0) for name in MEANS}
        return loss + (kv * from_beneath).sum(), sums | {"loss": loss, "targets": count}

    gradients, sums = jax.grad(loss_of, argnums=(0, 1), has_aux=True)(trainable, trunk)
    totals = totals._replace(trunk=totals.trunk.at[:, row.slots].set(0.0, mode="drop"))
    return jax.tree.map(jnp.add, totals, Gradients(gradients[0], gradients[1], sums))


def _hidden_and_kv(
    config: ModelConfig, weights: Weights, row: PaddedRow, trunk: Array
) -> tuple[Array, Array]:
    def attend_row(queries: Array, kv: Array, _: None, stack: Array) -> tuple[Array, None, Array]:
        return attend(queries, jnp.concatenate([stack, kv]), row.view, config.dtype), None, kv

    hidden, _, kv = forward(config, weights, row.tokens, row.positions, attend_row, None, trunk)
    return hidden, kv
