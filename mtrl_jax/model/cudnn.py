"""cuDNN's fused attention, in bfloat16. Arrays are [batch, heads, tokens, head_size].

JAX's public call rounds the log-sums to bfloat16, and joining two calls needs them exact. So this
file, and no other, uses `jax._src`. The `cuda` extra bounds JAX's version for that reason.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from mtrl_jax.model.attention import MASKED, Partial
from mtrl_jax.model.config import Attention, ModelConfig


class Mask(NamedTuple):
    """Which keys a query sees. All the parts that are given apply together."""

    visible: Array | None = None  # [batch, queries, keys]
    lengths: tuple[Array, Array] | None = None  # [batch] each: the queries and the keys in use
    is_causal: bool = False


def is_used(config: ModelConfig, mixer: Attention) -> bool:
    return mixer.head_size <= config.cudnn_head_size and mixer.head_size % 8 == 0


def attend_masked(queries: Array, keys: Array, values: Array, visible: Array) -> Partial:
    """As `attention.attend_masked`. An entry of the batch that sees nothing is skipped."""
    sees_any, is_used = visible.any(2), visible.any((1, 2)).astype(jnp.int32)
    lengths = is_used * queries.shape[2], is_used * keys.shape[2]
    outputs, log_sums = forward(queries, keys, values, Mask(visible, lengths))
    return Partial(
        jnp.where(sees_any[:, None, :, None], outputs, 0),
        jnp.where(sees_any[:, None], log_sums, MASKED),
    )


def forward(queries: Array, keys: Array, values: Array, mask: Mask) -> Partial:
    """The results of a query that sees no key are undefined."""
    from jax._src.cudnn.fused_attention_stablehlo import _dot_product_attention_fwd

    arrays, settings = _arguments(queries, keys, values, mask)
    return Partial(*_dot_product_attention_fwd(*arrays, *settings))


def backward(
    queries: Array, keys: Array, values: Array, mask: Mask, result: Partial, cotangent: Array
) -> tuple[Array, Array, Array]:
    """The gradients of queries, keys and values. `result` may be joined with that of other keys."""
    from jax._src.cudnn.fused_attention_stablehlo import _dot_product_attention_bwd_rule

    arrays, settings = _arguments(queries, keys, values, mask)
    residuals = *arrays, result.log_sums, result.outputs
    arguments = *settings, residuals, (cotangent,)
    return _dot_product_attention_bwd_rule(*arguments)[:3]


def _arguments(queries: Array, keys: Array, values: Array, mask: Mask) -> tuple[Any, Any]:
    from jax._src.cudnn import fused_attention_stablehlo as fused

    unused = jnp.zeros(0, queries.dtype)
    bias = unused
    if mask.visible is not None:
        bias = fused.combine_bias_and_mask(None, mask.visible[:, None], queries.dtype)
    mask_type = fused.MaskType.CAUSAL if mask.is_causal else fused.MaskType.NO_MASK
    if mask.lengths:
        mask_type = fused.MaskType.PADDING_CAUSAL if mask.is_causal else fused.MaskType.PADDING
    offsets_and_page_tables = [unused] * 4
    arrays = queries, keys, values, bias, *(mask.lengths or (unused, unused))
    scale, seed, dropout, sliding_window, gives_log_sums = 1.0, 0, 0.0, None, True
    has_bias_and_its_gradient = mask.visible is not None, False
    layout, version = fused.AttentionLayout.BNTH.value, fused.check_cudnn_version()
    return (*arrays, *offsets_and_page_tables), (
        *(scale, seed, dropout, has_bias_and_its_gradient, mask_type, layout),
        *(sliding_window, version, gives_log_sums),
    )
