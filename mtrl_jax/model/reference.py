"""The model on one sequence by the textbook formulas: what the sampler and learner must equal."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mtrl_jax.model.attention import MASKED, Attending
from mtrl_jax.model.config import Attention, Mixer, ModelConfig, Recurrence
from mtrl_jax.model.logprobs import tempered_logits
from mtrl_jax.model.recurrence import Recurring
from mtrl_jax.model.transformer import Weights, forward, output_embedding


@jax.default_matmul_precision("highest")
def reference_logits(config: ModelConfig, weights: Weights, tokens: Array) -> Array:
    """[tokens] -> [tokens, the tokenizer's size]. It uses no kernel, no cache and no tree."""

    def mix(mixer: Mixer, inputs: Any, _: None) -> tuple[Array, None]:
        if isinstance(mixer, Attention):
            return reference_attention(mixer, inputs), None
        return reference_recurrence(mixer, inputs), None

    config = replace(config, has_hopper_kernel=False)
    hidden, _ = forward(config, weights, tokens, jnp.arange(len(tokens)), mix)
    logits = tempered_logits(config, output_embedding(config, weights), hidden, 1.0)
    return logits[:, : config.token_count]


def reference_attention(mixer: Attention, inputs: Attending) -> Array:
    keys, values = jnp.repeat(inputs.kv, mixer.heads // mixer.kv_heads, axis=2).swapaxes(0, 1)
    distances = jnp.arange(len(keys))[:, None] - jnp.arange(len(keys))
    visible = (distances >= 0) & (distances < (mixer.sliding_window or len(keys)))
    scores = jnp.where(visible, jnp.einsum("qhd,khd->hqk", inputs.queries, keys), MASKED)
    if inputs.sinks is not None:
        scores = jnp.dstack([scores, inputs.sinks[:, None] * jnp.ones(len(keys))])
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores)[..., : len(keys)], values)


def reference_recurrence(mixer: Recurrence, inputs: Recurring) -> Array:
    key_width = mixer.key_heads * mixer.key_size

    def step(state: tuple[Array, Array], token: tuple[Array, ...]) -> tuple[Any, Array]:
        (recent, memory), (qkv, strength, log_decay) = state, token
        recent = jnp.vstack([recent[1:], qkv])
        mixed = jax.nn.silu((recent * inputs.kernel.T).sum(0))
        pair = mixed[: 2 * key_width].reshape(2, mixer.key_heads, -1)
        pair /= jnp.sqrt((pair**2).sum(-1, keepdims=True) + 1e-6)
        query, key = pair.repeat(mixer.value_heads // mixer.key_heads, axis=1)[..., None]
        memory *= jnp.exp(log_decay)[:, None, None]
        error = mixed[2 * key_width :].reshape(mixer.value_heads, -1) - (key * memory).sum(1)
        memory += key * (strength[:, None] * error)[:, None]
        return (recent, memory), (query * memory).sum(1) / mixer.key_size**0.5

    memory = jnp.zeros((mixer.value_heads, mixer.key_size, mixer.value_size))
    tokens = inputs.qkv, inputs.strengths, inputs.log_decays
    return jax.lax.scan(step, (jnp.zeros(inputs.kernel.T.shape), memory), tokens)[1]
