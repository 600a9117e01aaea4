"""Attention to a paged KV cache as a Pallas kernel for Hopper GPUs, such as the H100.

A block of threads takes one tile of queries through a list of pages, with an online softmax (Dao
et al. 2022). It reads each page where it lies, and the list may have any length. Where there are
too few tiles to fill the GPU, each list is split among several blocks, as in Flash-Decoding.
"""

import math
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from mtrl_jax.model.attention import MASKED, Partial

ROWS = 64
"""The queries in one of Hopper's matrix instructions."""
HEAD_SIZES = (64, 128, 256)
ENOUGH_BLOCKS, MOST_SPLITS = 256, 16
"""An H100 runs about that many blocks of this kernel at once."""
PIPELINE_DEPTH = 2
LOG2_E = math.log2(math.e)


def attend_pages(
    queries: Array,
    keys: Array,
    values: Array,
    pages: Array,
    page_counts: Array,
    bounds: Array,
) -> Partial:
    """Gives outputs [tiles, splits, kv_heads, rows, size] and log-sums, to be joined over splits.

    queries: [tiles, kv_heads, rows, size], where `rows` is a multiple of ROWS.
    keys, values: [cache pages, kv_heads, page_size, size].
    pages: [tiles, listed], of which a tile reads the first `page_counts` [tiles].
    bounds: [tiles, listed, 2, ROWS]. In a page, a row sees from its first bound up to its second.
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as gpu

    tiles, kv_heads, rows, size = queries.shape
    page_size, row_blocks = keys.shape[2], rows // ROWS
    chex.assert_shape(bounds, (*pages.shape, 2, ROWS))
    splits = min(max(ENOUGH_BLOCKS // (tiles * kv_heads * row_blocks), 1), MOST_SPLITS)
    matrix, column = gpu.Layout.WGMMA, gpu.Layout.WGMMA.reduce(1)

    def across(vector: Array, width: int) -> Array:
        return jax.lax.broadcast_in_dim(vector, (ROWS, width), [0])

    def kernel(*refs: Any) -> None:
        queries_ref, keys_ref, values_ref, pages_ref, counts_ref, bounds_ref = refs[:6]
        outputs_ref, log_sums_ref, tile_queries, arrival = refs[6:]
        tile, split, head, block = map(jax.lax.axis_index, ("tile", "split", "head", "block"))
        block_rows = pl.ds(block * ROWS, ROWS)
        gpu.copy_gmem_to_smem(queries_ref.at[tile, head, block_rows], tile_queries, arrival)
        # The splits take turns, so each gets its share of the pages that are already in L2.
        steps = jax.lax.div(counts_ref[tile] - split + splits - 1, splits)

        def add_page(_: Any, page_keys: Any, page_values: Any, page_bounds: Any, sums: Any) -> Any:
            outputs, peaks, totals = sums

            def multiply_keys(scores: Any) -> Array:
                gpu.wgmma(scores, tile_queries, page_keys.transpose((1, 0)))
                return scores[...]

            scores = pl.run_scoped(multiply_keys, gpu.ACC((ROWS, page_size)))
            first, end = (gpu.layout_cast(page_bounds[side], column) for side in range(2))
            offsets = gpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=matrix)
            visible = (across(first, page_size) <= offsets) & (offsets < across(end, page_size))
            scores = jnp.where(visible, scores * LOG2_E, MASKED)
            new_peaks = jnp.maximum(peaks, scores.max(axis=1))
            weights = jnp.exp2(scores - across(new_peaks, page_size))
            decay = jnp.exp2(peaks - new_peaks)

            def multiply_values(outputs: Any) -> None:
                gpu.wgmma(outputs, weights.astype(jnp.bfloat16), page_values)

            outputs = pl.run_state(multiply_values)(gpu.ACC.init(outputs * across(decay, size)))
            return outputs, new_peaks, totals * decay + weights.sum(axis=1)

        page_spec = gpu.BlockSpec(
            (None, None, page_size, size),
            lambda step: (pages_ref[tile, split + step * splits], head, 0, 0),
        )
        bounds_spec = gpu.BlockSpec(
            (None, None, 2, ROWS), lambda step: (tile, split + step * splits, 0, 0)
        )
        pipeline = gpu.emit_pipeline(
            add_page,
            grid=(steps,),
            in_specs=[page_spec, page_spec, bounds_spec],
            max_concurrent_steps=PIPELINE_DEPTH,
            # A peak above MASKED gives masked keys no weight even for a query that sees none.
            init_carry=(
                gpu.layout_cast(jnp.zeros((ROWS, size)), matrix),
                gpu.layout_cast(jnp.full(ROWS, MASKED / 2, jnp.float32), column),
                gpu.layout_cast(jnp.zeros(ROWS), column),
            ),
        )
        gpu.barrier_wait(arrival)
        outputs, peaks, totals = pipeline(keys_ref, values_ref, bounds_ref)
        totals = jnp.maximum(totals, 1)
        outputs *= across(1 / totals, size)
        outputs_ref[tile, split, head, block_rows] = outputs.astype(jnp.bfloat16)
        log_sums_ref[tile, split, head, block_rows] = peaks / LOG2_E + jnp.log(totals)

    shape = tiles, splits, kv_heads, rows
    run = gpu.kernel(
        kernel,
        out_type=[
            jax.ShapeDtypeStruct((*shape, size), jnp.bfloat16),
            jax.ShapeDtypeStruct(shape, jnp.float32),
        ],
        scratch_types=[gpu.SMEM((ROWS, size), jnp.bfloat16), gpu.Barrier()],
        grid=(tiles, splits, kv_heads, row_blocks),
        grid_names=("tile", "split", "head", "block"),
        compiler_params=gpu.CompilerParams(
            approx_math=True, lowering_semantics=gpu.LoweringSemantics.Warpgroup
        ),
    )
    return Partial(*run(queries, keys, values, pages, page_counts, bounds))
