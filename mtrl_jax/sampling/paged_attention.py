"""Attention to a paged KV cache, whose arrays are [pages, kv_heads, page_size, head_size].

The queries of a pass are ordered so that those with a common prefix are neighbours. They are cut
into tiles, and a tile gathers each page that any of its queries sees once, a block of pages at a
time. On an accelerator, a page that few queries see is not gathered: its queries go to the page.
Each part gives outputs and log-sums, by which the parts are then joined.

On a Hopper GPU, one kernel takes each tile through its pages, and nothing is gathered.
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
from mtrl_jax.sampling import hopper_attention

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
    if uses_kernel(config):
        result = _attend_in_kernel(mixer, queries, cache, positions, table)
    else:
        result = _attend_by_tiles(config, mixer, queries, cache, positions, table)
    if table.readers:
        result = join(result, _attend_in_place(config, mixer, queries, cache, positions, table))
    if inputs.sinks is not None:
        result = join(result, Partial(jnp.zeros(()), inputs.sinks.reshape(kv_heads, -1)))
    return result.outputs.reshape(inputs.queries.shape), cache


def uses_kernel(config: ModelConfig) -> bool:
    """All layers or none, since they share a page table."""
    sizes = {mixer.head_size for mixer in config.mixers if isinstance(mixer, Attention)}
    return config.has_hopper_kernel and sizes <= set(hopper_attention.HEAD_SIZES)


def _attend_in_kernel(
    mixer: Attention, queries: Array, cache: KVCache, positions: Array, table: PageTable
) -> Partial:
    """Each block of the table is one page."""
    tile_count, _, tile_size, _ = table.tiles.seen.shape
    pages, seen = table.tiles.pages[..., 0], table.tiles.seen[..., 0]
    offsets = positions.reshape(tile_count, 1, tile_size) - table.starts[pages][..., None]
    first = offsets - mixer.sliding_window + 1 if mixer.sliding_window else jnp.zeros_like(offsets)
    bounds = jnp.stack([first, jnp.minimum(seen, offsets + 1)], axis=2)

    group, heads_at_once = queries.shape[2], hopper_attention.ROWS // tile_size
    queries = jnp.pad(queries, [(0, 0), (0, 0), (0, -group % heads_at_once), (0, 0)])
    parts = hopper_attention.attend_pages(
        _fold(queries.reshape(tile_count, tile_size, *queries.shape[1:])),
        cache["keys"],
        cache["values"],
        pages,
        table.tiles.block_counts,
        jnp.tile(bounds, heads_at_once),
    )
    return jax.tree.map(lambda x: _by_token(x, tile_size)[:, :, :group], _join_blocks(parts))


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
        parts = jax.tree.map(lambda x: x.reshape(tile_count, block_count, *x.shape[1:]), parts)
        outputs, log_sums = _join_blocks(parts)
    by_tile = Partial(outputs.reshape(tiles.shape), log_sums.reshape(tiles.shape[:-1]))
    return jax.tree.map(lambda x: _by_token(x, tile_size), by_tile)


def _join_blocks(parts: Partial) -> Partial:
    """Over axis 1."""
    outputs = (jax.nn.softmax(parts.log_sums, axis=1)[..., None] * parts.outputs).sum(1)
    return Partial(outputs, jax.nn.logsumexp(parts.log_sums, axis=1))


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


def _by_token(tiles: Array, tile_size: int) -> Array:
    return jax.lax.collapse(_unfold(tiles, tile_size), 0, 2)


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
