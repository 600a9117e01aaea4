"""A model's shape, read from a Hugging Face `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtrl_jax.errors import UserError
from mtrl_jax.model.families import FAMILIES

# transformers 5 renames the layer types that the Hub's configs were written with.
_ATTENTION_LAYERS = {"attention", "full_attention"}
_MAMBA_LAYERS = {"mamba", "linear_attention"}

NEEDS_FLOAT32 = "mtrl_jax_needs_float32"
"""An export's key in config.json: rounding its weights to bfloat16 would undo part of training."""


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    """Rows of the embedding. Only the first `token_count` are tokens; the rest are never drawn."""
    token_count: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    window: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]
    tied: bool
    qk_norm: bool
    biased: frozenset[str]
    """The projections that have a bias."""
    fused_mlp: bool
    embedding_scale: float
    residual_scale: float
    """Multiplies what attention and the MLP add to the residual stream."""
    query_scale: float
    logit_scale: float
    needs_float32: bool = False
    dtype: str = "float32"
    """What matrix products round their inputs to. Everything else is float32."""
    lora_rank: int = 0
    lora_alpha: float = 0.0
    remat: bool = False


def read_config(config: Mapping[str, Any]) -> ModelConfig:
    if (name := str(config.get("model_type"))) not in FAMILIES:
        raise UserError(f"model_type '{name}' is not supported. Use {', '.join(FAMILIES)}.")
    family = FAMILIES[name]
    given = {key: value for key, value in config.items() if value is not None}
    config = {**family.defaults, **family.own_keys, **given}
    if unsupported := _unsupported_feature(config):
        raise UserError(f"{unsupported} is not supported.")
    own = {key: config[key] for key in family.own_keys}
    switched_on = (names for key, names in family.bias_switches.items() if config.get(key))
    try:
        width, heads = config["hidden_size"], config["num_attention_heads"]
        head_size = config.get("head_dim") or width // heads
        frequencies = _rope_frequencies(config, head_size)
        if own.get("position_embedding_type", "rope") != "rope":
            frequencies = np.zeros_like(frequencies)
        return ModelConfig(
            vocab_size=config["vocab_size"],
            token_count=config["vocab_size"],
            needs_float32=bool(config.get(NEEDS_FLOAT32)),
            width=width,
            mlp_width=own.get("shared_intermediate_size") or config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=head_size,
            window=config["max_position_embeddings"],
            norm_eps=config.get("rms_norm_eps", 1e-6),
            rope_frequencies=tuple(frequencies.tolist()),
            tied=config.get("tie_word_embeddings", False),
            qk_norm=family.qk_norm,
            biased=family.always_biased.union(*switched_on),
            fused_mlp=family.fused_mlp,
            embedding_scale=own.get("embedding_multiplier", 1.0),
            residual_scale=own.get("residual_multiplier", 1.0),
            query_scale=own.get("attention_multiplier", head_size**-0.5),
            logit_scale=1 / own.get("logits_scaling", 1.0),
        )
    except KeyError as error:
        raise UserError(f"the key {error} is missing.") from error


def _unsupported_feature(config: Mapping[str, Any]) -> str | None:
    for architecture in config.get("architectures") or ():
        if not architecture.endswith("ForCausalLM"):
            return f"the architecture {architecture}"
    if config.get("hidden_act", "silu") != "silu":
        return f"hidden_act '{config['hidden_act']}'"
    if config.get("use_sliding_window"):
        return "sliding-window attention"
    if others := set(config.get("layer_types", ())) - _ATTENTION_LAYERS:
        return f"a model with {'Mamba' if others & _MAMBA_LAYERS else min(others)} layers"
    if config.get("num_local_experts"):
        return "a mixture of experts"
    return "a quantised model" if config.get("quantization_config") else None


def _rope_frequencies(config: Mapping[str, Any], head_size: int) -> np.ndarray:
    # transformers 4 writes rope_theta and rope_scaling; 5 writes both into rope_parameters.
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    if rope.get("partial_rotary_factor", 1) != 1:
        raise UserError("a partial_rotary_factor is not supported.")
    frequencies = float(rope.get("rope_theta", 10_000)) ** -(np.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / rope["factor"]
    if kind == "llama3":
        cycles = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((cycles - low) / (high - low), 0, 1)
        return frequencies * (kept + (1 - kept) / rope["factor"])
    raise UserError(f"RoPE type '{kind}' is not supported. Use default, linear or llama3.")
