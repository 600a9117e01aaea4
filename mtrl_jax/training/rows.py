"""The model on one packed row: pure functions of fixed-shape arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtrl_jax.algorithms.packing import TARGETS_PER_TOKEN, Row, pad
from mtrl_jax.algorithms.tokens import Tokens
from mtrl_jax.model.attention import Keys, Queries, Visibility, attend, plan_visibility
from mtrl_jax.model.config import Attention, Mixer, ModelConfig
from mtrl_jax.model.kept import Kept, kept_shapes
from mtrl_jax.model.logprobs import target_logprobs
from mtrl_jax.model.recurrence import Branches, recur
from mtrl_jax.model.transformer import Weights, forward, output_embedding

RowLoss = Callable[[Tokens], tuple[Array, dict[str, Array]]]
"""A sum over the tokens whose weight is not 0, and any of the `MEANS` over them."""
MEANS = ("clip_frac", "logprob_gap")
NOWHERE = 1 << 30


class PaddedRow(NamedTuple):
    tokens: Any
    positions: Any
    slots: Any
    """Where on the trunk stack each token's keys and values go; `NOWHERE` for a leaf's."""
    views: dict[int, Visibility]
    """By sliding window."""
    branches: Branches
    level: Any
    """Where on the stack the recurrent states lie from which the row starts. Level 0 is empty."""
    next_level: Any
    """Where its final states go, [1]; `NOWHERE` for a leaf's."""
    sources: Any
    """Of the targets; -1 for padding."""
    labels: Any


class Gradients(NamedTuple):
    """Sums over the rows done so far."""

    weights: Weights
    trunk: Kept
    sums: dict[str, Array]


def pad_row(
    config: ModelConfig, row: Row, length: int, trunk_capacity: int, tile: int, block: int
) -> PaddedRow:
    nodes = np.arange(len(row), dtype=np.int32)
    positions = row.tree.depths + np.int32(row.depth)
    queries = Queries(pad(nodes, length, -1), pad(positions, length))
    # The keys are the trunk stack, whose first `depth` entries all tokens see, then the row's own.
    trunk_end = pad(np.full(row.depth, length, np.int32), trunk_capacity)
    trunk = Keys(np.zeros_like(trunk_end), trunk_end, np.arange(trunk_capacity, dtype=np.int32))
    own = Keys(pad(nodes, length, length), pad(row.tree.subtree_end, length), queries.position)
    keys = Keys(*map(np.concatenate, zip(trunk, own, strict=True)))
    tile, block = int(np.gcd(length, tile)), int(np.gcd(len(keys.end), block))
    return PaddedRow(
        tokens=pad(row.tree.values, length),
        positions=queries.position,
        slots=pad(positions if row.children else nodes[:0], length, NOWHERE),
        views={w: plan_visibility(queries, keys, tile, block, w) for w in config.sliding_windows},
        branches=Branches(pad(row.tree.parents(), length, -1), own.end, nodes[-1]),
        level=np.int32(row.level),
        next_level=np.array([row.level + 1 if row.children else NOWHERE], np.int32),
        sources=pad(row.targets.source, TARGETS_PER_TOKEN * length, -1),
        labels=pad(row.targets.label, TARGETS_PER_TOKEN * length),
    )


def pad_targets(row: Row, length: int, tokens: Tokens) -> Tokens:
    """The row's share of a batch's tokens. Padding has weight 0."""

    def share(values: np.ndarray) -> np.ndarray:
        return pad(values[row.targets.number], TARGETS_PER_TOKEN * length)

    return jax.tree.map(share, tokens.replace(episodes=0))


def empty_trunk(config: ModelConfig, capacity: int, levels: int, zero: Array) -> Kept:
    shapes = kept_shapes(config, capacity, levels)
    return [{name: jnp.full(shape, zero) for name, shape in own.items()} for own in shapes]


def empty_totals(trainable: Weights, trunk: Kept, zero: Array) -> Gradients:
    weights, trunk = jax.tree.map(lambda array: jnp.full(array.shape, zero), (trainable, trunk))
    return Gradients(weights, trunk, dict.fromkeys(("loss", "targets", *MEANS), zero))


def push_trunk(config: ModelConfig, weights: Weights, row: PaddedRow, trunk: Kept) -> Kept:
    """The stack with what the rows beneath need of this trunk row on top."""
    _, kept = _hidden_and_kept(config, weights, row, trunk)
    return _at_top(lambda top, own: top.set(own, mode="drop"), row, trunk, kept)


def score_row(
    config: ModelConfig,
    with_entropy: bool,
    weights: Weights,
    temperature: Array,
    row: PaddedRow,
    trunk: Kept,
) -> tuple[Array, Array, Kept]:
    """The log-probs and entropies of the row's targets, and what rows beneath would need of it."""
    hidden, kept = _hidden_and_kept(config, weights, row, trunk)
    head = output_embedding(config, weights)
    targets = row.sources, row.labels
    return *target_logprobs(config, head, hidden, *targets, temperature, with_entropy), kept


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
    trunk: Kept,
    totals: Gradients,
) -> Gradients:
    """Add a row's gradient. A trunk row also passes back what the rows beneath it left for it."""
    from_beneath = _at_top(lambda top: top.get(mode="fill", fill_value=0.0), row, totals.trunk)
    count = (targets.weights != 0).sum(dtype=jnp.float32)

    def loss_of(trainable: Weights, trunk: Kept) -> tuple[Array, dict[str, Array]]:
        inputs = trainable | frozen, temperature, row, trunk
        logprobs, entropies, kept = score_row(config, with_entropy, *inputs)
        loss, means = row_loss(targets.replace(logprobs=logprobs, entropies=entropies))
        sums = {name: count * means.get(name, 0.0) for name in MEANS}
        passed_back = jax.tree.map(lambda own, its: (own * its).sum(), kept, from_beneath)
        return loss + sum(jax.tree.leaves(passed_back)), sums | {"loss": loss, "targets": count}

    gradients, sums = jax.grad(loss_of, argnums=(0, 1), has_aux=True)(trainable, trunk)
    totals = totals._replace(
        trunk=_at_top(lambda top: top.set(0.0, mode="drop"), row, totals.trunk)
    )
    return jax.tree.map(jnp.add, totals, Gradients(gradients[0], gradients[1], sums))


def _at_top(action: Callable[..., Array], row: PaddedRow, trunk: Kept, *others: Kept) -> Kept:
    """Applies `action` to the places on the stack that belong to this row."""

    def apply(path: Any, stack: Array, *own: Array) -> Array:
        return action(stack.at[:, row.slots if path[-1].key == "kv" else row.next_level], *own)

    return jax.tree.map_with_path(apply, trunk, *others)


def _hidden_and_kept(
    config: ModelConfig, weights: Weights, row: PaddedRow, trunk: Kept
) -> tuple[Array, Kept]:
    def mix(mixer: Mixer, inputs: Any, stack: Any) -> tuple[Array, Any]:
        if isinstance(mixer, Attention):
            with_trunk = inputs._replace(kv=jnp.concatenate([stack["kv"], inputs.kv]))
            outputs = attend(with_trunk, row.views[mixer.sliding_window], config.dtype)
            return outputs, {"kv": inputs.kv}
        start = {name: levels[row.level] for name, levels in stack.items()}
        outputs, final = recur(mixer, inputs, start, row.branches)
        return outputs, {name: part[None] for name, part in final.items()}

    return forward(config, weights, row.tokens, row.positions, mix, trunk)
