"""A model folder with random weights, to time a shape whose weights are not at hand.

python experiments/random_model.py (smollm2 | qwen3-4b | ...) TOKENIZER_FOLDER OUT

The three largest shapes are typed in, and were not read from the models' own configs.
"""

import json
import math
import shutil
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from mtrl_jax.model.config import read_config
from mtrl_jax.model.huggingface import param_shapes, save_params, tensors_at

KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
    "tie_word_embeddings",
)
STRETCH = 4_000_037
"""A prime, so that no two rows of a matrix are the same."""
SHAPES = {
    "toy": ("llama", 1024, 64, 128, 2, 4, 2, 8192, True),
    "smollm2": ("llama", 49152, 576, 1536, 30, 9, 3, 8192, True),
    "qwen3-4b": ("qwen3", 151936, 2560, 9728, 36, 32, 8, 262144, True),
    "qwen3-8b": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 40960, False),
    "gpt-oss-20b": ("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 131072, False),
    "gemma-4-31b": ("gemma4_text", 262144, 5376, 21504, 60, 32, 16, 262144, True),
    "qwen3.6-27b": ("qwen3_5_text", 248320, 5120, 17408, 64, 24, 4, 262144, False),
}
CONFIGS = {name: dict(zip(KEYS, shape, strict=True)) for name, shape in SHAPES.items()}
CONFIGS["gpt-oss-20b"] |= {"num_local_experts": 32}
CONFIGS["gemma-4-31b"] |= {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
CONFIGS["gemma-4-31b"] |= {"attention_k_eq_v": True, "num_global_key_value_heads": 4}
CONFIGS["gemma-4-31b"] |= {"final_logit_softcapping": 30.0}
CONFIGS["qwen3.6-27b"] |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
CONFIGS["qwen3.6-27b"] |= {"linear_num_value_heads": 48, "linear_value_head_dim": 128}
CONFIGS["qwen3.6-27b"] |= {"linear_conv_kernel_dim": 4}


def write_model(keys, tokenizer, out):
    """One tensor at a time, on the host, so that a model of any size can be written."""
    config, rng = read_config(keys), np.random.default_rng(0)
    # Drawing billions of numbers takes minutes, so each tensor repeats a stretch of these.
    numbers = (0.02 * rng.standard_normal(2 * STRETCH, np.float32)).astype(jnp.bfloat16)

    def tensors():
        for path, stack in param_shapes(config, frozen=False).items():
            for name, layer in tensors_at(config, path):
                shape = stack.shape[len(layer) :]
                if "norm" in name or "scalar" in name:
                    yield name, np.ones(shape, jnp.bfloat16)
                else:
                    stretch = numbers[rng.integers(STRETCH) :][: min(STRETCH, math.prod(shape))]
                    if name.endswith("_proj"):  # GPT-OSS's experts, which are saved transposed
                        yield name, np.resize(stretch, (shape[0], shape[2], shape[1])).mT
                    else:
                        yield name, np.resize(stretch, shape)

    shutil.copytree(tokenizer, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    (out / "config.json").write_text(json.dumps(keys))
    save_params(out, config, tensors())


if __name__ == "__main__":
    write_model(CONFIGS[sys.argv[1]], Path(sys.argv[2]), Path(sys.argv[3]))
