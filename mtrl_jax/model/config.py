"""A model's shape, read from a Hugging Face `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtrl_jax.errors import UserError

FAMILIES = ("llama", "qwen2", "qwen3")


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
    dtype: str = "float32"
    """What matrix products round their inputs to. Everything else is float32."""
    lora_rank: int = 0
    lora_alpha: float = 0.0
    remat: bool = False


def read_config(config: Mapping[str, Any]) -> ModelConfig:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise UserError(f"model_type '{family}' is not supported. Use {', '.join(FAMILIES)}.")
    if unsupported := _unsupported_feature(config):
        raise UserError(f"{unsupported} is not supported.")
    biased = {"q_proj", "k_proj", "v_proj"} if family == "qwen2" else set()
    if family != "qwen2" and config.get("attention_bias"):
        biased |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if family == "llama" and config.get("mlp_bias"):
        biased |= {"gate_proj", "up_proj", "down_proj"}
    try:
        width, heads = config["hidden_size"], config["num_attention_heads"]
        head_size = config.get("head_dim") or (128 if family == "qwen3" else width // heads)
        return ModelConfig(
            vocab_size=config["vocab_size"],
            token_count=config["vocab_size"],
            width=width,
            mlp_width=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=head_size,
            window=config["max_position_embeddings"],
            norm_eps=config.get("rms_norm_eps", 1e-6),
            rope_frequencies=tuple(_rope_frequencies(config, head_size).tolist()),
            tied=config.get("tie_word_embeddings", False),
            qk_norm=family == "qwen3",
            biased=frozenset(biased),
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
