"""Solving triangular systems with matrix products alone.

On a CPU, `lax.linalg.triangular_solve` waits for threads of the pool that it runs in, so two at
once can deadlock.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtrl_jax.model.precision import product

BLOCK = 32


@jax.custom_vjp
def solve_lower(matrix: Array, right: Array) -> Array:
    """The x [heads, n, size] with (I + L) x = `right`, where L is `matrix` below its diagonal."""
    heads, length, _ = right.shape
    block = math.gcd(length, BLOCK)
    by_blocks = matrix.reshape(heads, length // block, block, length // block, block)
    inverses = _invert(jnp.moveaxis(by_blocks.diagonal(axis1=1, axis2=3), -1, 0))

    def substitute(index: Array, solved: Array) -> Array:
        rows, own = (
            jax.lax.dynamic_slice_in_dim(x, index * block, block, axis=1) for x in (matrix, right)
        )
        # This block and the later ones are still 0 in `solved`.
        found = _times(inverses[index], own - _times(rows, solved))
        return jax.lax.dynamic_update_slice_in_dim(solved, found, index * block, axis=1)

    return jax.lax.fori_loop(0, length // block, substitute, jnp.zeros_like(right))


def _solve_forward(matrix: Array, right: Array) -> tuple[Array, Any]:
    solved = solve_lower(matrix, right)
    return solved, (matrix, solved)


def _solve_backward(saved: Any, cotangent: Array) -> tuple[Array, Array]:
    matrix, solved = saved
    # Read from its end, the transposed system is a lower one too.
    d_right = solve_lower(matrix.mT[:, ::-1, ::-1], cotangent[:, ::-1])[:, ::-1]
    return -jnp.tril(_times(d_right, solved.mT), -1), d_right


solve_lower.defvjp(_solve_forward, _solve_backward)


def _invert(blocks: Array) -> Array:
    """Each round joins the inverses of neighbouring diagonal blocks into one of twice the size."""
    size = blocks.shape[-1]
    inverses = jnp.broadcast_to(jnp.eye(size), blocks.shape)
    for level in range(size.bit_length() - 1):
        part = np.arange(size) >> level
        corners = (part[:, None] == part + 1) & (part % 2 == 0)
        inverses -= _times(inverses, _times(blocks * corners, inverses))
    return inverses


def _times(left: Array, right: Array) -> Array:
    return product("...ij,...jk->...ik", left, right, "float32")
