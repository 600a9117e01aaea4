"""A grouped matrix product: each tile of rows is multiplied by the weights of its own expert."""

from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from mtrl_jax.model import hopper, runtime
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.precision import linear, product, to_storage, weight_gradient


class Groups(NamedTuple):
    layer: Any
    experts: Any  # [tiles]
    tile_count: Any
    """The tiles in use, which come first. The results of the others are undefined."""


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_linear(config: ModelConfig, x: Array, weights: Array, groups: Groups) -> Array:
    """[tiles, rows, in] x [layers, experts, out, in] -> [tiles, rows, out]."""
    chex.assert_rank([x, weights, groups.experts], [3, 4, 1])
    if uses_kernel(config):
        return hopper.grouped_product(x, weights, True, *groups)

    def add_tile(tile: Array, outputs: Array) -> Array:
        weight = weights[groups.layer, groups.experts[tile]]
        return outputs.at[tile].set(linear(x[tile], weight, config.dtype))

    return _over_tiles(groups, add_tile, jnp.zeros((*x.shape[:2], weights.shape[2])))


def uses_kernel(config: ModelConfig) -> bool:
    assert config.experts
    is_aligned = config.width % hopper.BLOCK == config.experts.width % hopper.BLOCK == 0
    return config.has_hopper_kernel and is_aligned and config.lora_rank > 0


def _forward(config: ModelConfig, x: Array, weights: Array, groups: Groups) -> tuple[Array, Any]:
    return grouped_linear(config, x, weights, groups), (
        to_storage(x, config.dtype),
        weights,
        groups,
    )


def _backward(config: ModelConfig, saved: Any, cotangent: Array) -> tuple[Array, Any, None]:
    x, weights, groups = saved

    def add_by_inputs(tile: Array, by_inputs: Array) -> Array:
        weight = weights[groups.layer, groups.experts[tile]]
        return by_inputs.at[tile].set(product("to,oi->ti", cotangent[tile], weight, config.dtype))

    def add_by_weights(tile: Array, by_weights: Array) -> Array:
        gradient = weight_gradient(cotangent[tile], x[tile], config.dtype)
        return by_weights.at[groups.layer, groups.experts[tile]].add(gradient)

    if uses_kernel(config):
        by_inputs = hopper.grouped_product(cotangent, weights, False, *groups)
    else:
        by_inputs = _over_tiles(groups, add_by_inputs, jnp.zeros(x.shape))
    if config.lora_rank:  # the experts are frozen
        return by_inputs, None, None
    return by_inputs, _over_tiles(groups, add_by_weights, jnp.zeros_like(weights)), None


grouped_linear.defvjp(_forward, _backward)


def _over_tiles(groups: Groups, add_tile: Any, start: Array) -> Array:
    # A GPU would wait for the host at each turn of a loop whose length varies.
    count = groups.tile_count if runtime.on_cpu() else len(groups.experts)
    return jax.lax.fori_loop(0, count, add_tile, start)
