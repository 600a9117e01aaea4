"""A policy in the formats that transformers, PEFT and vLLM load."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mtrl_jax.errors import UserError, describe
from mtrl_jax.io.files import read_json_object
from mtrl_jax.model.adapters import write_adapter
from mtrl_jax.model.config import NEEDS_FLOAT32, text_config
from mtrl_jax.model.huggingface import (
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


def _merged_tensors(model: Model, weights: Weights) -> NamedTensors:
    """In float32, from the base's files, since frozen weights may have been rounded on loading."""
    config = model.config
    lora = dict(named_tensors(config, weights["lora"]))
    with open_checkpoint(model.folder, config) as checkpoint:
        for path, array in param_shapes(config, frozen=True).items():
            for name, layer in tensors_at(config, path):
                tensor = checkpoint.read(name, array.shape[len(layer) :]).astype(np.float32)
                if f"{(module := name.removesuffix('.weight'))}.A" in lora:
                    update = lora[f"{module}.B"] @ lora[f"{module}.A"]
                    tensor += update * (config.lora_alpha / config.lora_rank)
                yield name, tensor


def _write_model(folder: Path, model: Model, weights: Weights) -> None:
    """The text model, without the embedding's spare rows, which the policy could never draw."""
    tokens, embeddings = model.config.token_count, ("embed_tokens.weight", "lm_head.weight")
    tensors = (
        _merged_tensors(model, weights)
        if "lora" in weights
        else named_tensors(model.config, weights["params"])
    )
    trimmed = ((name, own[:tokens] if name.endswith(embeddings) else own) for name, own in tensors)
    save_params(folder, model.config, trimmed)
    config = text_config(read_json_object(model.folder / "config.json")) | {"vocab_size": tokens}
    config.pop("quantization_config", None)
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    # Only a model that was trained whole in bfloat16 has learned with its weights rounded.
    config[NEEDS_FLOAT32] = "lora" in weights or model.config.dtype == "float32"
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
