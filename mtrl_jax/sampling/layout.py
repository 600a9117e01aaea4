"""From a pass's chunks to the padded arrays that the device takes. It works by the page."""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate

import numpy as np

from mtrl_jax.algorithms.packing import NOWHERE, pad
from mtrl_jax.sampling.forward import Draws, PassInputs, Runs
from mtrl_jax.sampling.page_cache import PageCache, Prefix
from mtrl_jax.sampling.paged_attention import PageTable, Readers, Tiles
from mtrl_jax.sampling.scheduler import Chunk
from mtrl_jax.sampling.shapes import Shapes, padded_size
from mtrl_jax.sampling.state_cache import EMPTY, StateCache

Run = tuple[range, int, int]
"""Rows of the pass, the state that they start from, and where the state after them goes."""


def first_rows(chunks: Sequence[Chunk]) -> list[int]:
    """Where each chunk starts among the tokens of the pass, and where the last one ends."""
    return [0, *accumulate(len(chunk.tokens) + len(chunk.draft) for chunk in chunks)]


def lay_out_tokens(
    chunks: Sequence[Chunk],
    size: int,
    steps: int,
    cache: PageCache,
    page_count: int,
    windows: Collection[int],
    shapes: Shapes,
) -> PassInputs:
    """`size` tokens, for a device that holds the first `page_count` pages of the cache."""
    tokens: list[int] = []
    positions: list[int] = []
    slots = np.full((steps, size), NOWHERE, np.int32)
    seen = np.zeros((page_count, size), np.uint8)
    for chunk in chunks:
        first = len(tokens)
        tokens += chunk.tokens + chunk.draft
        positions += range(chunk.start.length, chunk.end.length + len(chunk.draft))
        written = cache.slots(chunk.spans + chunk.reserved)
        if steps == 1:
            slots[0, len(tokens) - len(written) : len(tokens)] = written
        else:
            slots[steps - len(written) :, first] = written
        page, used = chunk.end
        if chunk.reserved:
            page, offset, reserved = chunk.reserved[-1]
            used = offset + reserved
        # A sequence reads each page up to where its next page starts.
        seen[page.path[:-1], first : len(tokens)] = np.diff(cache.starts[page.path])[:, None]
        seen[page.number, first : len(tokens)] = used
    padded_positions = pad(np.array(positions, np.int32), size)
    starts = cache.starts[:page_count].copy()
    # Several steps have one query for each rollout, and drafts and prompts have more.
    readers = shapes.page_readers if steps == 1 else min(shapes.page_readers, 1)
    tables = {
        window: _page_table(seen, starts, padded_positions, window, readers, shapes)
        for window in windows
    }
    return PassInputs(pad(np.array(tokens, np.int32), size), padded_positions, slots, tables, [])


def lay_out_runs(
    chunks: Sequence[Chunk], size: int, states: StateCache, shapes: Shapes
) -> list[Runs]:
    """Single tokens go side by side. Longer runs go one after another, `chunk_tokens` at a time."""
    state_slots: dict[Prefix, tuple[int, int]] = states.finish_pass()
    singles: list[Run] = []
    pieces: list[Run] = []
    for chunk, first in zip(chunks, first_rows(chunks), strict=False):
        rows, (source, target) = range(first, first + len(chunk.tokens)), state_slots[chunk.end]
        if len(rows) == 1:
            singles.append((rows, source, target))
            continue
        for start in range(0, len(rows), shapes.chunk_tokens):
            pieces.append((rows[start : start + shapes.chunk_tokens], source, target))
            source = target
    side_by_side = min(shapes.parallel_states, size)
    single_rounds = math.ceil(min(size, states.most_runs) / side_by_side)
    runs = [_padded_runs(singles, (single_rounds, side_by_side, 1), shapes)]
    if size >= shapes.chunk_tokens:
        shape = size // shapes.chunk_tokens, 1, shapes.chunk_tokens
        runs.append(_padded_runs(pieces, shape, shapes))
    return runs


def lay_out_draws(chunks: Sequence[Chunk], size: int, steps: int, shapes: Shapes) -> Draws:
    """For each request in order, a draw after its context and after each token of its draft."""
    rows: list[int] = []
    settings: list[tuple[float, float]] = []
    distributions: list[int] = []
    uniforms: list[float] = []
    for chunk, end in zip(chunks, first_rows(chunks)[1:], strict=True):
        if not chunk.requests:
            continue
        count, sampling = 1 + len(chunk.draft), chunk.requests[0].sampling
        for request in chunk.requests:
            distributions += range(len(rows), len(rows) + count)
            uniforms += request.uniforms(count * steps)
        rows += range(end - count, end)
        settings += [(sampling.temperature, sampling.top_p)] * count
    logit_count = size if steps > 1 else padded_size(len(rows), shapes.logit_counts)
    draw_count = size if steps > 1 else padded_size(len(distributions), shapes.draw_counts)
    temperatures, top_ps = np.array(settings, np.float32).reshape(-1, 2).T
    padded_uniforms = pad(np.array(uniforms, np.float32), draw_count * steps * 2)
    return Draws(
        rows=pad(np.array(rows, np.int32), logit_count),
        temperatures=pad(temperatures, logit_count, 1),
        top_ps=pad(top_ps, logit_count, 1) if (top_ps < 1).any() else None,
        distributions=pad(np.array(distributions, np.int32), draw_count),
        uniforms=padded_uniforms.reshape(draw_count, steps, 2).swapaxes(0, 1),
    )


def _page_table(
    seen: np.ndarray,
    starts: np.ndarray,
    positions: np.ndarray,
    window: int,
    reader_count: int,
    shapes: Shapes,
) -> PageTable:
    """`seen` [pages, queries] says how many of a page's tokens are on each query's path."""
    page_count, size = seen.shape
    pages = np.flatnonzero(seen.any(axis=1))
    seen = seen[pages]
    if window:
        seen *= starts[pages, None] + seen > positions - window + 1
    readers = None
    if reader_count:
        is_read = seen > 0
        first, last = is_read.argmax(1), size - 1 - is_read[:, ::-1].argmax(1)
        in_place = last - first < reader_count
        rows = np.minimum(first[in_place], size - reader_count)[:, None] + np.arange(reader_count)
        shape = page_count, reader_count
        readers = Readers(np.zeros(shape, np.int32), np.zeros(shape, np.uint8))
        readers.rows[pages[in_place]] = rows
        readers.seen[pages[in_place]] = np.take_along_axis(seen[in_place], rows, axis=1)
        pages, seen = pages[~in_place], seen[~in_place]
    return PageTable(_tiles(pages, seen, page_count, shapes), readers, starts)


def _tiles(pages: np.ndarray, seen: np.ndarray, page_count: int, shapes: Shapes) -> Tiles:
    tile_size = math.gcd(seen.shape[1], shapes.tile_queries)
    by_tile = seen.reshape(len(pages), seen.shape[1] // tile_size, tile_size).swapaxes(0, 1)
    is_needed = by_tile.max(axis=2, initial=0) > 0
    block_counts = -(-is_needed.sum(axis=1, dtype=np.int32) // shapes.block_pages)
    blocks = shapes.fewest_blocks or math.ceil(page_count / shapes.block_pages)
    while blocks < block_counts.max():
        blocks *= 4
    tile_pages = np.zeros((len(by_tile), blocks * shapes.block_pages), np.int32)
    tile_seen = np.zeros((*tile_pages.shape, tile_size), np.uint8)
    for tile in range(len(by_tile)):
        needed = np.flatnonzero(is_needed[tile])
        tile_pages[tile, : len(needed)] = pages[needed]
        tile_seen[tile, : len(needed)] = by_tile[tile, needed]
    return Tiles(
        pages=tile_pages.reshape(len(by_tile), blocks, -1),
        seen=tile_seen.reshape(len(by_tile), blocks, -1, tile_size).swapaxes(2, 3),
        block_counts=None if shapes.fewest_blocks else block_counts,
    )


def _padded_runs(runs: Sequence[Run], shape: tuple[int, int, int], shapes: Shapes) -> Runs:
    rounds, side_by_side, length = shape
    rows = np.full((rounds * side_by_side, length), NOWHERE, np.int32)
    sources = np.full(len(rows), EMPTY, np.int32)
    targets = np.full(len(rows), NOWHERE, np.int32)
    for index, (run_rows, source, target) in enumerate(runs):
        rows[index, : len(run_rows)], sources[index], targets[index] = run_rows, source, target
    round_count = None if shapes.has_fixed_rounds else np.int32(math.ceil(len(runs) / side_by_side))
    return Runs(
        rows.reshape(shape), sources.reshape(rounds, -1), targets.reshape(rounds, -1), round_count
    )
