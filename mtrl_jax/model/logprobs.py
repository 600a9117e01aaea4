"""From hidden states to log-probs and draws. Sampler and learner share `tempered_logits`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from mtrl_jax.model import runtime
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.precision import linear

IMPOSSIBLE = -1e30
CPU_CHUNK, ACCELERATOR_CHUNK = 128, 1024
DRAW_BLOCK = 256


def tempered_logits(
    config: ModelConfig, head: Array, hidden: Array, temperature: Array | float
) -> Array:
    """Float32 logits [rows, vocab], with the embedding's spare rows ruled out."""
    logits = linear(hidden, head, config.dtype)
    if config.logit_cap:
        logits = config.logit_cap * jnp.tanh(logits / config.logit_cap)
    logits /= temperature
    if config.token_count < len(head):
        logits = jnp.where(jnp.arange(len(head)) < config.token_count, logits, IMPOSSIBLE)
    return logits


def target_logprobs(
    config: ModelConfig,
    head: Array,
    hidden: Array,
    sources: Array,
    labels: Array,
    temperature: Array | float,
    with_entropy: bool = False,
) -> Array:
    """Each label's log-prob after its source token, and the entropy there or else 0: [2, targets].

    `hidden` is [tokens, width]; the rest are [targets], with a negative source for padding.
    Logits exist only for distinct sources, a chunk at a time.
    """
    chex.assert_rank([head, hidden, sources], [2, 2, 1])
    chex.assert_equal_shape([sources, labels])
    chunks = _Chunks.of(sources, len(hidden))

    def add_chunk(index: Array, scores: Array) -> Array:
        logits = tempered_logits(config, head, hidden[chunks.tokens[index]], temperature)
        of_chunk = _scores(with_entropy, logits, chunks.row, labels)
        return jnp.where(chunks.number == index, of_chunk, scores)

    return jax.lax.fori_loop(0, chunks.needed, add_chunk, jnp.zeros((2, len(sources))))


def head_gradient(
    config: ModelConfig,
    loss_of: Callable[[Array, Array], tuple[Array, Any]],
    head: Array,
    hidden: Array,
    sources: Array,
    labels: Array,
    temperature: Array,
    with_entropy: bool,
    trains_head: bool,
) -> tuple[Array, Array | None, Any]:
    """A loss's gradients by `hidden` and by `head`, and the sum of what it reports.

    `loss_of(scores, is_scored)` gives a sum over the targets in that mask, from scores as in
    `target_logprobs`. So each chunk is differentiated at once, and its logits are computed once.
    """
    chunks = _Chunks.of(sources, len(hidden))

    def chunk_loss(rows: Array, trained_head: Array | None, index: Array) -> tuple[Array, Any]:
        weight = head if trained_head is None else trained_head
        logits = tempered_logits(config, weight, rows, temperature)
        is_scored = chunks.number == index
        scores = jnp.where(is_scored, _scores(with_entropy, logits, chunks.row, labels), 0)
        return loss_of(scores, is_scored)

    def add_chunk(index: Array, totals: Any) -> Any:
        (by_hidden, by_head, reported), tokens = totals, chunks.tokens[index]
        differentiate = jax.grad(chunk_loss, argnums=(0, 1), has_aux=True)
        (by_rows, *more), sums = differentiate(hidden[tokens], head if trains_head else None, index)
        return by_hidden.at[tokens].add(by_rows), *jax.tree.map(
            jnp.add, [by_head, reported], [*more, sums]
        )

    _, reported = jax.eval_shape(loss_of, jnp.zeros((2, len(sources))), sources >= 0)
    zeros = jax.tree.map(jnp.zeros_like, (hidden, head if trains_head else None, reported))
    return jax.lax.fori_loop(0, chunks.needed, add_chunk, zeros)


class _Chunks(NamedTuple):
    """The distinct sources of a row's targets, in chunks."""

    tokens: Array  # [chunks, size]
    number: Array  # [targets]: the chunk of each target's source; -1 for padding
    row: Array  # [targets]: its place in that chunk
    needed: Array | int

    @classmethod
    def of(cls, sources: Array, tokens: int) -> "_Chunks":
        size = min(CPU_CHUNK if runtime.on_cpu() else ACCELERATOR_CHUNK, tokens)
        count, is_real = -(-tokens // size), sources >= 0
        is_source = jnp.zeros(tokens, jnp.int32).at[jnp.maximum(sources, 0)].max(is_real)
        rank = jnp.where(is_real, jnp.cumsum(is_source)[sources] - 1, -1)
        (distinct,) = jnp.nonzero(is_source, size=count * size)
        # A GPU would wait for the host at each turn of a loop whose length varies.
        needed = rank.max() // size + 1 if runtime.on_cpu() else count
        return cls(distinct.reshape(count, size), rank // size, rank % size, needed)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(with_entropy: bool, logits: Array, rows: Array, labels: Array) -> Array:
    """[2, targets]. Autodiff would pass over the logits several times more."""
    return _scores_forward(with_entropy, logits, rows, labels)[0]


def _scores_forward(with_entropy: bool, logits: Array, rows: Array, labels: Array) -> Any:
    peaks = logits.max(-1)
    weights = jnp.exp(logits - peaks[:, None])
    totals = weights.sum(-1)
    logprobs = logits[rows, labels] - peaks[rows] - jnp.log(totals)[rows]
    mean_logits, entropies = None, jnp.zeros_like(peaks)
    if with_entropy:
        mean_logits = (weights * logits).sum(-1) / totals
        entropies = jnp.maximum(peaks - mean_logits + jnp.log(totals), 0)
    return jnp.stack([logprobs, entropies[rows]]), (
        logits,
        weights,
        totals,
        mean_logits,
        rows,
        labels,
    )


def _scores_backward(with_entropy: bool, saved: Any, cotangent: Array) -> tuple[Array, None, None]:
    """With p the softmax: d log p[label] = onehot - p, and d entropy = -p (logits - their mean)."""
    logits, weights, totals, mean_logits, rows, labels = saved
    by_logprob, by_entropy = jnp.zeros((2, len(logits))).at[:, rows].add(cotangent) / totals
    factors = by_logprob[:, None]
    if with_entropy:
        factors += by_entropy[:, None] * (logits - mean_logits[:, None])
    return (-weights * factors).at[rows, labels].add(cotangent[0]), None, None


_scores.defvjp(_scores_forward, _scores_backward)


def draw_tokens(
    logits: Array, greedy: Array, top_p: Array | None, rows: Array, uniforms: Array
) -> tuple[Array, Array, Array]:
    """For each draw, a token from its row of `logits`, that token's log-prob, and the entropy.

    `greedy` and `top_p` are per row; `rows` is [draws] and `uniforms` [draws, 2]. Picking a block
    of the vocabulary, then a token in it, lets many draws share a row at almost no cost.
    Log-probs are those before the top-p cut.
    """
    chex.assert_shape(greedy, logits.shape[:1])
    chex.assert_shape(uniforms, (len(rows), 2))
    padding = (0, 0), (0, -logits.shape[1] % DRAW_BLOCK)
    blocks = jnp.pad(logits, padding, constant_values=IMPOSSIBLE).reshape(
        len(logits), -1, DRAW_BLOCK
    )
    block_peaks = blocks.max(-1)
    peaks = block_peaks.max(-1, keepdims=True)
    weights = jnp.exp(blocks - peaks[..., None])
    block_weights = weights.sum(-1)
    total = block_weights.sum(-1)
    mean_logits = (weights * blocks).sum(-1).sum(-1) / total
    entropies = jnp.maximum(peaks[:, 0] - mean_logits + jnp.log(total), 0)

    least = jnp.zeros((len(logits), 1))
    if top_p is not None:
        least = _nucleus_edge(weights.reshape(len(logits), -1), top_p)[:, None]
        block_weights = weights.sum(-1, where=weights >= least[..., None])
    block_weights = jnp.where(greedy[:, None], block_peaks == peaks, block_weights)
    # A uniform of 0 picks the first token that has any weight.
    uniforms = jnp.where(greedy[rows, None], 0, uniforms)
    block = _pick(block_weights[rows], block_weights.cumsum(-1)[rows], uniforms[:, 0])

    in_block = blocks[rows, block] - peaks[rows]
    kept = jnp.where(jnp.exp(in_block) >= least[rows], jnp.exp(in_block), 0)
    kept = jnp.where(greedy[rows, None], in_block == 0, kept)
    offset = _pick(kept, kept.cumsum(-1), uniforms[:, 1])
    logprobs = in_block[jnp.arange(len(rows)), offset] - jnp.log(total)[rows]
    return block * DRAW_BLOCK + offset, logprobs, entropies[rows]


def _pick(weights: Array, cumulative: Array, uniforms: Array) -> Array:
    """Inverse-CDF sampling that never lands on a weight of 0, whatever the rounding."""
    # Floats, since a CPU finds their extremes much faster than it does an argmax.
    indices = jnp.arange(weights.shape[-1], dtype=jnp.float32)
    passed = (cumulative > uniforms[:, None] * cumulative[:, -1:]) & (weights > 0)
    first_passed = jnp.where(passed, indices, jnp.inf).min(-1)
    last_possible = jnp.where(weights > 0, indices, 0).max(-1)
    return jnp.minimum(first_passed, last_possible).astype(jnp.int32)


def _nucleus_edge(weights: Array, top_p: Array) -> Array:
    """The least weight that top-p keeps in each row, whose greatest is 1."""
    ranked = -jnp.sort(-weights, axis=-1)
    before = (jnp.cumsum(ranked, axis=-1) - ranked) / ranked.sum(-1, keepdims=True)
    return ranked.min(-1, where=(before < top_p[:, None]) | (top_p[:, None] >= 1), initial=1.0)
