"""A policy in the formats that transformers, PEFT and vLLM load."""

import json
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from mtrl_jax.errors import UserError, describe
from mtrl_jax.io.files import read_json_object
from mtrl_jax.model.adapters import write_adapter
from mtrl_jax.model.config import NEEDS_FLOAT32, text_config
from mtrl_jax.model.huggingface import (
    Checkpoint,
    named_tensors,
    open_checkpoint,
    param_shapes,
    save_params,
    tensors_at,
)
from mtrl_jax.model.loading import Model
from mtrl_jax.model.tensor_files import NamedTensors
from mtrl_jax.model.transformer import Weights


def save_policy(
    out: Path, model: Model, weights: Weights, temperature: float, adapter_of: str | None
) -> None:
    """A PEFT adapter of the base model with that name, or else a whole model. All or nothing."""
    partial = out.with_name(f".{out.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        if adapter_of:
            write_adapter(partial, model, weights["lora"], adapter_of)
        else:
            _write_model(partial, model, weights)
        spare = range(model.config.token_count, model.config.vocab_size) if adapter_of else ()
        _write_generation_config(partial, model, temperature, spare)
        # With the template that the policy was trained on, which may be ours.
        model.chat.tokenizer.save_pretrained(partial)
        partial.rename(out)
    except Exception as error:  # safetensors and tokenizers have their own for a full disk
        raise UserError(f"Cannot write {out}: {describe(error)}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def round_stochastically(values: np.ndarray, seed: int) -> np.ndarray:
    """To one of the two neighbours in bfloat16, with the odds that keep each value on average."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    noise = np.random.default_rng(seed).integers(1 << 16, size=bits.shape, dtype=np.uint16)
    return ((bits + noise) >> 16).astype(np.uint16).view(jnp.bfloat16)


def _is_16_bit(base: Checkpoint) -> bool:
    """Whether the base's values are, even if its files hold them as float32."""
    embedding = base.stored("model.embed_tokens.weight")
    rows = embedding.sample()
    return embedding.dtype == "F16" or np.array_equal(rows.astype(jnp.bfloat16), rows)


def _merged_tensors(base: Checkpoint, adapter: Weights) -> NamedTensors:
    """In float32, from the base's files, since frozen weights may have been rounded on loading."""
    config = base.config
    lora = dict(named_tensors(config, adapter))
    for path, array in param_shapes(config, frozen=True).items():
        for name, layer in tensors_at(config, path):
            tensor = base.read(name, array.shape[len(layer) :]).astype(np.float32)
            if f"{(module := name.removesuffix('.weight'))}.A" in lora:
                update = lora[f"{module}.B"] @ lora[f"{module}.A"]
                tensor += update * (config.lora_alpha / config.lora_rank)
            yield name, tensor


def _in_bfloat16(tensors: NamedTensors, base: Checkpoint, has_adapter: bool) -> NamedTensors:
    """Most updates are below half a step of bfloat16, so the nearest value would be the base's.

    A model that was trained whole in bfloat16 has always multiplied by the nearest values, though.
    """
    rounded_in_training = {
        name
        for path, array in param_shapes(base.config, frozen=True).items()
        for name, _ in tensors_at(base.config, path)
        if array.dtype.itemsize == 2 and not has_adapter
    }
    for name, tensor in tensors:
        if name in rounded_in_training:
            yield name, tensor.astype(jnp.bfloat16)
        elif tensor.ndim == 1 and base.stored(name).dtype == "F32":  # such as Qwen3.5's A_log
            yield name, tensor
        else:
            yield name, round_stochastically(tensor, seed=zlib.crc32(name.encode()))


def _write_model(folder: Path, model: Model, weights: Weights) -> None:
    """The text model, without the embedding's spare rows, which the policy could never draw."""
    tokens, embeddings = model.config.token_count, ("embed_tokens.weight", "lm_head.weight")
    has_adapter = "lora" in weights
    with open_checkpoint(model.folder, model.config) as base:
        if has_adapter:
            tensors = _merged_tensors(base, weights["lora"])
        else:
            tensors = named_tensors(model.config, weights["params"])
        # The low bits of a float32 base already decide at random which way a value is rounded.
        dtype = "bfloat16" if _is_16_bit(base) else "float32"
        if dtype == "bfloat16":
            tensors = _in_bfloat16(tensors, base, has_adapter)
        trimmed = (
            (name, tensor[:tokens] if name.endswith(embeddings) else tensor)
            for name, tensor in tensors
        )
        save_params(folder, model.config, trimmed)
    config = text_config(read_json_object(model.folder / "config.json")) | {"vocab_size": tokens}
    config.pop("quantization_config", None)
    config |= {"dtype": dtype, "torch_dtype": dtype}  # the second is transformers 4's name
    # Only a model that was trained whole in bfloat16 has learned with its weights rounded.
    config[NEEDS_FLOAT32] = dtype == "float32" and (has_adapter or model.config.dtype == "float32")
    if (config.get("pad_token_id") or 0) >= tokens:
        del config["pad_token_id"]
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")


def _write_generation_config(
    folder: Path, model: Model, temperature: float, spare: Sequence[int]
) -> None:
    """The sampling of training. The base model's penalties and cuts would make another policy."""
    settings = {
        "do_sample": True,
        "temperature": temperature,
        "top_k": 0,
        "top_p": 1.0,
        "repetition_penalty": 1.0,
        "eos_token_id": sorted(model.chat.stop_ids),
        "pad_token_id": model.chat.tokenizer.pad_token_id,
        "suppress_tokens": list(spare) or None,
    }
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=1) + "\n")
