"""A model folder with random weights, to time a shape whose weights are not at hand.

python experiments/random_model.py (smollm2 | qwen3-4b) TOKENIZER_FOLDER OUT
"""

import json
import shutil
import sys
from pathlib import Path

import jax

from mtrl_jax.model.config import read_config
from mtrl_jax.model.huggingface import save_params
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
}
CONFIGS = {name: dict(zip(KEYS, shape, strict=True)) for name, shape in SHAPES.items()}


def write_model(config, tokenizer, out):
    def draw(key):
        params = initial_weights(read_config(config), key)["params"]
        return jax.tree.map(lambda weight: weight.astype("bfloat16"), params)

    shutil.copytree(tokenizer, out, ignore=shutil.ignore_patterns("*.safetensors"))
    (out / "config.json").write_text(json.dumps(config))
    save_params(out, jax.jit(draw)(jax.random.key(0)))


if __name__ == "__main__":
    write_model(CONFIGS[sys.argv[1]], Path(sys.argv[2]), Path(sys.argv[3]))
