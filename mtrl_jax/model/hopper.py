"""The grouped product as a Pallas kernel for Hopper GPUs, such as the H100.

It reads an expert's weights where they lie in the stack of all layers. A library's grouped product
takes one layer's weights, which XLA would first copy out of that stack for every token.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

BLOCK = 64
"""The rows of a tile, and both sizes of a weight, must be multiples of this."""
LARGEST_TILE = 128
PIPELINE_DEPTH = 4


def grouped_product(
    x: Array,
    weights: Array,
    transpose: bool,
    layer: Array,
    experts: Array,
    tile_count: Array,
    interpret: Any = False,
) -> Array:
    """Tile t of x [tiles, rows, k] times weights[layer, experts[t]], which is [k, n].

    With `transpose` it is [n, k].
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as gpu

    tiles, rows, k = x.shape
    n = weights.shape[2 if transpose else 3]
    columns = next(size for size in (3 * BLOCK, 2 * BLOCK, BLOCK) if n % size == 0)

    def kernel(x_ref: Any, weights_ref: Any, matrices_ref: Any, outputs_ref: Any) -> None:
        tile, column = jax.lax.axis_index("tile"), jax.lax.axis_index("column")
        matrix = matrices_ref[tile]
        x_spec = gpu.BlockSpec((rows, BLOCK), lambda step: (tile, step), delay_release=1)
        if transpose:
            spec = gpu.BlockSpec((columns, BLOCK), lambda step: (column, step), delay_release=1)
        else:
            spec = gpu.BlockSpec((BLOCK, columns), lambda step: (step, column), delay_release=1)

        def multiply(sums: Any) -> Array:
            def add_block(_: Any, x_block: Any, block: Any) -> None:
                gpu.wgmma(sums, x_block, block.transpose((1, 0)) if transpose else block)

            pipeline = gpu.emit_pipeline(
                add_block,
                grid=(k // BLOCK,),
                in_specs=[x_spec, spec],
                max_concurrent_steps=PIPELINE_DEPTH,
            )
            pipeline(x_ref, weights_ref.at[matrix])
            return sums[...]

        def store(product: Array, buffer: Any) -> None:
            buffer[...] = product.astype(buffer.dtype)
            gpu.commit_smem()
            place = pl.ds(tile * rows, rows), pl.ds(column * columns, columns)
            gpu.copy_smem_to_gmem(buffer, outputs_ref.at[place])
            gpu.wait_smem_to_gmem(0)

        @pl.when(matrix >= 0)
        def _() -> None:
            product = pl.run_scoped(multiply, gpu.ACC((rows, columns)))
            pl.run_scoped(
                lambda buffer: store(product, buffer), gpu.SMEM((rows, columns), "bfloat16")
            )

    run = gpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((tiles * rows, n), jnp.bfloat16),
        grid=(tiles, n // columns),
        grid_names=("tile", "column"),
        compiler_params=gpu.CompilerParams(lowering_semantics=gpu.LoweringSemantics.Warpgroup),
        interpret=interpret,
    )
    matrices = jnp.where(jnp.arange(tiles) < tile_count, layer * weights.shape[1] + experts, -1)
    flat_x = x.astype(jnp.bfloat16).reshape(tiles * rows, k)
    outputs = run(flat_x, jax.lax.collapse(weights, 0, 2).astype(jnp.bfloat16), matrices)
    return outputs.astype(jnp.float32).reshape(tiles, rows, n)
