"""Rewrites the reference logits beside this file from transformers. Needs torch.

python tests/reference/regenerate.py
"""

import copy
import json
import re
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

sys.path.insert(0, str(Path(__file__).parents[1]))
from random_models import REFERENCE, SHAPE, load_in_transformers, write_reference_model  # noqa: E402

from mtrl_jax.model.hub import find_model  # noqa: E402

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}
GRANITE4 = MULTIPLIERS | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 40,
    "mamba_n_heads": 8,
    "tie_word_embeddings": True,
}
TOP_2 = {"num_experts_per_tok": 2}
QWEN3_MOE = TOP_2 | {"head_dim": 8, "num_experts": 8, "moe_intermediate_size": 16}
GPT_OSS = TOP_2 | {"head_dim": 8, "num_local_experts": 4, "intermediate_size": 64}
GPT_OSS |= {"sliding_window": 7, "num_hidden_layers": 4, "swiglu_limit": 1.5}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
GEMMA = {"head_dim": 8, "sliding_window": 7, "num_hidden_layers": 4}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 11, "layer_types": [SLIDING, FULL] * 2}
GEMMA4 = GEMMA | {"global_head_dim": 16, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"layer_types": [SLIDING, FULL] * 2}
QWEN35 = {"head_dim": 16, "num_hidden_layers": 4, "layer_types": [LINEAR, FULL] * 2}
QWEN35 |= {"linear_key_head_dim": 6, "linear_value_head_dim": 5}
QWEN35 |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
QWEN35["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]}
QWEN35_MOE = QWEN3_MOE | QWEN35 | {"shared_expert_intermediate_size": 24}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "depth": 1, "num_heads": 2}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 16},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 8}),
    "granite3": ("granite", MULTIPLIERS | {"attention_bias": True, "mlp_bias": True}),
    "granite4": ("granitemoehybrid", GRANITE4 | {"position_embedding_type": "rope"}),
    "granite4_nope": ("granitemoehybrid", GRANITE4),
    "granite3_moe": ("granitemoe", MULTIPLIERS | TOP_2 | {"num_local_experts": 8}),
    "granite4_moe": ("granitemoehybrid", GRANITE4 | TOP_2 | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3_moe_yarn": ("qwen3_moe", QWEN3_MOE | {"rope_parameters": YARN}),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "gpt_oss_mxfp4": ("gpt_oss", GPT_OSS | {"num_hidden_layers": 2}),
    # Its last layer is left over from the repeating pattern, as in the real sizes.
    "gemma3_text": (
        "gemma3_text",
        GEMMA3
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL] * 2 + [SLIDING]}
        | {"final_logit_softcapping": 2.0},
    ),
    "gemma3": ("gemma3", GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma4_text": ("gemma4_text", GEMMA4 | {"attention_bias": True}),
    "gemma4": (
        "gemma4",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
        | {"final_logit_softcapping": 2.0, "use_bidirectional_attention": "vision"},
    ),
    "qwen3_5_text": ("qwen3_5_text", QWEN35 | {"tie_word_embeddings": True}),
    "qwen3_5": ("qwen3_5", QWEN35),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN35_MOE),
    "qwen3_5_moe_fused": ("qwen3_5_moe", QWEN35_MOE),
}
MULTIMODAL = ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")
TOKENS = [(7 * index * index + 3) % 47 for index in range(24)]


def logits(model, tokens):
    with torch.no_grad():
        return model.eval()(torch.tensor([tokens]), use_cache=False).logits[0].double()


def write(name, **content):
    (REFERENCE / f"{name}.json").write_text(json.dumps(content) + "\n")


def as_published(family, settings, fused):
    """The config and the text model's shapes, as `save_pretrained` writes them."""
    keys = copy.deepcopy(SHAPE | settings)
    if family in MULTIMODAL:
        config = AutoConfig.for_model(family, text_config=keys, vision_config=dict(TOWER))
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **keys))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_original_format=not fused)
        config = json.loads((Path(folder) / "config.json").read_text())
        tensors = load_file(Path(folder) / "model.safetensors")
    of_text = (key for key in tensors if not re.search("vis|multi_modal", key))
    return config, {key: list(tensors[key].shape) for key in of_text}


def as_mxfp4(config, shapes):
    for key in [key for key in shapes if re.search(r"experts\.\w+_proj$", key)]:
        experts, inputs, outputs = shapes.pop(key)
        shapes[f"{key}_scales"] = [experts, outputs, inputs // 32]
        shapes[f"{key}_blocks"] = [experts, outputs, inputs // 32, 16]
    return config | {"quantization_config": {"quant_method": "mxfp4"}}, shapes


for name, (family, settings) in FAMILIES.items():
    config, shapes = as_published(family, settings, fused="fused" in name)
    if "mxfp4" in name:
        config, shapes = as_mxfp4(config, shapes)
    write(name, config=config, shapes=shapes)
    with tempfile.TemporaryDirectory() as folder:
        write_reference_model(Path(folder), name)
        kept = logits(load_in_transformers(folder), TOKENS)[3::4].round(decimals=6).tolist()
    write(name, config=config, shapes=shapes, tokens=TOKENS, every_fourth_logits=kept)

REAL = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite_350m": "ibm-granite/granite-4.0-350m",
    "granite_1b_a400m": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
tokens = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]
for name, hub_name in REAL.items():
    model = load_in_transformers(find_model(hub_name)[0])
    kept = logits(model, tokens)[:, ::1000].round(decimals=5).tolist()
    write(name, tokens=tokens, every_1000th_logit=kept)
