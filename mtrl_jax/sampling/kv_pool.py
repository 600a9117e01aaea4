"""The model on a pool of cached keys and values: pure functions of fixed-shape arrays."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from mtrl_jax.model.attention import Visibility, attend_blocks
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.logprobs import draw_tokens, tempered_logits
from mtrl_jax.model.precision import to_storage
from mtrl_jax.model.transformer import Weights, forward


class NewTokens(NamedTuple):
    """Tokens to compute, from any mix of prompts and replies."""

    tokens: Any
    positions: Any
    slots: Any
    """Where in the pool each token's keys and values go; beyond it for padding."""
    key_slots: Any
    """The slot of each of the view's keys, [blocks, block]."""
    view: Visibility


class Draws(NamedTuple):
    """Distinct next-token distributions, and the draws to make from them."""

    temperatures: Any
    top_ps: Any
    distributions: Any
    uniforms: Any


def empty_pool(config: ModelConfig, capacity: int) -> Array:
    shape = config.layers, capacity, 2, config.kv_heads, config.head_size
    return jnp.zeros(shape, jnp.uint16 if config.dtype == "bfloat16" else jnp.float32)


def extend_pool(
    config: ModelConfig, weights: Weights, new: NewTokens, pool: Array
) -> tuple[Array, Array]:
    """The new tokens' hidden states, and the pool with their keys and values in it."""

    def attend_pool(queries: Array, kv: Array, pool: Array, layer: Array) -> tuple[Any, ...]:
        pool = pool.at[layer, new.slots].set(to_storage(kv, config.dtype), mode="drop")

        def fetch(block: Array) -> Array:
            stored = pool.at[layer, new.key_slots[block]].get(mode="promise_in_bounds")
            return jnp.moveaxis(stored, 0, 2)

        outputs, _ = attend_blocks(queries, fetch, config.kv_heads, new.view, config.dtype)
        return outputs, pool, None

    layers = jnp.arange(config.layers)
    hidden, pool, _ = forward(config, weights, new.tokens, new.positions, attend_pool, pool, layers)
    return hidden, pool


def draw(
    config: ModelConfig, head: Array, hidden: Array, draws: Draws
) -> tuple[Array, Array, Array]:
    """Tokens, log-probs and entropies. At temperature 0 the last two are those at 1."""
    greedy = draws.temperatures == 0
    logits = tempered_logits(
        config, head, hidden, jnp.where(greedy, 1, draws.temperatures)[:, None]
    )
    return draw_tokens(logits, greedy, draws.top_ps, draws.distributions, draws.uniforms)
