"""One decoder for every family.

It works on a flat list of tokens, and leaves to its caller how they see each other. Layers are
stacked by kind, and a scan runs one period of their pattern at a time. The sampler runs the same
layers one by one.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from operator import getitem
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from mtrl_jax.model.config import Mixer, ModelConfig, Stack
from mtrl_jax.model.experts import Bank
from mtrl_jax.model.layers import NORMAL, Layer, Mix, Norm, mix_nothing
from mtrl_jax.model.precision import SAVED, saved_for_backward

Weights = dict[str, Any]
"""Flax collections: "params", and "lora" when the rank is above 0."""

ByStack = Sequence[Any]
"""One entry for each of `config.stacks`."""


class Period(nn.Module):
    config: ModelConfig
    mixers: Sequence[Mixer]
    mix: Mix

    @nn.compact
    def __call__(
        self, x: Array, layer_inputs: ByStack, number: Array, shared: ByStack
    ) -> tuple[Array, ByStack]:
        outputs, is_alone = [], len(self.mixers) == 1
        policy = None if self.config.remat else jax.checkpoint_policies.save_only_these_names(SAVED)
        remade = nn.remat(Layer, prevent_cse=not is_alone, policy=policy)
        for index, mixer in enumerate(self.mixers):
            layer = remade(self.config, mixer, self.mix, name=str(index))
            if is_alone:
                nn.share_scope(self, layer)
            rotation, experts = shared[index]
            inputs = layer_inputs[index], rotation, experts and Bank(experts, number)
            x, output = layer(x, *inputs)
            outputs.append(output)
        return x, outputs


class Transformer(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(
        self, tokens: Array, positions: Array, mix: Mix, layer_inputs: ByStack | None = None
    ) -> tuple[Array, ByStack]:
        """Final hidden states [tokens, width], and `mix`'s stacked layer outputs."""
        chex.assert_rank(tokens, 1)
        chex.assert_equal_shape([tokens, positions])
        config = self.config
        embedding = self.param("embed_tokens", NORMAL, (config.vocab_size, config.width))
        if not config.tied:
            self.param("lm_head", NORMAL, embedding.shape)
        x = embed(config, embedding, tokens)
        layer_inputs = list(layer_inputs or [None] * len(config.stacks))
        outputs: list[Any] = []
        for name, group in groupby(config.stacks, lambda stack: stack.path[0]):
            stacks = list(group)
            own, mixers = slice(len(outputs), len(outputs) + len(stacks)), [s.mixer for s in stacks]
            numbers = jnp.arange(len(stacks[0].layers))
            shared = [self._shared(stack, positions) for stack in stacks]
            periods = nn.scan(
                Period,
                variable_axes={"params": 0, "lora": 0},
                split_rngs={"params": True},
                in_axes=(0, 0, nn.broadcast),
                check_constancy_invariants=False,
            )(config, tuple(mixers), mix, name=name)
            x, more = periods(x, layer_inputs[own], numbers, shared)
            outputs += more
        return _finished(config, Norm(config, name="norm")(x)), outputs

    def _shared(self, stack: Stack, positions: Array) -> tuple[Any, Any]:
        """What all of a stack's layers are given whole: the rotation, and frozen experts."""
        rotation = stack.rotation(positions)
        if not (self.config.experts and self.config.lora_rank) or self.is_initializing():
            return rotation, None
        return rotation, reduce(getitem, (*stack.path, "experts"), self.variables["params"])


def embed(config: ModelConfig, embedding: Array, tokens: Array) -> Array:
    # Rounded like a frozen embedding, so that a model and its export are the same policy.
    rounded = saved_for_backward(embedding[tokens].astype(jnp.float32), config.dtype)
    return rounded * config.embedding_scale


def final_norm(config: ModelConfig, params: Weights, x: Array) -> Array:
    return _finished(config, Norm(config).apply({"params": params}, x))


def forward(config: ModelConfig, weights: Weights, *inputs: Any) -> Any:
    """`Transformer.__call__` as a pure function."""
    return Transformer(config).apply(weights, *inputs)


def initial_weights(config: ModelConfig, key: Array) -> Weights:
    """Random weights. Under `jit`, a collection that the caller drops is never made."""
    token = jnp.zeros(1, jnp.int32)
    return dict(Transformer(config).init(key, token, token, mix_nothing))


def output_embedding(config: ModelConfig, weights: Weights) -> Array:
    return weights["params"][output_name(config)]


def output_name(config: ModelConfig) -> str:
    return "embed_tokens" if config.tied else "lm_head"


def split_trainable(weights: Weights) -> tuple[Weights, Weights]:
    """(trainable, frozen): LoRA when there is any, else everything."""
    name = "lora" if "lora" in weights else "params"
    return {name: weights[name]}, {k: v for k, v in weights.items() if k != name}


def _finished(config: ModelConfig, normed: Any) -> Array:
    # Scaling the hidden states scales the logits, at a small part of the cost.
    return normed * config.logit_scale
