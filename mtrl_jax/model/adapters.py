"""LoRA adapters in PEFT's layout, which vLLM reads too."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError
from safetensors.numpy import load_file

from mtrl_jax.errors import UserError
from mtrl_jax.io.files import read_json_object
from mtrl_jax.model.families import MULTIMODAL
from mtrl_jax.model.huggingface import named_tensors, tensors_at
from mtrl_jax.model.loading import Model
from mtrl_jax.model.tensor_files import save_file_of
from mtrl_jax.model.transformer import Weights

SETTINGS, TENSORS = "adapter_config.json", "adapter_model.safetensors"
_VARIANTS = ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens")


def write_adapter(folder: Path, model: Model, lora: Weights, base: str) -> None:
    root = _text_module(model)
    tensors = ((_peft_name(root, name), own) for name, own in named_tensors(model.config, lora))
    save_file_of(tensors, folder / TENSORS)
    modules = sorted({path[-2] for path in flatten_dict(lora)})
    # A vision tower beside the text model has modules of the same names.
    in_text_model = rf"{re.escape(root)}\..*\.({'|'.join(modules)})"
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": model.revision,
        "r": model.config.lora_rank,
        "lora_alpha": model.config.lora_alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": modules if root == "model" else in_text_model,
    }
    (folder / SETTINGS).write_text(json.dumps(settings, indent=1) + "\n")


def read_adapter(folder: Path, model: Model, like: Weights) -> Weights:
    """In the shapes of `like`, the model's own adapter. A lower rank is filled up with zeros."""
    config, root = model.config, _text_module(model)
    rank, alpha = _rank_and_alpha(folder, config.lora_rank)
    try:
        stored = load_file(folder / TENSORS)
    except (OSError, SafetensorError, AttributeError, TypeError) as error:  # also unknown dtypes
        raise UserError(f"Cannot read {folder / TENSORS}: {error}") from error
    modules = Counter(name.rpartition(".lora_")[0] for name in stored if ".lora_" in name)
    if set(modules.values()) != {2}:
        raise UserError(f"The adapter {folder} should have an A and a B for each of its modules.")
    lora = {path: np.zeros(own.shape, np.float32) for path, own in flatten_dict(like).items()}
    for path, stack in lora.items():
        is_down = path[-1] == "A"
        scale = 1 if is_down else (alpha / rank) / (config.lora_alpha / config.lora_rank)
        for name, layer in tensors_at(config, path):
            place = stack[layer][:rank] if is_down else stack[layer][:, :rank]
            tensor = stored.pop(_peft_name(root, name), place)
            if tensor.shape != place.shape:
                raise UserError(f"The adapter {folder} is for another model or rank: see {name}.")
            place[:] = tensor.astype(np.float32) * scale
    if stored:
        raise UserError(f"The adapter {folder} has {min(stored)}, which this model cannot take.")
    if not all(np.isfinite(stack).all() for stack in lora.values()):
        raise UserError(f"The adapter {folder} has values that are not finite.")
    return unflatten_dict(lora)


def _rank_and_alpha(folder: Path, highest_rank: int) -> tuple[int, float]:
    settings = read_json_object(folder / SETTINGS)
    rank, alpha = settings.get("r"), settings.get("lora_alpha")
    if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
        raise UserError(f"{folder / SETTINGS} should give a LoRA's r and lora_alpha.")
    if variant := next(filter(settings.get, _VARIANTS), None):
        raise UserError(f"The adapter {folder} sets {variant}, which is not supported.")
    if rank > highest_rank:
        raise UserError(f"The adapter has rank {rank}. Start the server with lora_rank={rank}.")
    return rank, alpha


def _text_module(model: Model) -> str:
    multimodal = MULTIMODAL.get(read_json_object(model.folder / "config.json")["model_type"])
    return multimodal.text_module if multimodal else "model"


def _peft_name(root: str, name: str) -> str:
    return f"base_model.model.{root}{name.removeprefix('model')[:-2]}.lora_{name[-1]}.weight"
