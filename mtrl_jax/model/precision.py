"""Matrix products with bfloat16 inputs and float32 results, forward and backward.

On a CPU, XLA widens a whole bfloat16 array to float32 before slicing or updating any part of it,
which makes a scan over layers ten times slower. So there, whatever a loop slices is stored as
uint16 bits. Other devices keep real bfloat16, which their libraries can read without a copy.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from mtrl_jax.model import runtime

SAVED = "saved"
FEW_TOKENS = 64


def to_storage(values: Array, dtype: str) -> Array:
    """`values` rounded to `dtype`, in a form that loops can slice cheaply."""
    return jax.lax.bitcast_convert_type(from_storage(values, dtype), storage_dtype(dtype))


def storage_dtype(dtype: str) -> str:
    return "uint16" if dtype == "bfloat16" and runtime.on_cpu() else dtype


def from_storage(stored: Array, dtype: str) -> Array:
    if stored.dtype == jnp.uint16:
        stored = jax.lax.bitcast_convert_type(stored, jnp.bfloat16)
    return stored.astype(dtype)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def saved_for_backward(values: Array, dtype: str) -> Array:
    """`values` rounded to `dtype`, and stored for the backward pass, which redoes all the rest."""
    if dtype == "bfloat16" and not runtime.on_cpu():
        # XLA deletes a conversion to bfloat16 and back on a GPU, but keeps this.
        values = jax.lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    return from_storage(checkpoint_name(to_storage(values, dtype), SAVED), "float32")


saved_for_backward.defjvp(
    lambda dtype, values, tangents: (saved_for_backward.fun(values[0], dtype), tangents[0])
)


def product(spec: str, left: Array, right: Array, dtype: str) -> Array:
    """An einsum of inputs rounded to `dtype`, accumulated and returned in float32."""
    return jnp.einsum(
        spec,
        from_storage(left, dtype),
        from_storage(right, dtype),
        preferred_element_type=jnp.float32,
        # Otherwise GPUs and TPUs round float32 inputs too.
        precision="highest" if dtype == "float32" else None,
    )


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def linear(inputs: Array, weight: Array, dtype: str) -> Array:
    """[tokens, in] x [out, in] -> [tokens, out]. Plain autodiff would go back in float32."""
    if dtype == "float32" and len(inputs) <= FEW_TOKENS and runtime.on_cpu():
        # A CPU rearranges the right operand before multiplying, so that should be the small one.
        return jax.lax.optimization_barrier(product("oi,ti->ot", weight, inputs, dtype)).T
    return product("ti,oi->to", inputs, weight, dtype)


def _linear_forward(inputs: Array, weight: Array, dtype: str) -> tuple[Array, tuple[Array, Array]]:
    return linear(inputs, weight, dtype), (to_storage(inputs, dtype), weight)


def _linear_backward(dtype: str, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Any]:
    inputs, weight = saved
    inputs_gradient = product("to,oi->ti", cotangent, weight, dtype)
    if weight.dtype == jnp.uint16:
        return inputs_gradient, np.zeros(weight.shape, jax.dtypes.float0)
    return inputs_gradient, weight_gradient(cotangent, inputs, dtype).astype(weight.dtype)


def weight_gradient(cotangent: Array, inputs: Array, dtype: str) -> Array:
    """A CPU contracts a left operand's first axis slowly and in float32, so one is transposed."""

    def on_cpu() -> Array:
        if cotangent.shape[1] <= inputs.shape[1]:
            return product("ot,ti->oi", transposed(cotangent, dtype), inputs, dtype)
        flipped = product("it,to->io", transposed(inputs, dtype), cotangent, dtype)
        return transposed(flipped, "float32")

    return jax.lax.platform_dependent(
        cpu=on_cpu, default=lambda: product("to,ti->oi", cotangent, inputs, dtype)
    )


def transposed(values: Array, dtype: str) -> Array:
    """As a flat run of bits. XLA folds any other transpose into the product beside it."""
    rounded = from_storage(values, dtype)
    bits = jax.lax.bitcast_convert_type(rounded, f"uint{8 * rounded.dtype.itemsize}")
    flat = jax.lax.optimization_barrier(bits.mT.ravel())
    return jax.lax.bitcast_convert_type(flat.reshape(bits.mT.shape), dtype)


linear.defvjp(_linear_forward, _linear_backward)
