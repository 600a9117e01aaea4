"""A policy in the formats that transformers, PEFT and vLLM load."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from flax.traverse_util import flatten_dict, unflatten_dict

from mtrl_jax.errors import UserError, describe
from mtrl_jax.io.files import read_json_object
from mtrl_jax.model.config import NEEDS_FLOAT32
from mtrl_jax.model.huggingface import load_params, merge_lora, save_adapter, save_params
from mtrl_jax.model.loading import Model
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
            save_adapter(partial, model.config, weights["lora"], adapter_of, model.revision)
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


def _write_model(folder: Path, model: Model, weights: Weights) -> None:
    """Without the embedding's spare rows, which the policy could never draw."""
    if "lora" in weights and model.config.dtype != "float32":
        # Frozen weights were rounded when they were loaded, and a small update would be too.
        exact = load_params(model.folder, model.config, model.placement, frozen=False)
        weights = weights | {"params": exact}
    params, tokens = flatten_dict(merge_lora(model.config, weights)), model.config.token_count
    for path in (path for path in params if path[0] in ("embed_tokens", "lm_head")):
        params[path] = params[path][:tokens]
    save_params(folder, unflatten_dict(params))
    config = read_json_object(model.folder / "config.json") | {"vocab_size": tokens}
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
