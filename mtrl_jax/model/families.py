"""The table of model families: how each differs from Llama. One transformer runs them all."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

QKV = frozenset({"q_proj", "k_proj", "v_proj"})
ATTENTION = QKV | {"o_proj"}
MLP = frozenset({"gate_proj", "up_proj", "down_proj"})
FUSED_MLP = frozenset({"input_linear", "output_linear"})
RECURRENT_INPUTS = frozenset({"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"})
FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"

Keys = Mapping[str, Any]
"""A `config.json`, with the family's defaults filled in."""


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    width: int
    renormalised: bool = True
    """The chosen experts' shares add up to 1, as when the softmax comes after the choice."""
    clamp: tuple[float, float] | None = None
    """The limit and the sigmoid's slope of GPT-OSS's experts, which also have biases."""


class Options(NamedTuple):
    """What a family's own keys set."""

    mlp_width: int | None = None
    """Where it is not `intermediate_size`. Every token passes this MLP, beside any experts."""
    experts: Experts | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    query_scale: float | None = None
    logit_scale: float = 1.0
    logit_cap: float = 0.0


def _layers(keys: Keys, other: str = FULL, full_every: int = 1) -> list[Keys]:
    numbers = range(1, keys["num_hidden_layers"] + 1)
    types = keys.get("layer_types") or [other if n % full_every else FULL for n in numbers]
    # The Hub's Granite configs are older than transformers' present names.
    return [{"type": FULL if name == "attention" else name} for name in types]


@dataclass(frozen=True, eq=False)
class Family:
    options: Callable[[Keys], Options] = lambda keys: Options()
    layers: Callable[[Keys], list[Keys]] = _layers
    """Each layer's `type`, and the keys in which it differs from the rest."""
    layer_types: frozenset[str] = frozenset({FULL})
    defaults: Keys = field(default_factory=dict)
    """As in transformers, where they are not Llama's."""
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """The keys of which only these values are implemented."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The checkpoint's names for our modules or weights, where they are not the usual ones."""
    always_biased: frozenset[str] = frozenset()
    bias_switches: Mapping[str, frozenset[str]] = field(
        default_factory=lambda: {"attention_bias": ATTENTION}
    )
    activation: str = "silu"
    norm_offset: float = 0.0
    """Added to the weights of norms."""
    qk_norm: bool = False
    value_norm: bool = False
    output_norms: bool = False
    """Attention's and the MLP's outputs are normalised too."""
    layer_scalar: bool = False
    sinks: bool = False
    output_gates: bool = False
    """Sigmoids gate attention's output, and that of the MLP beside the experts."""
    fused_mlp: bool = False
    """Gate and up are one matrix. It stays one, since PEFT gives it a single adapter."""


def _granite(keys: Keys) -> Options:
    return Options(
        embedding_scale=keys.get("embedding_multiplier", 1.0),
        residual_scale=keys.get("residual_multiplier", 1.0),
        query_scale=keys.get("attention_multiplier", 1.0),
        logit_scale=1 / keys.get("logits_scaling", 1.0),
    )


def _granite_moe(keys: Keys, mlp_width: int = 0) -> Options:
    count, active = keys.get("num_local_experts", 8), keys.get("num_experts_per_tok", 2)
    experts = Experts(count, active, keys["intermediate_size"]) if count else None
    return _granite(keys)._replace(mlp_width=mlp_width, experts=experts)


def _granite4_layers(keys: Keys) -> list[Keys]:
    has_rope = keys.get("position_embedding_type") == "rope"
    own = {} if has_rope else {"rope_scaling": {"partial_rotary_factor": 0}}
    types = [layer["type"] for layer in _layers(keys, "mamba", keys["num_hidden_layers"] + 1)]
    return [own | {"type": "Mamba" if name in ("mamba", RECURRENT) else name} for name in types]


def _qwen_moe(keys: Keys, mlp_width: int, renormalised: bool) -> Options:
    count = keys.get("num_local_experts") or keys["num_experts"]
    sizes = count, keys.get("num_experts_per_tok", 8), keys["moe_intermediate_size"]
    return Options(mlp_width, Experts(*sizes, renormalised))


def _gpt_oss(keys: Keys) -> Options:
    count = keys.get("num_local_experts") or keys.get("num_experts", 128)
    sizes = count, keys.get("num_experts_per_tok", 4), keys["intermediate_size"]
    clamp = keys.get("swiglu_limit", 7.0), keys.get("swiglu_alpha", 1.702)
    return Options(0, Experts(*sizes, clamp=clamp))


def _gemma(keys: Keys, query_scale: float) -> Options:
    return Options(
        embedding_scale=keys["hidden_size"] ** 0.5,
        query_scale=query_scale,
        logit_cap=keys.get("final_logit_softcapping", 0.0),
    )


def _gemma3_layers(keys: Keys) -> list[Keys]:
    ropes = keys.get("rope_parameters", {})
    full = {"rope_theta": keys.get("rope_theta", 1e6), **keys.get("rope_scaling", {})}
    by_type = {FULL: full, SLIDING: {"rope_theta": keys.get("rope_local_base_freq", 1e4)}}
    return [
        {**layer, "rope_scaling": by_type.get(kind := layer["type"], {}) | ropes.get(kind, {})}
        for layer in _layers(keys, SLIDING, keys.get("sliding_window_pattern", 6))
    ]


def _gemma4_layers(keys: Keys) -> list[Keys]:
    shares_kv = bool(keys.get("attention_k_eq_v"))
    full = {"head_dim": keys.get("global_head_dim", 512)}
    if shares_kv and "num_global_key_value_heads" in keys:
        full["num_key_value_heads"] = keys["num_global_key_value_heads"]
    types = [layer["type"] for layer in _layers(keys, SLIDING, 6)][:-1] + [FULL]
    usual = {number: full for number, name in enumerate(types) if name == FULL}
    own = {int(number): given for number, given in keys.get("per_layer_config", usual).items()}
    return [
        {"type": name, "keys_are_values": shares_kv and name == FULL, **own.get(number, {})}
        | {"rope_scaling": keys["rope_parameters"].get(name)}
        for number, name in enumerate(types)
    ]


_ALL_BIASES = {"attention_bias": ATTENTION, "mlp_bias": MLP}
_GRANITE_EXPERTS = {
    "router": "block_sparse_moe.router.layer",
    "experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "experts.down_proj": "block_sparse_moe.output_linear.weight",
}
_QWEN_EXPERTS = {"router": "mlp.gate"} | {name: f"mlp.shared_expert.{name}" for name in MLP}
_EVERY_LAYER_HAS_EXPERTS = {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
_GEMMA = Family(
    layer_types=frozenset({FULL, SLIDING}),
    # The Hub's multimodal configs leave out whatever has the default value.
    defaults={"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
    | {"max_position_embeddings": 131_072, "tie_word_embeddings": True},
    activation="gelu_pytorch_tanh",
    qk_norm=True,
    output_norms=True,
)
_GEMMA4_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_QWEN35 = Family(
    layers=lambda keys: _layers(keys, RECURRENT, keys.get("full_attention_interval", 4)),
    layer_types=frozenset({FULL, RECURRENT}),
    defaults={"head_dim": 256, "num_key_value_heads": 4, "partial_rotary_factor": 0.25},
    only={"attn_output_gate": (True,), "output_gate_type": ("swish", "silu")},
    norm_offset=1.0,
    qk_norm=True,
    output_gates=True,
)

FAMILIES = {
    "llama": Family(bias_switches=_ALL_BIASES),
    "qwen2": Family(always_biased=QKV, bias_switches={}),
    "qwen3": Family(defaults={"head_dim": 128}, qk_norm=True),
    "qwen3_moe": Family(
        lambda keys: _qwen_moe(keys, 0, keys.get("norm_topk_prob", False)),
        defaults={"num_key_value_heads": 4},
        only=_EVERY_LAYER_HAS_EXPERTS,
        names=_QWEN_EXPERTS,
        qk_norm=True,
    ),
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": replace(
        _QWEN35,
        options=lambda keys: _qwen_moe(keys, keys["shared_expert_intermediate_size"], True),
        defaults={**_QWEN35.defaults, "num_key_value_heads": 2},
        only={**_QWEN35.only, **_EVERY_LAYER_HAS_EXPERTS},
        names=_QWEN_EXPERTS,
    ),
    "granite": Family(_granite, bias_switches=_ALL_BIASES),
    "granitemoe": Family(_granite_moe, names=_GRANITE_EXPERTS),
    "granitemoehybrid": Family(
        lambda keys: _granite_moe(keys, keys.get("shared_intermediate_size", 1024)),
        _granite4_layers,
        names=_GRANITE_EXPERTS,
        fused_mlp=True,
    ),
    "gpt_oss": Family(
        _gpt_oss,
        lambda keys: _layers(keys, SLIDING, 2),
        frozenset({FULL, SLIDING}),
        defaults={"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128}
        | {"attention_bias": True, "rms_norm_eps": 1e-5, "rope_theta": 150_000}
        | {"rope_parameters": _YARN | {"truncate": False}},
        only={"quant_method": ("mxfp4",)},
        always_biased=frozenset({"router"}),
        sinks=True,
    ),
    "gemma3_text": replace(
        _GEMMA,
        options=lambda keys: _gemma(keys, keys.get("query_pre_attn_scalar", 256) ** -0.5),
        layers=_gemma3_layers,
        defaults={**_GEMMA.defaults, "vocab_size": 262_208, "sliding_window": 4096},
        only={"attn_logit_softcapping": (), "use_bidirectional_attention": (False,)},
        norm_offset=1.0,
    ),
    "gemma4_text": replace(
        _GEMMA,
        options=lambda keys: _gemma(keys, 1.0),
        layers=_gemma4_layers,
        defaults={**_GEMMA.defaults, "vocab_size": 262_144, "sliding_window": 512}
        | {"rope_parameters": _GEMMA4_ROPES, "hidden_size_per_layer_input": 256},
        only={"hidden_size_per_layer_input": (0,), "num_kv_shared_layers": (0,)}
        | {"enable_moe_block": (False,), "use_bidirectional_attention": ("vision",)},
        value_norm=True,
        layer_scalar=True,
    ),
}
"""By the `model_type` of the text model."""


class Multimodal(NamedTuple):
    text_architecture: str
    text_module: str
    """Where the text model lies in what `AutoModelForCausalLM` loads, which PEFT then adapts."""


MULTIMODAL = {
    "gemma3": Multimodal("Gemma3ForCausalLM", "model.language_model"),
    "gemma4": Multimodal("Gemma4ForCausalLM", "model.language_model"),
    "qwen3_5": Multimodal("Qwen3_5ForCausalLM", "model"),
    "qwen3_5_moe": Multimodal("Qwen3_5MoeForCausalLM", "model"),
}
"""The checkpoints of which only the text model is loaded. Its type has `_text` added."""
