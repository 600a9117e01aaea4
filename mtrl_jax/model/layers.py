"""One layer of any family, with LoRA. Its modules have the names of Hugging Face's checkpoints."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from mtrl_jax.model.attention import Attending
from mtrl_jax.model.config import Attention, Mixer, ModelConfig, Recurrence
from mtrl_jax.model.experts import Bank, mix_experts, route
from mtrl_jax.model.families import FUSED_MLP, MLP, Experts
from mtrl_jax.model.precision import linear, saved_for_backward
from mtrl_jax.model.recurrence import Recurring
from mtrl_jax.model.rope import rotate

Mix = Callable[[Any, Any, Any], tuple[Array, Any]]
"""(mixer, `Attending` or `Recurring`, layer input) -> (outputs, layer output).

Outputs are [tokens, heads, size]. A stack's layer inputs and outputs lie along their first axis.
"""

NORMAL, ZEROS = nn.initializers.normal(0.02), nn.initializers.zeros
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"silu": nn.silu, "gelu_pytorch_tanh": nn.gelu}


class Projection(nn.Module):
    config: ModelConfig
    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        config, inputs = self.config, x.shape[-1]
        y = linear(x, self.param("weight", NORMAL, (self.features, inputs)), config.dtype)
        if self.name in config.biased:
            y += self.param("bias", ZEROS, (self.features,))
        # PEFT reads an MLP's names as those of the experts beside it.
        if (rank := config.lora_rank) and not (config.experts and self.name in MLP | FUSED_MLP):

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


class Gate(nn.Module):
    """A few scores for each token. In float32, since rounding them would change routes."""

    config: ModelConfig
    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = linear(x, self.param("weight", NORMAL, (self.features, x.shape[-1])), "float32")
        if self.name in self.config.biased:
            y += self.param("bias", ZEROS, (self.features,))
        return y


class Norm(nn.Module):
    config: ModelConfig
    has_offset: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        offset = self.config.family.norm_offset * self.has_offset
        scale = self.param("weight", nn.initializers.constant(1 - offset), x.shape[-1:])
        return _normalise(self.config, x) * (scale + offset)


class Mixture(nn.Module):
    config: ModelConfig
    experts: Experts

    @nn.compact
    def __call__(self, x: Array, scores: Array, frozen: Bank | None) -> Array:
        experts, width = self.experts, self.config.width
        shapes = {"gate_up_proj": (2 * experts.width, width), "down_proj": (width, experts.width)}
        if experts.clamp:
            shapes |= {f"{name}_bias": shape[:1] for name, shape in shapes.items()}  # type: ignore
        bank = frozen or Bank(
            {
                name: self.param(name, NORMAL, (experts.count, *shapes[name]))[None]
                for name in shapes
            },
            layer=0,
        )
        return mix_experts(self.config, bank, x, *route(experts, scores))


class Layer(nn.Module):
    config: ModelConfig
    mixer: Mixer
    mix: Mix
    project: Callable[[str, Array], Array] | None = None
    """(name, x) -> y, for a caller that has laid out the projections' weights in its own way."""

    @nn.compact
    def __call__(
        self, x: Array, layer_input: Any, rotation: Any, frozen: Bank | None
    ) -> tuple[Array, Any]:
        config, family = self.config, self.config.family
        normed = self._norm("input_layernorm", x)
        if isinstance(self.mixer, Attention):
            mixed, output = self._attention(self.mixer, normed, layer_input, rotation)
        else:
            mixed, output = self._recurrence(self.mixer, normed, layer_input)
        if family.output_norms:
            mixed = self._norm("post_attention_layernorm", self._saved(mixed))
        x = saved_for_backward(x + mixed * config.residual_scale, "float32")

        if family.output_norms:
            fed = self._feed_forward(self._norm("pre_feedforward_layernorm", x), frozen)
            fed = self._norm("post_feedforward_layernorm", self._saved(fed))
        else:
            fed = self._feed_forward(self._norm("post_attention_layernorm", x), frozen)
        x += fed * config.residual_scale
        if family.layer_scalar:
            x *= jax.lax.stop_gradient(self.param("layer_scalar", nn.initializers.ones, (1,)))
        return x, output

    def _attention(
        self, mixer: Attention, x: Array, layer_input: Any, rotation: Any
    ) -> tuple[Array, Any]:
        family = self.config.family

        def heads(name: str, count: int, parts: int = 1) -> Array:
            projected = self._project(name, x, count * parts * mixer.head_size)
            projected = projected.reshape(len(x), count, -1)
            return self._saved(projected) if family.qk_norm else projected

        queries = heads("q_proj", mixer.heads, 2 if family.output_gates else 1)
        if family.output_gates:
            queries, gates = jnp.split(queries, 2, axis=-1)
        keys = heads("k_proj", mixer.kv_heads)
        values = keys if mixer.keys_are_values else heads("v_proj", mixer.kv_heads)
        if family.qk_norm:
            queries, keys = self._norm("q_norm", queries), self._norm("k_norm", keys)
        if family.value_norm:
            values = _normalise(self.config, values)
        inputs = Attending(
            queries=rotate(queries, *rotation) * mixer.query_scale,
            kv=jnp.stack([rotate(keys, *rotation), values], axis=1),
            sinks=self.param("sinks", ZEROS, (mixer.heads,)) if family.sinks else None,
        )
        attended, output = self.mix(mixer, inputs, layer_input)
        if family.output_gates:
            attended *= nn.sigmoid(gates)
        flat = attended.reshape(len(x), -1)
        return self._project("o_proj", flat, self.config.width), output

    def _recurrence(self, mixer: Recurrence, x: Array, layer_input: Any) -> tuple[Array, Any]:
        heads = mixer.value_heads
        steps = self._project("in_proj_a", x, heads) + self.param("dt_bias", ZEROS, (heads,))
        inputs = Recurring(
            qkv=self._saved(self._project("in_proj_qkv", x, mixer.channels)),
            strengths=nn.sigmoid(self._project("in_proj_b", x, heads)),
            log_decays=-jnp.exp(self.param("A_log", ZEROS, (heads,))) * nn.softplus(steps),
            kernel=self.param("conv1d", NORMAL, (mixer.channels, 1, mixer.taps))[:, 0],
        )
        recalled, output = self.mix(mixer, inputs, layer_input)
        gates = nn.silu(self._saved(self._project("in_proj_z", x, heads * mixer.value_size)))
        gated = Norm(self.config, has_offset=False, name="norm")(recalled).reshape(gates.shape)
        return self._project("out_proj", gated * gates, self.config.width), output

    def _feed_forward(self, x: Array, frozen: Bank | None) -> Array:
        config, experts = self.config, self.config.experts
        if not experts:
            return self._mlp(x)
        scores = Gate(config, experts.count, name="router")(x)
        routed = Mixture(config, experts, name="experts")(x, scores, frozen)
        if not config.mlp_width:
            return routed
        if not config.family.output_gates:
            return routed + self._mlp(x)
        return routed + self._mlp(x) * nn.sigmoid(Gate(config, 1, name="shared_expert_gate")(x))

    def _mlp(self, x: Array) -> Array:
        config, fused = self.config, self.config.family.fused_mlp
        if fused:
            gate, up = jnp.split(self._project("input_linear", x, 2 * config.mlp_width), 2, axis=-1)
        else:
            gate, up = (self._project(n, x, config.mlp_width) for n in ("gate_proj", "up_proj"))
        gated = _ACTIVATIONS[config.family.activation](self._saved(gate)) * self._saved(up)
        return self._project("output_linear" if fused else "down_proj", gated, config.width)

    def _project(self, name: str, x: Array, features: int) -> Array:
        if self.project:
            return self.project(name, x)
        return Projection(self.config, features, name=name)(x)

    def _norm(self, name: str, x: Array) -> Array:
        return Norm(self.config, name=name)(x)

    def _saved(self, x: Array) -> Array:
        return saved_for_backward(x, self.config.dtype)


def mix_nothing(mixer: Mixer, inputs: Any, _: None) -> tuple[Array, None]:
    """A `Mix` whose outputs only have the right shape."""
    if isinstance(mixer, Attention):
        return inputs.queries, None
    return jnp.zeros((len(inputs.qkv), mixer.value_heads, mixer.value_size)), None


def _normalise(config: ModelConfig, x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.norm_eps)
