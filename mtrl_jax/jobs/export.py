"""A run's policy in the formats that transformers, PEFT and vLLM load."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from flax.traverse_util import flatten_dict, unflatten_dict

from mtrl_jax.errors import UserError, describe
from mtrl_jax.io.display import Display
from mtrl_jax.io.files import local_path, read_json_object
from mtrl_jax.model.huggingface import merge_lora, save_adapter, save_params
from mtrl_jax.model.transformer import Weights
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.training.policy import Model, PolicySource


def export(
    run: str | Path, out: str | Path, *, merge: bool = False, checkpoint: int | str | None = None
) -> Path:
    """Write a PEFT adapter; or a whole model, with `merge` or for a run without LoRA."""
    out = local_path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not an empty folder. Choose another --out.")
    # Merging into bfloat16 weights would round most of a small update away.
    subject = PolicySource.open(None, run, checkpoint, {"compute_dtype": "float32"})
    model, weights = subject.model, subject.weights()
    Display().say(f"Exporting {subject.title}.")
    rows = [row for row in RunFolder(run).metrics() if 0 < row["step"] <= subject.step]
    if (rows or not subject.step) and not any(row["training/grad_norm"] for row in rows):
        Display().say("RL had changed nothing by then. `mtrl report` says why.", "yellow")
    partial = out.with_name(f".{out.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        spare = range(model.config.token_count, model.config.vocab_size)
        if merge or "lora" not in weights:
            _write_model(partial, model, weights)
            spare = range(0)
        else:
            base = (
                model.folder
                if subject.run and model.folder == subject.run.base
                else subject.recipe.model_name_or_path
            )
            save_adapter(partial, model.config, weights["lora"], str(base), model.revision)
        _write_generation_config(partial, subject, spare)
        # With the template that the policy was trained on, which may be ours.
        model.chat.tokenizer.save_pretrained(partial)
        partial.rename(out)
    except Exception as error:  # safetensors and tokenizers have their own for a full disk
        raise UserError(f"Cannot write {out}: {describe(error)}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return out


def _write_model(folder: Path, model: Model, weights: Weights) -> None:
    """Without the embedding's spare rows, which the policy could never draw."""
    params, tokens = flatten_dict(merge_lora(model.config, weights)), model.config.token_count
    for path in (path for path in params if path[0] in ("embed_tokens", "lm_head")):
        params[path] = params[path][:tokens]
    save_params(folder, unflatten_dict(params))
    config = read_json_object(model.folder / "config.json") | {"vocab_size": tokens}
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    if (config.get("pad_token_id") or 0) >= tokens:
        del config["pad_token_id"]
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")


def _write_generation_config(folder: Path, subject: PolicySource, spare: Sequence[int]) -> None:
    """The sampling of training. The base model's penalties and cuts would make another policy."""
    settings = {
        "do_sample": True,
        "temperature": subject.recipe.temperature,
        "top_k": 0,
        "top_p": 1.0,
        "repetition_penalty": 1.0,
        "eos_token_id": sorted(subject.model.chat.stop_ids),
        "pad_token_id": subject.model.chat.tokenizer.pad_token_id,
        "suppress_tokens": list(spare) or None,
    }
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=1) + "\n")
