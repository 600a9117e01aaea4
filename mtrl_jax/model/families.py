"""The table of model families: how each differs from Llama. One transformer runs them all."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

QKV = frozenset({"q_proj", "k_proj", "v_proj"})
ATTENTION = QKV | {"o_proj"}
MLP = frozenset({"gate_proj", "up_proj", "down_proj"})
FUSED_MLP = frozenset({"input_linear", "output_linear"})

_GRANITE_MULTIPLIERS = {
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "logits_scaling": 1.0,
}


@dataclass(frozen=True)
class Family:
    always_biased: frozenset[str] = frozenset()
    bias_switches: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The keys of `config.json` that give projections a bias."""
    qk_norm: bool = False
    fused_mlp: bool = False
    """Gate and up are one matrix. It stays one, since PEFT gives it a single adapter."""
    own_keys: Mapping[str, Any] = field(default_factory=dict)
    """The keys that only this family reads, with the defaults that transformers gives them."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For the keys that every family reads, where its default is not Llama's."""


FAMILIES = {
    "llama": Family(bias_switches={"attention_bias": ATTENTION, "mlp_bias": MLP}),
    "qwen2": Family(always_biased=QKV),
    "qwen3": Family(
        bias_switches={"attention_bias": ATTENTION}, qk_norm=True, defaults={"head_dim": 128}
    ),
    "granite": Family(
        bias_switches={"attention_bias": ATTENTION, "mlp_bias": MLP}, own_keys=_GRANITE_MULTIPLIERS
    ),
    "granitemoehybrid": Family(
        bias_switches={"attention_bias": ATTENTION},
        fused_mlp=True,
        own_keys={
            **_GRANITE_MULTIPLIERS,
            "shared_intermediate_size": 1024,
            "position_embedding_type": "nope",
        },
        defaults={"layer_types": ["mamba"], "num_local_experts": 8},
    ),
}
"""By the `model_type` in `config.json`."""
