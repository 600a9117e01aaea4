"""A model's shape, read from a Hugging Face `config.json`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mtrl_jax.errors import UserError
from mtrl_jax.model.families import (
    FAMILIES,
    MULTIMODAL,
    RECURRENT,
    SLIDING,
    Experts,
    Family,
    Keys,
    Options,
)
from mtrl_jax.model.rope import Rope, read_rope

NEEDS_FLOAT32 = "mtrl_jax_needs_float32"
"""A key in an export's config.json: only in float32 are its weights those that were trained."""
_KEYS_OF_A_LAYER = {"type", "head_dim", "num_key_value_heads", "rope_scaling", "keys_are_values"}


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    query_scale: float
    rope: Rope
    sliding_window: int
    """How many tokens a query sees, its own included; 0 for all."""
    keys_are_values: bool


@dataclass(frozen=True)
class Recurrence:
    """A gated delta rule, after a short convolution."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        """Of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


Mixer = Attention | Recurrence
"""The part of a layer that lets a token see earlier ones."""


@dataclass(frozen=True)
class Stack:
    """Layers of one kind, whose weights lie stacked under `path`."""

    path: tuple[str, ...]
    mixer: Mixer
    layers: range

    def rotation(self, positions: Any) -> Any:
        return self.mixer.rope.at(positions) if isinstance(self.mixer, Attention) else None


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    vocab_size: int
    """Rows of the embedding. Only the first `token_count` are tokens; the rest are never drawn."""
    token_count: int
    width: int
    mlp_width: int
    """0 where there are only experts."""
    experts: Experts | None
    stacks: tuple[Stack, ...]
    window: int
    norm_eps: float
    tied: bool
    biased: frozenset[str]
    """The projections that have a bias."""
    embedding_scale: float
    residual_scale: float
    """Multiplies what attention and the MLP add to the residual stream."""
    logit_scale: float
    logit_cap: float
    needs_float32: bool = False
    dtype: str = "float32"
    """What matrix products round their inputs to. Everything else is float32."""
    lora_rank: int = 0
    lora_alpha: float = 0.0
    remat: bool = False
    cudnn_head_size: int = 0
    """Attention with heads up to this size runs in cuDNN. 0 leaves all of it to XLA."""
    has_hopper_kernel: bool = False
    """Whether the Pallas kernels for Hopper GPUs may be used, where the shapes suit them."""

    @property
    def layer_places(self) -> list[tuple[int, int]]:
        """For each layer in order, the index of its stack, and its own index in that stack."""
        places = {
            layer: (index, number)
            for index, stack in enumerate(self.stacks)
            for number, layer in enumerate(stack.layers)
        }
        return [places[layer] for layer in sorted(places)]

    @property
    def mixers(self) -> list[Mixer]:
        return [self.stacks[stack].mixer for stack, _ in self.layer_places]

    @property
    def layers(self) -> int:
        return sum(len(stack.layers) for stack in self.stacks)

    @property
    def sliding_windows(self) -> set[int]:
        mixers = (stack.mixer for stack in self.stacks)
        return {mixer.sliding_window for mixer in mixers if isinstance(mixer, Attention)}

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(stack.mixer, Recurrence) for stack in self.stacks)


def text_config(config: Keys) -> dict[str, Any]:
    """The `config.json` that the text model would have on its own."""
    if (name := str(config.get("model_type"))) not in MULTIMODAL:
        return dict(config)
    outer = {key: config[key] for key in config if key.startswith(("tie_word", "quantization"))}
    architectures = [
        MULTIMODAL[name].text_architecture if own.endswith("ForConditionalGeneration") else own
        for own in config.get("architectures") or ["ForConditionalGeneration"]
    ]
    own = {"model_type": f"{name}_text", "architectures": architectures}
    return outer | (config.get("text_config") or {}) | own


def read_config(config: Keys) -> ModelConfig:
    config = text_config(config)
    if (name := str(config.get("model_type"))) not in FAMILIES:
        known = ", ".join(sorted([*FAMILIES, *MULTIMODAL]))
        raise UserError(f"model_type '{name}' is not supported. Use {known}.")
    family = FAMILIES[name]
    keys = {**family.defaults, **{key: value for key, value in config.items() if value is not None}}
    _refuse_unsupported(family, keys)
    switched_on = (names for key, names in family.bias_switches.items() if keys.get(key))
    try:
        options = family.options(keys)
        mixers = [_mixer(family, options, keys, layer) for layer in family.layers(keys)]
        if len(mixers) != keys["num_hidden_layers"]:
            raise UserError("layer_types should have num_hidden_layers entries.")
        return ModelConfig(
            family=family,
            vocab_size=keys["vocab_size"],
            token_count=keys["vocab_size"],
            needs_float32=bool(keys.get(NEEDS_FLOAT32)),
            width=keys["hidden_size"],
            mlp_width=keys["intermediate_size"] if options.mlp_width is None else options.mlp_width,
            experts=options.experts,
            stacks=_stacks(mixers),
            window=keys["max_position_embeddings"],
            norm_eps=keys.get("rms_norm_eps", 1e-6),
            tied=keys.get("tie_word_embeddings", False),
            biased=family.always_biased.union(*switched_on),
            embedding_scale=options.embedding_scale,
            residual_scale=options.residual_scale,
            logit_scale=options.logit_scale,
            logit_cap=options.logit_cap,
        )
    except KeyError as error:
        raise UserError(f"the key {error} is missing.") from error


def _refuse_unsupported(family: Family, keys: Keys) -> None:
    for architecture in keys.get("architectures", ()):
        if not architecture.endswith("ForCausalLM"):
            raise UserError(f"the architecture {architecture} is not supported.")
    if quantization := keys.get("quantization_config"):
        method = quantization.get("quant_method")
        if method not in family.only.get("quant_method", ()):
            raise UserError(f"a quantised model ({method}) is not supported.")
    activation = "hidden_act" if family.activation == "silu" else "hidden_activation"
    only = {activation: (family.activation,), "use_sliding_window": (False,), "is_causal": (True,)}
    for key, values in {**only, **family.only}.items():
        if key in keys and keys[key] not in values:
            raise UserError(f"{key}={json.dumps(keys[key])} is not supported.")


def _mixer(family: Family, options: Options, keys: Keys, layer: Keys) -> Mixer:
    if layer["type"] not in family.layer_types:
        raise UserError(f"a model with {layer['type']} layers is not supported.")
    if others := set(layer) - _KEYS_OF_A_LAYER:
        raise UserError(f"a layer with its own {min(others)} is not supported.")
    keys = {**keys, **layer}
    if layer["type"] == RECURRENT:
        sizes = "num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim"
        return Recurrence(*(keys[f"linear_{size}"] for size in (*sizes, "conv_kernel_dim")))
    heads = keys["num_attention_heads"]
    head_size = keys.get("head_dim") or keys["hidden_size"] // heads
    return Attention(
        heads=heads,
        kv_heads=keys.get("num_key_value_heads") or heads,
        head_size=head_size,
        query_scale=head_size**-0.5 if options.query_scale is None else options.query_scale,
        rope=read_rope(keys, head_size, "partial_rotary_factor" in family.defaults),
        sliding_window=keys["sliding_window"] if layer["type"] == SLIDING else 0,
        keys_are_values=layer.get("keys_are_values", False),
    )


def _stacks(mixers: Sequence[Mixer]) -> tuple[Stack, ...]:
    """A pattern of layers that repeats, and those left over. As few as possible are compiled."""
    count = len(mixers)
    periods = (
        period
        for period in range(1, count + 1)
        if all(mixers[n] == mixers[n % period] for n in range(count - count % period))
    )
    period = min(periods, key=lambda period: period + count % period)
    end = count - count % period
    groups = {
        "layers": [range(first, end, period) for first in range(period)],
        "last_layers": [range(number, number + 1) for number in range(end, count)],
    }
    return tuple(
        Stack((name, str(index)) if len(group) > 1 else (name,), mixers[layers[0]], layers)
        for name, group in groups.items()
        for index, layers in enumerate(group)
    )
