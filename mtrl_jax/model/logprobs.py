"""From hidden states to log-probs and draws. Sampler and learner share `tempered_logits`."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.precision import linear

IMPOSSIBLE = -1e30
CHUNK = 256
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
) -> tuple[Array, Array]:
    """Each label's log-prob after the token at its source, and the entropy there (or else 0).

    `hidden` is [tokens, width]; the rest are [targets], with a negative source for padding.
    Logits exist only for distinct sources, a chunk at a time, forward and backward.
    """
    chex.assert_rank([head, hidden, sources], [2, 2, 1])
    chex.assert_type([sources, labels], int)
    chex.assert_equal_shape([sources, labels])
    real = sources >= 0
    is_source = jnp.zeros(len(hidden), jnp.int32).at[jnp.maximum(sources, 0)].max(real)
    rank = jnp.where(real, jnp.cumsum(is_source)[sources] - 1, -1)
    chunks = -(-len(hidden) // CHUNK)
    (distinct,) = jnp.nonzero(is_source, size=chunks * CHUNK)
    nothing = jnp.zeros((2, len(sources)))

    def score(index: Array, rows: Array) -> Array:
        logits = tempered_logits(config, head, rows, temperature)
        log_total = jax.nn.logsumexp(logits, axis=-1)
        row = rank % CHUNK
        logprobs = logits[row, labels] - log_total[row]
        entropies = _entropy(logits - log_total[:, None])[row] if with_entropy else nothing[1]
        return jnp.where(rank // CHUNK == index, jnp.stack([logprobs, entropies]), 0.0)

    @jax.checkpoint
    def add_chunk(totals: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        needed = chunk[0] * CHUNK <= rank.max()
        return totals + jax.lax.cond(needed, score, lambda *_: nothing, *chunk), None

    rows = hidden[distinct].reshape(chunks, CHUNK, -1)
    (logprobs, entropies), _ = jax.lax.scan(add_chunk, nothing, (jnp.arange(chunks), rows))
    return logprobs, entropies


def draw_tokens(
    logits: Array, greedy: Array, top_p: Array, rows: Array, uniforms: Array
) -> tuple[Array, Array, Array]:
    """For each draw, a token from its row of `logits`, that token's log-prob, and the entropy.

    `greedy` and `top_p` are per row; `rows` is [draws] and `uniforms` [draws, 2]. Picking a block
    of the vocabulary, then a token in it, lets many draws share a row at almost no cost.
    Log-probs are those before the top-p cut.
    """
    chex.assert_shape([greedy, top_p], logits.shape[:1])
    chex.assert_shape(uniforms, (len(rows), 2))
    shifted = logits - logits.max(-1, keepdims=True)
    weights = jnp.exp(shifted)
    total = weights.sum(-1)
    least = jax.lax.cond((top_p < 1).any(), _nucleus_edge, lambda _, p: 0 * p, weights, top_p)
    kept = jnp.where(
        greedy[:, None], shifted == 0, jnp.where(weights >= least[:, None], weights, 0)
    )
    blocks = jnp.pad(kept, ((0, 0), (0, -kept.shape[1] % DRAW_BLOCK)))
    blocks = blocks.reshape(len(kept), -1, DRAW_BLOCK)
    # A uniform of 0 picks the first token that has any weight.
    uniforms = jnp.where(greedy[rows, None], 0, uniforms)
    block = _pick(blocks.sum(-1)[rows], uniforms[:, 0])
    tokens = block * DRAW_BLOCK + _pick(blocks[rows, block], uniforms[:, 1])
    entropies = jnp.log(total) - (weights * shifted).sum(-1) / total
    return tokens, shifted[rows, tokens] - jnp.log(total)[rows], entropies[rows]


def _entropy(logprobs: Array) -> Array:
    return -(jnp.exp(logprobs) * logprobs).sum(-1)


def _pick(weights: Array, uniforms: Array) -> Array:
    """Inverse-CDF sampling that never lands on a weight of 0, whatever the rounding."""
    cumulative = jnp.cumsum(weights, axis=-1)
    passed = (cumulative > uniforms[:, None] * cumulative[:, -1:]) & (weights > 0)
    return jnp.where(passed.any(-1), passed.argmax(-1), weights.argmax(-1))


def _nucleus_edge(weights: Array, top_p: Array) -> Array:
    """The least weight that top-p keeps in each row, whose greatest is 1."""
    ranked = -jnp.sort(-weights, axis=-1)
    before = (jnp.cumsum(ranked, axis=-1) - ranked) / ranked.sum(-1, keepdims=True)
    return ranked.min(-1, where=(before < top_p[:, None]) | (top_p[:, None] >= 1), initial=1.0)
