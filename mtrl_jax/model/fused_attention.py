"""A micro-batch's attention in two cuDNN calls: to its own tokens, and to its shared prefix.

Every query sees the whole prefix, so that call needs no mask. The other has the tree's mask, and
the causal flag lets cuDNN skip half of it. `attention.attend` is the reference for this.
"""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from mtrl_jax.model import cudnn
from mtrl_jax.model.attention import MASKED, Attending, Partial, join
from mtrl_jax.model.precision import SAVED


class Tree(NamedTuple):
    """A micro-batch's tokens in depth-first order, below `depth` tokens of prefix."""

    positions: Any  # [tokens]
    subtree_end: Any  # [tokens]; 0 for padding
    depth: Any


class Keys(NamedTuple):
    """The arguments of one call."""

    keys: Array  # [1, kv_heads, keys, size]
    values: Array
    mask: cudnn.Mask
    is_seen: Array  # [keys]: by any query. cuDNN leaves the gradients of the others undefined
    sees_any: Array  # [queries]


def attend_fused(window: int, inputs: Attending, prefix_kv: Array, tree: Tree) -> Array:
    """[tokens, heads, size]. `prefix_kv` is shaped like `inputs.kv`, and is padded at its end."""
    chex.assert_rank([inputs.queries, inputs.kv, prefix_kv], [3, 4, 4])
    order = jnp.arange(len(tree.positions))
    # Padding sees itself, so that every query sees some key.
    visible = (order <= order[:, None]) & (
        order[:, None] < jnp.maximum(tree.subtree_end, order + 1)
    )
    prefix_positions, prefix_visible = jnp.arange(len(prefix_kv)), None
    if window:
        visible &= tree.positions[:, None] - tree.positions < window
        count = min(window + -window % 128, len(prefix_kv))
        start = jnp.clip(tree.depth - count, 0, len(prefix_kv) - count)
        prefix_kv = jax.lax.dynamic_slice_in_dim(prefix_kv, start, count)
        prefix_positions = start + jnp.arange(count)
        prefix_visible = tree.positions[:, None] - prefix_positions < window
        prefix_visible &= prefix_positions < tree.depth
    prefix_length = (prefix_positions < tree.depth).sum(dtype=jnp.int32)
    arrays = (x.astype(jnp.bfloat16) for x in (inputs.queries, inputs.kv, prefix_kv))
    outputs = _two_calls(*arrays, inputs.sinks, visible, prefix_visible, prefix_length)
    return outputs.astype(jnp.float32)


@jax.custom_vjp
def _two_calls(*arguments: Any) -> Array:
    return _forward(*arguments)[0]


def _forward(
    queries: Array, kv: Array, prefix_kv: Array, sinks: Array | None, *masks: Any
) -> tuple[Array, Any]:
    queries, kv = checkpoint_name(queries, SAVED), checkpoint_name(kv, SAVED)
    parts = []
    for call in _calls(kv, prefix_kv, *masks):
        outputs, log_sums = cudnn.forward(_by_head(queries), call.keys, call.values, call.mask)
        outputs = jnp.where(call.sees_any[:, None], outputs, 0)
        parts.append(Partial(outputs, jnp.where(call.sees_any, log_sums, MASKED)))
    result = join(*parts)
    if sinks is not None:
        result = join(result, Partial(jnp.zeros(()), sinks[:, None]))
    result = Partial(
        checkpoint_name(result.outputs.astype(jnp.bfloat16), SAVED),
        checkpoint_name(result.log_sums, SAVED),
    )
    return _by_token(result.outputs), (queries, kv, prefix_kv, sinks, masks, result)


def _backward(saved: Any, cotangent: Array) -> tuple[Any, ...]:
    """Each call's own backward kernel is exact when it is given the joined result."""
    queries, kv, prefix_kv, sinks, masks, result = saved
    queries_gradient, kv_gradients = jnp.zeros(queries.shape), []
    for call in _calls(kv, prefix_kv, *masks):
        arrays = _by_head(queries), call.keys, call.values
        gradients = cudnn.backward(*arrays, call.mask, result, _by_head(cotangent))
        by_queries, by_keys, by_values = map(_by_token, gradients)
        queries_gradient += jnp.where(call.sees_any[:, None, None], by_queries, 0)
        by_kv = jnp.stack([by_keys, by_values], axis=1)
        kv_gradients.append(jnp.where(call.is_seen[:, None, None, None], by_kv, 0))
    sinks_gradient = None
    if sinks is not None:
        baselines = (_by_head(cotangent).astype(jnp.float32) * result.outputs).sum(-1)
        sinks_gradient = -(jnp.exp(sinks[:, None] - result.log_sums) * baselines).sum((0, 2))
    return queries_gradient.astype(queries.dtype), *kv_gradients, sinks_gradient, None, None, None


_two_calls.defvjp(_forward, _backward)


def _calls(
    kv: Array, prefix_kv: Array, visible: Array, prefix_visible: Array | None, prefix_length: Array
) -> tuple[Keys, Keys]:
    all_tokens = jnp.ones(len(kv), bool)
    own_mask = cudnn.Mask(visible[None], is_causal=True)
    if prefix_visible is None:
        lengths = jnp.full(1, len(kv), jnp.int32), jnp.maximum(prefix_length, 1)[None]
        prefix_mask, sees_prefix = cudnn.Mask(lengths=lengths), all_tokens & (prefix_length > 0)
    else:
        prefix_mask, sees_prefix = cudnn.Mask(prefix_visible[None]), prefix_visible.any(1)
    is_seen = jnp.arange(len(prefix_kv)) < prefix_length
    return (
        Keys(_by_head(kv[:, 0]), _by_head(kv[:, 1]), own_mask, all_tokens, all_tokens),
        Keys(
            _by_head(prefix_kv[:, 0]), _by_head(prefix_kv[:, 1]), prefix_mask, is_seen, sees_prefix
        ),
    )


def _by_head(array: Array) -> Array:
    """[tokens, heads, size] -> [1, heads, tokens, size]."""
    return array.swapaxes(0, 1)[None]


def _by_token(array: Array) -> Array:
    return array[0].swapaxes(0, 1)
