"""A model folder with random weights, to time a shape whose weights are not at hand.

python experiments/random_model.py (smollm2 | qwen3-4b | ...) TOKENIZER_FOLDER OUT

The three largest shapes are typed in, and were not read from the models' own configs.
"""

import json
import shutil
import sys
from pathlib import Path

import jax

from mtrl_jax.model import runtime
from mtrl_jax.model.config import read_config
from mtrl_jax.model.huggingface import named_tensors, save_params
from mtrl_jax.model.transformer import initial_weights

KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
    "tie_word_embeddings",
)
SHAPES = {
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
    runtime.prepare()  # or JAX would take most of a GPU that other jobs share
    config = read_config(keys)

    def draw(key):
        params = initial_weights(config, key)["params"]
        return jax.tree.map(lambda weight: weight.astype("bfloat16"), params)

    shutil.copytree(tokenizer, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    (out / "config.json").write_text(json.dumps(keys))
    save_params(out, config, named_tensors(config, jax.jit(draw)(jax.random.key(0))))


if __name__ == "__main__":
    write_model(CONFIGS[sys.argv[1]], Path(sys.argv[2]), Path(sys.argv[3]))
