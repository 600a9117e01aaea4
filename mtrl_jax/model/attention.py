"""Attention over a prefix tree, in blocks, with an online softmax (Dao et al. 2022).

In depth-first order a key is visible to one contiguous range of queries, so most pairs of a query
tile and a key block are wholly masked. Those are skipped: time follows what is visible, memory is
linear, and the compiled shape does not depend on the tree.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from mtrl_jax.model import runtime
from mtrl_jax.model.precision import SAVED, from_storage, product, to_storage, transposed

MASKED = -1e30


class Visibility(NamedTuple):
    """Query i sees key j when `first[j] <= order[i] < end[j]` and `position[i] < expiry[j]`."""

    order: Any  # [tiles, tile]; -1 is padding
    first: Any  # [blocks, block]
    end: Any  # [blocks, block]; 0 is padding
    visits: Any  # [tiles, blocks]: the blocks that a tile needs come first
    visit_count: Any  # [tiles]; None to visit every block
    position: Any = None  # [tiles, tile]; only under a sliding window
    expiry: Any = None  # [blocks, block]


class Attending(NamedTuple):
    """What an attention layer makes of each token on its own."""

    queries: Array  # [tokens, heads, size], already scaled
    kv: Array  # [tokens, 2, kv_heads, size]
    sinks: Array | None  # [heads]: the score of one more key, whose value is 0


HEAD_AXES = Attending._make([1, 2, 0])


class Partial(NamedTuple):
    """Attention to some of the keys."""

    outputs: Array  # [..., size]
    log_sums: Array  # [...]: the log of the sum of exp(score) over those keys; MASKED for none


def join(first: Partial, second: Partial) -> Partial:
    """Attention to the keys of both."""
    log_sums = jnp.logaddexp(first.log_sums, second.log_sums)
    outputs = jnp.exp(first.log_sums - log_sums)[..., None] * first.outputs
    outputs += jnp.exp(second.log_sums - log_sums)[..., None] * second.outputs
    return Partial(outputs, log_sums)


def attend_masked(
    queries: Array, keys: Array, values: Array, visible: Array, dtype: str
) -> Partial:
    """By plain products. Arrays are [batch, heads, tokens, size]; `visible` has no heads."""
    batch, heads, count, _ = queries.shape
    queries, keys, values = (jax.lax.collapse(x, 0, 2) for x in (queries, keys, values))
    scores = product("hqd,hkd->hqk", queries, keys, dtype).reshape(batch, heads, count, -1)
    scores = jax.lax.collapse(jnp.where(visible[:, None], scores, MASKED), 0, 2)
    # A peak above MASKED gives masked keys no weight even for a query that sees none.
    peaks = jnp.maximum(scores.max(-1, keepdims=True), MASKED / 2)
    weights = jnp.exp(scores - peaks)
    totals = jnp.maximum(weights.sum(-1, keepdims=True), 1)
    outputs = product("hqk,hkd->hqd", weights, values, dtype) / totals
    log_sums = peaks + jnp.log(totals)
    return Partial(outputs.reshape(batch, heads, count, -1), log_sums.reshape(batch, heads, count))


class Queries(NamedTuple):
    order: np.ndarray
    position: np.ndarray


class Keys(NamedTuple):
    first: np.ndarray
    end: np.ndarray
    position: np.ndarray


def plan_visibility(queries: Queries, keys: Keys, tile: int, block: int, window: int) -> Visibility:
    """Group padded queries and keys, and find which blocks each tile can see at all."""
    order, position = (column.reshape(-1, tile) for column in queries)
    first, end, key_position = (column.reshape(-1, block) for column in keys)

    def least(values: np.ndarray) -> np.ndarray:
        return np.where(order >= 0, values, np.iinfo(np.int32).max).min(1, keepdims=True)

    needed = (first.min(1) <= order.max(1, keepdims=True)) & (least(order) < end.max(1))
    sliding = (position, key_position + np.int32(window)) if window else ()
    if sliding:
        needed &= least(position) < np.where(end > 0, sliding[1], 0).max(1)
    visits = np.argsort(~needed, axis=1, kind="stable").astype(np.int32)
    return Visibility(order, first, end, visits, needed.sum(1, dtype=np.int32), *sliding)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def attend(inputs: Attending, view: Visibility, dtype: str) -> Array:
    """Differentiable attention: [tokens, heads, size]. There may be more keys than queries."""
    return _attend_forward(inputs, view, dtype)[0]


def _attend_forward(inputs: Attending, view: Visibility, dtype: str) -> tuple[Array, Any]:
    queries, kv, sinks = inputs
    saved = to_storage(queries, dtype), to_storage(_to_blocks(kv, view), dtype)
    queries, blocks = (checkpoint_name(array, SAVED) for array in saved)
    keys, values = blocks[:, 0].mT, blocks[:, 1]

    def attend_tile(own: tuple[Any, ...]) -> tuple[Array, Array]:
        tile, places, visits, visit_count = own

        def visit(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            output, peak, total = state
            scores = _scores(tile, keys[visits[step]], places, view, visits[step], dtype)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            output = output * decay + product("hqk,hkd->hqd", weights, values[visits[step]], dtype)
            return output, new_peak, total * decay + weights.sum(-1, keepdims=True)

        zeros = jnp.zeros((*tile.shape[:2], 1))
        # Starting above MASKED gives masked keys no weight even for a query that has seen none.
        start = jnp.zeros(tile.shape), zeros + MASKED / 2, zeros
        if sinks is not None:
            start = start[0], _by_query(sinks, tile.shape), zeros + 1
        output, peak, total = _visit_blocks(visits, visit_count, visit, start)
        total = jnp.where(total == 0, 1.0, total)
        return output / total, peak + jnp.log(total)

    tiles = _to_tiles(queries, len(view.order), kv.shape[2])
    outputs, log_totals = jax.lax.map(attend_tile, (tiles, *_by_tile(view)))
    saved = to_storage(_from_tiles(outputs, queries.shape), dtype), log_totals
    outputs, log_totals = (checkpoint_name(array, SAVED) for array in saved)
    outputs = from_storage(outputs, "float32")
    return outputs, (queries, blocks, sinks, view, outputs, log_totals)


def _attend_backward(dtype: str, saved: Any, cotangent: Array) -> tuple[Attending, None]:
    queries, blocks, sinks, view, outputs, log_totals = saved
    _, _, kv_heads, _, size = blocks.shape
    # A CPU's fast products take their operands only as plain matrices, so all is transposed first.
    keys, keys_t, values_t = blocks[:, 0], blocks[:, 0].mT, blocks[:, 1].mT

    def tile_gradient(blocks_gradient: Array, inputs: tuple[Any, ...]) -> tuple[Array, Array]:
        tile, upstream, baseline, log_total, places, visits, visit_count = inputs
        tile_t, upstream_t = tile.mT, upstream.mT
        if len(blocks) == 1 and runtime.on_cpu():
            # XLA would fold these into the products, in a form that a CPU lacks in bfloat16.
            tile_t, upstream_t = transposed(tile, dtype), transposed(upstream, dtype)

        def visit(step: Array, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
            block = visits[step]
            weights = jnp.exp(_scores(tile, keys_t[block], places, view, block, dtype) - log_total)
            d_weights = product("hqd,hdk->hqk", upstream, values_t[block], dtype)
            d_scores = weights * (d_weights - baseline)
            d_keys = product("hdq,hqk->hdk", tile_t, d_scores, dtype)
            d_values = product("hdq,hqk->hdk", upstream_t, weights, dtype)
            d_tile = product("hqk,hkd->hqd", d_scores, keys[block], dtype)
            d_block = gradients[0][block] + jnp.stack([d_keys, d_values])
            return gradients[0].at[block].set(d_block), gradients[1] + d_tile

        return _visit_blocks(visits, visit_count, visit, (blocks_gradient, jnp.zeros(tile.shape)))

    baselines = (cotangent * outputs).sum(-1, keepdims=True)
    tiled = [
        _to_tiles(x, len(view.order), kv_heads)
        for x in (queries, to_storage(cotangent, dtype), baselines)
    ]
    blocks_gradient, tiles_gradient = jax.lax.scan(
        tile_gradient, jnp.zeros(blocks.mT.shape), (*tiled, log_totals, *_by_tile(view))
    )
    kv_gradient = jnp.moveaxis(blocks_gradient, -1, 1).reshape(-1, 2, kv_heads, size)
    if sinks is not None:
        shares = jnp.exp(sinks[:, None] - _from_tiles(log_totals, baselines.shape))
        sinks = -(shares * baselines).sum((0, 2))
    return Attending(_from_tiles(tiles_gradient, queries.shape), kv_gradient, sinks), None


attend.defvjp(_attend_forward, _attend_backward)


def _visit_blocks(visits: Array, count: Array | None, visit: Any, start: Any) -> Any:
    return jax.lax.fori_loop(0, len(visits) if count is None else count, visit, start)


def _by_tile(view: Visibility) -> tuple[Any, ...]:
    return (view.order, view.position), view.visits, view.visit_count


def _scores(
    tile: Array, keys_t: Array, places: Any, view: Visibility, block: Array, dtype: str
) -> Array:
    order, position = jax.tree.map(lambda x: x.repeat(tile.shape[1] // len(x))[:, None], places)
    visible = (view.first[block] <= order) & (order < view.end[block])
    if position is not None:
        visible &= position < view.expiry[block]
    return jnp.where(visible, product("hqd,hdk->hqk", tile, keys_t, dtype), MASKED)


def _by_query(sinks: Array, tile_shape: tuple[int, ...]) -> Array:
    kv_heads, queries, _ = tile_shape
    return jnp.tile(sinks.reshape(kv_heads, -1), (1, queries * kv_heads // len(sinks)))[..., None]


def _to_blocks(kv: Array, view: Visibility) -> Array:
    return jnp.moveaxis(kv.reshape(*view.first.shape, *kv.shape[1:]), 1, 3)


def _to_tiles(queries: Array, tiles: int, kv_heads: int) -> Array:
    """[tokens, heads, size] -> [tiles, kv_heads, the queries that share that head, size]."""
    tokens, _, size = queries.shape
    grouped = queries.reshape(tiles, tokens // tiles, kv_heads, -1, size)
    return grouped.swapaxes(1, 2).reshape(tiles, kv_heads, -1, size)


def _from_tiles(tiled: Array, shape: tuple[int, ...]) -> Array:
    tiles, kv_heads, _, size = tiled.shape
    return tiled.reshape(tiles, kv_heads, shape[0] // tiles, -1, size).swapaxes(1, 2).reshape(shape)
