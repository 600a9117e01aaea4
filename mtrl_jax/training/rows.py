"""The model on one packed row: pure functions of fixed-shape arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtrl_jax.algorithms.packing import TARGETS_PER_TOKEN, Row, pad
from mtrl_jax.algorithms.tokens import Tokens
from mtrl_jax.model import cudnn
from mtrl_jax.model.attention import HEAD_AXES, Keys, Queries, Visibility, attend, plan_visibility
from mtrl_jax.model.config import Attention, Mixer, ModelConfig
from mtrl_jax.model.fused_attention import Tree, attend_fused
from mtrl_jax.model.kept import Kept
from mtrl_jax.model.logprobs import head_gradient, target_logprobs
from mtrl_jax.model.placement import by_heads
from mtrl_jax.model.recurrence import Branches, recur
from mtrl_jax.model.transformer import Weights, forward, output_embedding, output_name

RowLoss = Callable[[Tokens], tuple[Array, dict[str, Array]]]
"""A sum over the tokens whose weight is not 0, and any of the `MEANS` over them."""
MEANS = ("clip_frac", "logprob_gap")


class Tiling(NamedTuple):
    queries: int
    keys: int
    """In one product of `attend`."""
    skips_blocks: bool
    """That takes a loop whose length varies, at each turn of which a GPU waits for the host."""


class PaddedRow(NamedTuple):
    tokens: Any
    positions: Any
    depth: Any
    """The length of the shared prefix that the row hangs below."""
    views: dict[int, Visibility]
    """By sliding window."""
    branches: Branches
    sources: Any
    """Of the targets; -1 for padding."""
    labels: Any


class Gradients(NamedTuple):
    """Sums over the rows done so far."""

    weights: Weights
    sums: dict[str, Array]


def pad_row(
    config: ModelConfig, row: Row, length: int, prefix_size: int, tiling: Tiling
) -> PaddedRow:
    """The row is padded to `length` tokens, and its shared prefix to `prefix_size`."""
    nodes = np.arange(len(row), dtype=np.int32)
    queries = Queries(pad(nodes, length, -1), pad(row.tree.depths + np.int32(row.depth), length))
    # The keys are the prefix, which all tokens see, and then the row's own.
    prefix_end = pad(np.full(row.depth, length, np.int32), prefix_size)
    prefix = Keys(np.zeros_like(prefix_end), prefix_end, np.arange(prefix_size, dtype=np.int32))
    in_row = Keys(pad(nodes, length, length), pad(row.tree.subtree_end, length), queries.position)
    keys = Keys(*map(np.concatenate, zip(prefix, in_row, strict=True)))
    tile, block = int(np.gcd(length, tiling.queries)), int(np.gcd(len(keys.end), tiling.keys))
    views = {w: plan_visibility(queries, keys, tile, block, w) for w in config.sliding_windows}
    if not tiling.skips_blocks:
        views = {window: view._replace(visit_count=None) for window, view in views.items()}
    return PaddedRow(
        tokens=pad(row.tree.values, length),
        positions=queries.position,
        depth=np.int32(row.depth),
        views=views,
        branches=Branches(pad(row.tree.parents(), length, -1), in_row.end, nodes[-1]),
        sources=pad(row.targets.source, TARGETS_PER_TOKEN * length, -1),
        labels=pad(row.targets.label, TARGETS_PER_TOKEN * length),
    )


def pad_targets(row: Row, length: int, tokens: Tokens) -> Tokens:
    """The row's share of a batch's tokens. Padding has weight 0."""

    def share(values: np.ndarray) -> np.ndarray:
        return pad(values[row.targets.number], TARGETS_PER_TOKEN * length)

    return jax.tree.map(share, tokens.replace(episodes=0))


def empty_totals(trainable: Weights, zero: Array) -> Gradients:
    weights = jax.tree.map(lambda array: jnp.full(array.shape, zero), trainable)
    return Gradients(weights, dict.fromkeys(("loss", "targets", *MEANS), zero))


def score_row(
    config: ModelConfig,
    with_entropy: bool,
    weights: Weights,
    temperature: Array,
    row: PaddedRow,
    prefix: Kept,
) -> tuple[Array, Kept]:
    """The targets' log-probs and entropies [2, targets], and what rows beneath need of this one."""
    hidden, kept = hidden_and_kept(config, weights, row, prefix)
    head, targets = output_embedding(config, weights), (row.sources, row.labels)
    return target_logprobs(config, head, hidden, *targets, temperature, with_entropy), kept


def add_row_gradient(
    config: ModelConfig,
    row_loss: RowLoss,
    with_entropy: bool,
    trainable: Weights,
    frozen: Weights,
    temperature: Array,
    row: PaddedRow,
    targets: Tokens,
    prefix: Kept,
    from_beneath: Kept,
    totals: Gradients,
) -> tuple[Gradients, Kept]:
    """The totals with this row's gradient added, and the gradient by its prefix.

    `from_beneath` is the gradient by what the row keeps, which the rows beneath it have left.
    """

    def through_layers(trainable: Weights, prefix: Kept) -> tuple[Array, Kept]:
        return hidden_and_kept(config, trainable | frozen, row, prefix)

    def loss_of(scores: Array, is_scored: Array) -> tuple[Array, dict[str, Array]]:
        weights = jnp.where(is_scored, targets.weights, 0)
        scored = targets.replace(logprobs=scores[0], entropies=scores[1], weights=weights)
        (loss, means), count = row_loss(scored), (weights != 0).sum(dtype=jnp.float32)
        sums = {name: count * means.get(name, 0.0) for name in MEANS}
        return loss, sums | {"loss": loss, "targets": count}

    (hidden, _), pull_back = jax.vjp(through_layers, trainable, prefix)
    head, trains_head = output_embedding(config, trainable | frozen), "params" in trainable
    by_hidden, by_head, sums = head_gradient(
        config,
        loss_of,
        head,
        hidden,
        row.sources,
        row.labels,
        temperature,
        with_entropy,
        trains_head,
    )
    by_weights, by_prefix = pull_back((by_hidden, from_beneath))
    if trains_head:
        by_weights["params"][output_name(config)] += by_head
    return jax.tree.map(jnp.add, totals, Gradients(by_weights, sums)), by_prefix


def hidden_and_kept(
    config: ModelConfig, weights: Weights, row: PaddedRow, prefix: Kept
) -> tuple[Array, Kept]:
    def mix(mixer: Mixer, inputs: Any, prefix: Any) -> tuple[Array, Any]:
        if not isinstance(mixer, Attention):
            return recur(mixer, inputs, prefix, row.branches)
        if cudnn.is_used(config, mixer):
            fused = partial(attend_fused, mixer.sliding_window)
            fused = by_heads(fused, mixer.kv_heads, (HEAD_AXES, 2, None), 1)
            tree = Tree(row.positions, row.branches.subtree_end, row.depth)
            outputs = fused(inputs, prefix["kv"], tree)
        else:
            with_prefix = inputs._replace(kv=jnp.concatenate([prefix["kv"], inputs.kv]))
            outputs = attend(with_prefix, row.views[mixer.sliding_window], config.dtype)
        return outputs, {"kv": inputs.kv}

    return forward(config, weights, row.tokens, row.positions, mix, prefix)
