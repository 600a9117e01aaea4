"""Weights to and from Hugging Face's safetensors layout."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from mtrl_jax.errors import UserError
from mtrl_jax.io.files import read_json_object
from mtrl_jax.model.config import ModelConfig, read_config
from mtrl_jax.model.families import ATTENTION, FUSED_MLP, MLP
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import Weights, initial_weights

SHARD_INDEX = "model.safetensors.index.json"
_PARENTS = {
    **dict.fromkeys(ATTENTION | {"q_norm", "k_norm"}, "self_attn."),
    **dict.fromkeys(MLP, "mlp."),
    **dict.fromkeys(FUSED_MLP, "shared_mlp."),
}


def load_config(folder: Path) -> ModelConfig:
    config = read_json_object(folder / "config.json")
    try:
        return read_config(config)
    except UserError as error:
        raise UserError(f"{folder / 'config.json'}: {error}") from error


def load_params(
    folder: Path, config: ModelConfig, placement: Placement, frozen: bool
) -> dict[str, Any]:
    """The "params" collection. Frozen matrices take `config.dtype`; trained ones are float32."""
    narrow = config.dtype == "bfloat16" and frozen
    shapes = jax.eval_shape(
        lambda: initial_weights(replace(config, lora_rank=0), jax.random.key(0))
    )
    params = {}
    with ExitStack() as stack:
        files = dict(_open_tensors(folder, stack))
        for path, shape in flatten_dict(shapes["params"]).items():
            stacked = path[0] == "layers"
            expected = shape.shape[1:] if stacked else shape.shape
            dtype = jnp.bfloat16 if narrow and len(expected) == 2 else jnp.float32
            names = [tensor_name(path, layer) for layer in range(config.layers if stacked else 1)]
            values = np.empty((len(names), *expected), dtype)
            for layer, name in enumerate(names):
                if name not in files:
                    raise UserError(f"The weights in {folder} have no tensor {name}.")
                tensor = files[name].get_tensor(name)
                if tensor.shape != expected:
                    raise UserError(
                        f"{folder}: {name} is {tensor.shape}; config.json implies {expected}."
                    )
                values[layer] = tensor
            if stacked and dtype == jnp.bfloat16:
                values = values.view(np.uint16)  # see `precision`
            params[path] = jax.device_put(
                values.reshape(shape.shape), placement.sharding(path, shape.shape)
            )
    return unflatten_dict(params)


def save_params(folder: Path, params: Weights) -> None:
    save_file(dict(named_tensors(params)), folder / "model.safetensors", {"format": "pt"})


def save_adapter(
    folder: Path, config: ModelConfig, lora: Weights, base: str, revision: str | None
) -> None:
    """PEFT's layout."""
    tensors = {
        f"base_model.model.{name[:-2]}.lora_{name[-1]}.weight": tensor
        for name, tensor in named_tensors(lora)
    }
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(lora["layers"]),
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=1) + "\n")


def merge_lora(config: ModelConfig, weights: Weights) -> Weights:
    """Float32 "params" with the adapter added in."""
    params = flatten_dict(weights["params"])
    for name, adapter in weights.get("lora", {"layers": {}})["layers"].items():
        update = np.asarray(adapter["B"]) @ np.asarray(adapter["A"])
        path = "layers", name, "weight"
        params[path] = np.asarray(params[path]) + update * (config.lora_alpha / config.lora_rank)
    return unflatten_dict(params)


def named_tensors(collection: Weights) -> Iterator[tuple[str, np.ndarray]]:
    """A collection's arrays under Hugging Face's names, one per layer."""
    for path, array in flatten_dict(collection).items():
        for layer, values in enumerate(np.asarray(array) if path[0] == "layers" else [array]):
            yield tensor_name(path, layer), np.ascontiguousarray(values)


def tensor_name(path: tuple[str, ...], layer: int) -> str:
    if path[0] != "layers":
        return "lm_head.weight" if path[0] == "lm_head" else f"model.{path[0]}.weight"
    _, module, leaf = path
    return f"model.layers.{layer}.{_PARENTS.get(module, '')}{module}.{leaf}"


def shard_names(folder: Path) -> list[str]:
    if (folder / "model.safetensors").exists() or not (folder / SHARD_INDEX).exists():
        return ["model.safetensors"]
    return sorted(set(read_json_object(folder / SHARD_INDEX).get("weight_map", {}).values()))


def _open_tensors(folder: Path, stack: ExitStack) -> Iterator[tuple[str, Any]]:
    for shard in shard_names(folder):
        try:
            file = stack.enter_context(safe_open(folder / shard, framework="numpy"))
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read the weights {folder / shard}: {error}") from error
        yield from dict.fromkeys(file.keys(), file).items()
