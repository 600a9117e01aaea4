"""Rewrites the reference logits beside this file from transformers. Needs torch.

python tests/reference/regenerate.py
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1]))
from random_models import REFERENCE, SHAPE, tensor  # noqa: E402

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
}
TOKENS = [(7 * index * index + 3) % 47 for index in range(24)]


def logits(model, tokens):
    with torch.no_grad():
        return model.eval()(torch.tensor([tokens]), use_cache=False).logits[0].double()


def write(name, **content):
    (REFERENCE / f"{name}.json").write_text(json.dumps(content) + "\n")


for name, (family, settings) in FAMILIES.items():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE, **settings))
    shapes = {key: list(value.shape) for key, value in model.named_parameters()}
    for key, value in model.named_parameters():
        value.data = torch.from_numpy(tensor(key, shapes[key]))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = json.loads((Path(folder) / "config.json").read_text())
    kept = logits(model, TOKENS)[3::4].round(decimals=6).tolist()
    write(name, config=config, shapes=shapes, tokens=TOKENS, every_fourth_logits=kept)

REAL = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite_350m": "ibm-granite/granite-4.0-350m",
}
tokens = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]
for name, hub_name in REAL.items():
    model = AutoModelForCausalLM.from_pretrained(hub_name, dtype=torch.float32)
    kept = logits(model, tokens)[:, ::1000].round(decimals=5).tolist()
    write(name, tokens=tokens, every_1000th_logit=kept)
