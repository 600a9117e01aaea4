"""The stages of a step on the device: pure functions of fixed-shape arrays.

A layer runs as `open_layer`, rounds of `attend` or `recur_pieces`, and `close_layer`. The host
knows how many rounds there are, so it queues them all and the device never has to ask it. Stages
pass their work on in a `Desk` of one size, so that a round is compiled once for steps of all sizes.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mtrl_jax.model.attention import MASKED
from mtrl_jax.model.config import Attention, Mixer, ModelConfig, Recurrence
from mtrl_jax.model.experts import Bank
from mtrl_jax.model.layers import Layer, Mix, mix_nothing
from mtrl_jax.model.logprobs import draw_tokens, tempered_logits
from mtrl_jax.model.precision import product, storage_dtype, to_storage
from mtrl_jax.model.recurrence import Branches, Recurring, State, recur, state_shapes
from mtrl_jax.model.transformer import Weights, embed, final_norm
from mtrl_jax.sampling.rounds import Round

Arrays = dict[str, Array]


class LayerWeights(NamedTuple):
    stack: Weights
    number: Any


class Desk(NamedTuple):
    """What a layer's rounds read, and what they write. A step uses the first rows."""

    inputs: Any
    outputs: Any


class Pieces(NamedTuple):
    """Chains of new tokens that a recurrent layer takes side by side."""

    rows: Any
    """Among the new tokens, [pieces, length]; beyond them for padding."""
    sources: Any
    """The state that each piece starts from, [pieces]."""
    targets: Any
    """Where its final state goes; beyond the pool for padding."""


class Draws(NamedTuple):
    """Distinct next-token distributions, and the draws to make from them."""

    temperatures: Any
    top_ps: Any
    distributions: Any
    uniforms: Any


def empty_pool(config: ModelConfig, mixer: Mixer, capacity: int, states: int) -> Arrays:
    """What one layer keeps about earlier tokens."""
    if isinstance(mixer, Recurrence):
        return {name: jnp.zeros((states, *own)) for name, own in state_shapes(mixer).items()}
    shape = capacity, mixer.kv_heads, mixer.head_size
    return {name: jnp.zeros(shape, storage_dtype(config.dtype)) for name in ("keys", "values")}


def grow_pool(slots: int, pool: Arrays) -> Arrays:
    return {
        name: jnp.pad(own, [(0, slots - len(own)), (0, 0), (0, 0)]) for name, own in pool.items()
    }


def empty_desk(config: ModelConfig, mixer: Mixer, rows: int, streams: int) -> Desk:
    """Each stream of attention's rounds has sums of its own."""
    if isinstance(mixer, Recurrence):
        heads, channels = (rows, mixer.value_heads), mixer.channels
        inputs = Recurring(
            *map(jnp.zeros, [(rows, channels), heads, heads, (channels, mixer.taps)])
        )
        return Desk(inputs, jnp.zeros((*heads, mixer.value_size)))
    grouped = rows, mixer.kv_heads, mixer.heads // mixer.kv_heads
    queries = jnp.zeros((*grouped, mixer.head_size), storage_dtype(config.dtype))
    sums = [{"by_head": jnp.zeros((*grouped, mixer.head_size + 2))} for _ in range(streams)]
    return Desk({"by_head": queries}, sums)


def enter(config: ModelConfig, embedding: Array, tokens: Array, positions: Array) -> Any:
    """The tokens' embeddings, and each stack's rotation."""
    return embed(config, embedding, tokens), [stack.rotation(positions) for stack in config.stacks]


def open_layer(
    config: ModelConfig,
    mixer: Mixer,
    weights: LayerWeights,
    x: Array,
    rotation: Any,
    slots: Array,
    desk: Desk,
    pool: Arrays,
) -> tuple[Desk, Arrays]:
    """The desk set for the rounds, and the pool with the new keys and values at `slots`."""

    def stop_here(mixer: Mixer, inputs: Any, _: None) -> tuple[Array, Any]:
        return mix_nothing(mixer, inputs, None)[0], inputs

    def on_desk(*parts: Any) -> Desk:
        return jax.tree.map(lambda old, new: old.at[: len(new)].set(new), desk, Desk(*parts))

    _, inputs = _run_layer(config, mixer, stop_here, weights, x, rotation)
    if isinstance(mixer, Recurrence):
        return on_desk(inputs, mix_nothing(mixer, inputs, None)[0]), pool
    stored = zip(
        ("keys", "values"), to_storage(inputs.kv, config.dtype).swapaxes(0, 1), strict=True
    )
    pool = {name: pool[name].at[slots].set(own, mode="drop") for name, own in stored}
    # Starting above MASKED gives masked keys no weight even for a query that has seen none.
    sums = jnp.zeros((len(x), mixer.heads, mixer.head_size + 2)).at[..., -1].set(MASKED / 2)
    starts = [sums] * len(desk.outputs)
    if inputs.sinks is not None:
        starts[0] = sums.at[..., -1].set(inputs.sinks).at[..., -2].set(1)
    shape = len(x), mixer.kv_heads, mixer.heads // mixer.kv_heads, -1
    queries = to_storage(inputs.queries, config.dtype)
    grouped = [{"by_head": own.reshape(shape)} for own in (queries, *starts)]
    return on_desk(grouped[0], grouped[1:]), pool


def attend(dtype: str, queries: Arrays, pool: Arrays, sums: Arrays, plan: Round) -> Arrays:
    """An online softmax. `sums` holds each head's weighted values, total weight and peak score."""
    (rows, node, position), (slots, first, end, expiry) = plan
    width = rows.shape[1]

    def by_tile(array: Array) -> Array:
        own = array.at[rows].get(mode="clip").swapaxes(1, 2)
        return own.reshape(*own.shape[:2], -1, own.shape[-1])

    keys, values = (pool[name].at[slots].get(mode="clip") for name in ("keys", "values"))
    tile, before = by_tile(queries["by_head"]), by_tile(sums["by_head"])
    node, position = (x.repeat(tile.shape[2] // width, 1)[..., None] for x in (node, position))
    visible = (first[:, None] <= node) & (node < end[:, None]) & (position < expiry[:, None])
    if width == 1 and dtype == "float32":  # as in `linear`
        scores = jax.lax.optimization_barrier(product("tkhd,thqd->thkq", keys, tile, dtype)).mT
    else:
        scores = product("thqd,tkhd->thqk", tile, keys, dtype)
    scores = jnp.where(visible[:, None], scores, MASKED)
    peak = jnp.maximum(before[..., -1:], scores.max(-1, keepdims=True))
    weights, decay = jnp.exp(scores - peak), jnp.exp(before[..., -1:] - peak)
    added = product("thqk,tkhd->thqd", weights, values, dtype), weights.sum(-1, keepdims=True)
    after = jnp.concatenate([before[..., :-1] * decay + jnp.concatenate(added, -1), peak], -1)
    after = after.reshape(*after.shape[:2], width, -1, after.shape[-1]).swapaxes(1, 2)
    return {"by_head": sums["by_head"].at[rows].set(after, mode="drop")}


def recur_pieces(
    mixer: Recurrence, inputs: Recurring, pieces: Pieces, outputs: Array, pool: State
) -> tuple[Array, State]:
    def run_piece(rows: Array, state: State) -> tuple[Array, State]:
        *of_tokens, kernel = inputs
        own = (column.at[rows].get(mode="fill", fill_value=0) for column in of_tokens)
        chain = Branches.chain(len(rows), jnp.maximum((rows < len(outputs)).sum() - 1, 0))
        return recur(mixer, Recurring._make([*own, kernel]), state, chain)

    own, final = jax.vmap(run_piece)(pieces.rows, {n: pool[n][pieces.sources] for n in pool})
    pool = {name: pool[name].at[pieces.targets].set(final[name], mode="drop") for name in pool}
    return outputs.at[pieces.rows].set(own, mode="drop"), pool


def close_layer(
    config: ModelConfig, mixer: Mixer, weights: LayerWeights, x: Array, rotation: Any, sums: Any
) -> Array:
    """The layer's output. The compiler drops the part that only `open_layer` needs."""
    if isinstance(mixer, Attention):
        parts = [own["by_head"][: len(x)].reshape(len(x), mixer.heads, -1) for own in sums]
        peak = reduce(jnp.maximum, (own[..., -1:] for own in parts))
        joined = reduce(jnp.add, (own[..., :-1] * jnp.exp(own[..., -1:] - peak) for own in parts))
        mixed = joined[..., :-1] / jnp.where(joined[..., -1:] == 0, 1, joined[..., -1:])
    else:
        mixed = sums[: len(x)]
    return _run_layer(config, mixer, lambda *_: (mixed, None), weights, x, rotation)[0]


def leave(config: ModelConfig, norm: Weights, x: Array, rows: Array) -> Array:
    """The final hidden states of these rows."""
    return final_norm(config, norm, x[rows])


def draw(config: ModelConfig, head: Array, hidden: Array, draws: Draws) -> Array:
    """Tokens, log-probs and entropies. At temperature 0 the last two are those at 1."""
    greedy = draws.temperatures == 0
    temperatures = jnp.where(greedy, 1, draws.temperatures)[:, None]
    logits = tempered_logits(config, head, hidden[: len(greedy)], temperatures)
    # One array is one transfer. Float32 holds any token's number exactly.
    return jnp.stack(draw_tokens(logits, greedy, draws.top_ps, draws.distributions, draws.uniforms))


def _run_layer(
    config: ModelConfig, mixer: Mixer, mix: Mix, weights: LayerWeights, x: Array, rotation: Any
) -> tuple[Array, Any]:
    own = jax.tree.map(lambda stacked: stacked[weights.number], weights.stack)
    experts = weights.stack["params"].get("experts")
    bank = experts and Bank(experts, weights.number)
    return Layer(config, mixer, mix).apply(own, x, None, rotation, bank)  # type: ignore
