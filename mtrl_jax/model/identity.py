"""A record of a base model, which tells when its files have been replaced.

It depends on the model's values, and not on its folder, its shards or its files' times.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mtrl_jax.io.files import read_json_object
from mtrl_jax.model.config import ModelConfig, read_config
from mtrl_jax.model.huggingface import open_checkpoint
from mtrl_jax.model.loading import Model


def describe_base(model: Model) -> dict[str, Any]:
    """Without an adapter the weights are left out, since checkpoints then hold all of them."""
    return {
        "folder": str(model.folder),
        "weights": _weights_hash(model) if model.config.lora_rank else None,
        "vocabulary": _json_hash(model.chat.tokenizer.get_vocab()),
        "chat_template": _json_hash(model.chat.template_source),
        "config": read_json_object(model.folder / "config.json"),
    }


def changed_parts(recorded: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    hashed = ("weights", "vocabulary", "chat_template")
    changed = [part.replace("_", " ") for part in hashed if recorded[part] != present[part]]
    if _architecture(recorded["config"]) != _architecture(present["config"]):
        changed.append("config.json")
    return changed


def _weights_hash(model: Model) -> str:
    """Of three rows of each tensor. Training changes nearly every row of what it trains."""
    digest = hashlib.sha256()
    with open_checkpoint(model.folder, model.config) as checkpoint:
        for _, tensor in sorted(checkpoint.used_tensors().items()):
            digest.update(tensor.sample().tobytes())
    return digest.hexdigest()


def _json_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _architecture(config: Mapping[str, Any]) -> ModelConfig:
    """What decides the log-probs. Saving a config again changes its other keys."""
    return replace(read_config(config), window=0, needs_float32=False)
