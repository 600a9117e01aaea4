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
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 16},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 8}),
}
TOKENS = [(7 * index * index + 3) % 47 for index in range(24)]


def logits(model, tokens):
    with torch.no_grad():
        return model.eval()(torch.tensor([tokens])).logits[0].double()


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

smol = AutoModelForCausalLM.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
)
tokens = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]
write(
    "smollm2",
    tokens=tokens,
    every_1000th_logit=logits(smol, tokens)[:, ::1000].round(decimals=5).tolist(),
)
