"""Attention to a paged KV cache, whose arrays are [pages, kv_heads, page_size, head_size].

The queries of a pass are ordered so that those with a common prefix are neighbours. They are cut
into tiles, and a tile gathers each page that any of its queries sees once, a block of pages at a
time. On an accelerator, a page that few queries see is not gathered: its queries go to the page.
Each part gives outputs and log-sums, by which the parts are then joined.
"""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from mtrl_jax.model import cudnn, runtime
from mtrl_jax.model.attention import MASKED, Attending, Partial, attend_masked, join
from mtrl_jax.model.config import Attention, ModelConfig
from mtrl_jax.model.precision import to_storage

KVCache = dict[str, Array]
"""One layer's `keys` and `values`."""


class Tiles(NamedTuple):
    pages: Any  # [tiles, blocks, block_pages]
    seen: Any  # [tiles, blocks, queries, block_pages]: how many of a page's tokens precede a query
    block_counts: Any  # [tiles]: the blocks in use. None where loops have a fixed length


class Readers(NamedTuple):
    """For each page of the cache, the queries that read it in place."""

    rows: Any  # [pages, readers]
    seen: Any  # [pages, readers]


class PageTable(NamedTuple):
    tiles: Tiles
    readers: Readers | None
    starts: Any  # [pages]: the position of each page's first token


def write_and_attend(
    config: ModelConfig,
    mixer: Attention,
    inputs: Attending,
    cache: KVCache,
    slots: Array,
    positions: Array,
    table: PageTable,
) -> tuple[Array, KVCache]:
    """Stores the tokens' keys and values at `slots`. The outputs are [tokens, heads, size]."""
    chex.assert_equal_shape_prefix([inputs.queries, inputs.kv, slots, positions], 1)
    _, kv_heads, page_size, size = cache["keys"].shape
    places = (slots // page_size)[:, None], jnp.arange(kv_heads), (slots % page_size)[:, None]
    kv = to_storage(inputs.kv, config.dtype)
    cache = {
        "keys": cache["keys"].at[places].set(kv[:, 0], mode="drop"),
        "values": cache["values"].at[places].set(kv[:, 1], mode="drop"),
    }
    queries = to_storage(inputs.queries, config.dtype).reshape(len(slots), kv_heads, -1, size)
    if runtime.on_cpu():  # where rotating and transposing in one loop is slow
        queries = jax.lax.optimization_barrier(queries)
    result = _attend_by_tiles(config, mixer, queries, cache, positions, table)
    if table.readers:
        result = join(result, _attend_in_place(config, mixer, queries, cache, positions, table))
    if inputs.sinks is not None:
        result = join(result, Partial(jnp.zeros(()), inputs.sinks.reshape(kv_heads, -1)))
    return result.outputs.reshape(inputs.queries.shape), cache


def _attend_by_tiles(
    config: ModelConfig,
    mixer: Attention,
    queries: Array,
    cache: KVCache,
    positions: Array,
    table: PageTable,
) -> Partial:
    pages, seen, block_counts = table.tiles
    tile_count, block_count, tile_size, _ = seen.shape
    tiles = _fold(queries.reshape(tile_count, tile_size, *queries.shape[1:]))
    positions = positions.reshape(tile_count, tile_size)

    def attend_blocks(tiles: Array, positions: Array, pages: Array, seen: Array) -> Partial:
        """Each argument has an entry for each block."""
        keys, values = _gather(cache["keys"], pages), _gather(cache["values"], pages)
        visible = _visible(mixer, cache, seen, table.starts[pages], positions)
        return _attend(config, mixer, tiles, keys, values, visible)

    def attend_tile(arguments: tuple[Array, ...]) -> Partial:
        tile, positions, pages, seen, count = arguments

        def add_block(block: Array, result: Partial) -> Partial:
            parts = tile[None], positions[None], pages[block][None], seen[block][None]
            return join(result, attend_blocks(*parts))

        nothing = Partial(jnp.zeros((1, *tile.shape)), jnp.full((1, *tile.shape[:-1]), MASKED))
        return jax.lax.fori_loop(0, count, add_block, nothing)

    if block_counts is not None:
        outputs, log_sums = jax.lax.map(attend_tile, (tiles, positions, pages, seen, block_counts))
    else:
        by_block = tiles.repeat(block_count, 0), positions.repeat(block_count, 0)
        parts = attend_blocks(
            *by_block, jax.lax.collapse(pages, 0, 2), jax.lax.collapse(seen, 0, 2)
        )
        outputs, log_sums = (x.reshape(tile_count, block_count, *x.shape[1:]) for x in parts)
        outputs = (jax.nn.softmax(log_sums, axis=1)[..., None] * outputs).sum(1)
        log_sums = jax.nn.logsumexp(log_sums, axis=1)
    by_tile = Partial(outputs.reshape(tiles.shape), log_sums.reshape(tiles.shape[:-1]))
    return jax.tree.map(lambda x: jax.lax.collapse(_unfold(x, tile_size), 0, 2), by_tile)


def _attend_in_place(
    config: ModelConfig,
    mixer: Attention,
    queries: Array,
    cache: KVCache,
    positions: Array,
    table: PageTable,
) -> Partial:
    assert table.readers
    rows, seen = table.readers
    visible = _visible(mixer, cache, seen[..., None], table.starts[:, None], positions[rows])
    parts = _attend(config, mixer, _fold(queries[rows]), cache["keys"], cache["values"], visible)
    parts = jax.tree.map(lambda x: _unfold(x, rows.shape[1]), parts)
    rows = jnp.where(seen > 0, rows, len(queries))
    peaks = jnp.full(queries.shape[:-1], MASKED).at[rows].max(parts.log_sums, mode="drop")
    weights = jnp.exp(parts.log_sums - peaks.at[rows].get(mode="clip"))
    outputs = jnp.zeros(queries.shape).at[rows].add(weights[..., None] * parts.outputs, mode="drop")
    # The part with the peak has weight 1, so only a query without any part has less.
    totals = jnp.maximum(jnp.zeros(peaks.shape).at[rows].add(weights, mode="drop"), 1)
    return Partial(outputs / totals[..., None], peaks + jnp.log(totals))


def _attend(
    config: ModelConfig,
    mixer: Attention,
    queries: Array,
    keys: Array,
    values: Array,
    visible: Array,
) -> Partial:
    """The queries are folded, and `visible` is [batch, queries, keys]."""
    visible = jnp.tile(visible, (1, mixer.heads // mixer.kv_heads, 1))
    if cudnn.is_used(config, mixer):
        return cudnn.attend_masked(queries, keys, values, visible)
    return attend_masked(queries, keys, values, visible, config.dtype)


def _fold(queries: Array) -> Array:
    """The query heads that share a key head become further queries of it.

    [batch, queries, kv_heads, group, size] -> [batch, kv_heads, group x queries, size]
    """
    return jax.lax.collapse(jnp.moveaxis(queries, 1, 3), 2, 4)


def _unfold(folded: Array, queries: int) -> Array:
    return jnp.moveaxis(folded.reshape(*folded.shape[:2], -1, queries, *folded.shape[3:]), 3, 1)


def _gather(stored: Array, pages: Array) -> Array:
    """[batch, block_pages] -> [batch, kv_heads, keys, size], in one copy."""
    _, kv_heads, page_size, size = stored.shape
    indices = pages[:, None] * kv_heads + jnp.arange(kv_heads)[:, None]
    gathered = stored.reshape(-1, page_size, size).at[indices].get(mode="promise_in_bounds")
    return gathered.reshape(len(pages), kv_heads, -1, size)


def _visible(
    mixer: Attention, cache: KVCache, seen: Array, starts: Array, positions: Array
) -> Array:
    """[batch, queries, pages], [batch, pages] and [batch, queries] -> [batch, queries, keys]."""
    offsets = jnp.arange(cache["keys"].shape[2])
    distances = positions[:, :, None, None] - starts[:, None, :, None] - offsets
    visible = (offsets < seen[..., None]) & (distances >= 0)
    if mixer.sliding_window:
        visible &= distances < mixer.sliding_window
    return visible.reshape(*positions.shape, -1)
