"""One decoder for every family, with LoRA.

It works on a flat list of tokens and leaves attention to its caller, so that the sampler (a KV
cache) and the learner (a prefix tree) run the same model. Layers are stacked and scanned.
"""

from collections.abc import Callable
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.precision import SAVED, linear, saved_for_backward

Weights = dict[str, Any]
"""Flax collections: "params", and "lora" when the rank is above 0."""

Attend = Callable[[Array, Array, Any, Any], tuple[Array, Any, Any]]
"""(queries, kv, state, layer input) -> (outputs, state, layer output).

Queries are [tokens, heads, size], already scaled, and kv is [tokens, 2, kv_heads, size]. The state
passes from layer to layer; layer inputs and outputs are stacked along their first axis.
"""

_NORMAL = nn.initializers.normal(0.02)


class Projection(nn.Module):
    config: ModelConfig
    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        config, inputs = self.config, x.shape[-1]
        y = linear(x, self.param("weight", _NORMAL, (self.features, inputs)), config.dtype)
        if self.name in config.biased:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        if rank := config.lora_rank:

            def uniform() -> Array:
                bound = inputs**-0.5
                key = self.make_rng("params")
                return jax.random.uniform(key, (rank, inputs), minval=-bound, maxval=bound)

            down = self.variable("lora", "A", uniform).value
            up = self.variable("lora", "B", jnp.zeros, (self.features, rank)).value
            narrow = saved_for_backward(
                linear(x, down, config.dtype) * config.lora_alpha / rank, config.dtype
            )
            y += linear(narrow, up, config.dtype)
        return y


class Norm(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("weight", nn.initializers.ones, x.shape[-1:])
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.config.norm_eps) * scale


class Layer(nn.Module):
    config: ModelConfig
    attend: Attend

    @nn.compact
    def __call__(
        self, carry: tuple[Array, Any], layer_input: Any, rotation: tuple[Array, Array]
    ) -> tuple[tuple[Array, Any], Any]:
        config, (x, state) = self.config, carry

        def project(name: str, inputs: Array, features: int) -> Array:
            return Projection(config, features, name=name)(inputs)

        def heads(name: str, inputs: Array, count: int) -> Array:
            projected = project(name, inputs, count * config.head_size).reshape(len(x), count, -1)
            return saved_for_backward(projected, config.dtype) if config.qk_norm else projected

        normed = Norm(config, name="input_layernorm")(x)
        queries = heads("q_proj", normed, config.heads)
        keys = heads("k_proj", normed, config.kv_heads)
        values = heads("v_proj", normed, config.kv_heads)
        if config.qk_norm:
            queries, keys = Norm(config, name="q_norm")(queries), Norm(config, name="k_norm")(keys)
        queries = _rotate(queries, *rotation) * config.query_scale
        kv = jnp.stack([_rotate(keys, *rotation), values], axis=1)
        attended, state, layer_output = self.attend(queries, kv, state, layer_input)
        mixed = project("o_proj", attended.reshape(len(x), -1), config.width)
        x = saved_for_backward(x + mixed * config.residual_scale, "float32")

        normed = Norm(config, name="post_attention_layernorm")(x)
        if config.fused_mlp:
            gate, up = jnp.split(project("input_linear", normed, 2 * config.mlp_width), 2, axis=-1)
        else:
            gate, up = (project(n, normed, config.mlp_width) for n in ("gate_proj", "up_proj"))
        gated = nn.silu(saved_for_backward(gate, config.dtype)) * saved_for_backward(
            up, config.dtype
        )
        down = "output_linear" if config.fused_mlp else "down_proj"
        x += project(down, gated, config.width) * config.residual_scale
        return (x, state), layer_output


class Transformer(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(
        self, tokens: Array, positions: Array, attend: Attend, state: Any, layer_inputs: Any
    ) -> tuple[Array, Any, Any]:
        """Final hidden states [tokens, width], attention's state, and its stacked outputs."""
        chex.assert_rank(tokens, 1)
        chex.assert_equal_shape([tokens, positions])
        config = self.config
        embedding = self.param("embed_tokens", _NORMAL, (config.vocab_size, config.width))
        if not config.tied:
            self.param("lm_head", _NORMAL, embedding.shape)
        angles = positions[:, None, None] * jnp.array(config.rope_frequencies, jnp.float32)
        policy = None if config.remat else jax.checkpoint_policies.save_only_these_names(SAVED)
        layers = nn.scan(
            nn.remat(Layer, prevent_cse=False, policy=policy),
            variable_axes={"params": 0, "lora": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            length=config.layers,
            check_constancy_invariants=False,
        )(config, attend, name="layers")
        # Rounded like a frozen embedding, so that a model and its export are the same policy.
        embedded = saved_for_backward(embedding[tokens].astype(jnp.float32), config.dtype)
        carry = embedded * config.embedding_scale, state
        (x, state), layer_outputs = layers(carry, layer_inputs, (jnp.cos(angles), jnp.sin(angles)))
        # Scaling the hidden states scales the logits, at a small part of the cost.
        return Norm(config, name="norm")(x) * config.logit_scale, state, layer_outputs


def forward(config: ModelConfig, weights: Weights, *inputs: Any) -> Any:
    """`Transformer.__call__` as a pure function."""
    return Transformer(config).apply(weights, *inputs)


def initial_weights(config: ModelConfig, key: Array) -> Weights:
    """Random weights. Under `jit`, a collection that the caller drops is never made."""
    token = jnp.zeros(1, jnp.int32)
    weights = Transformer(config).init(key, token, token, lambda q, *_: (q, None, None), None, None)
    return dict(weights)


def output_embedding(config: ModelConfig, weights: Weights) -> Array:
    return weights["params"]["embed_tokens" if config.tied else "lm_head"]


def split_trainable(weights: Weights) -> tuple[Weights, Weights]:
    """(trainable, frozen): LoRA when there is any, else everything."""
    name = "lora" if "lora" in weights else "params"
    return {name: weights[name]}, {k: v for k, v in weights.items() if k != name}


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
