"""A run's policy in the formats that transformers, PEFT and vLLM load."""

import json
import shutil
from pathlib import Path

from mtrl_jax.errors import UserError
from mtrl_jax.files import read_json_object
from mtrl_jax.jobs.models import Model, Subject
from mtrl_jax.model.huggingface import merge_lora, save_adapter, save_params
from mtrl_jax.model.transformer import Weights


def export(
    run: str | Path, out: str | Path, *, merge: bool = False, checkpoint: int | str = "last"
) -> Path:
    """Write a PEFT adapter; or a whole model, with `merge` or for a run without LoRA."""
    out = Path(out).expanduser().absolute()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not an empty folder. Choose another --out.")
    # Merging into bfloat16 weights would round most of a small update away.
    subject = Subject.open(None, run, checkpoint, {"compute_dtype": "float32"})
    model, weights = subject.model, subject.weights()
    partial = out.with_name(f".{out.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        if merge or "lora" not in weights:
            _write_model(partial, model, weights)
        else:
            base = (
                model.folder
                if subject.run and model.folder == subject.run.base
                else subject.recipe.model_name_or_path
            )
            save_adapter(partial, model.config, weights["lora"], str(base), model.revision)
        # With the template that the policy was trained on, which may be ours.
        model.chat.tokenizer.save_pretrained(partial)
        partial.rename(out)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(f"Cannot write {out}: {error}") from error
    return out


def _write_model(folder: Path, model: Model, weights: Weights) -> None:
    save_params(folder, merge_lora(model.config, weights))
    config = read_json_object(model.folder / "config.json")
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    defaults = model.folder / "generation_config.json"
    generation = read_json_object(defaults) if defaults.exists() else {}
    generation["eos_token_id"] = sorted(model.chat.stop_ids)
    for name, content in {"config.json": config, "generation_config.json": generation}.items():
        (folder / name).write_text(json.dumps(content, indent=1) + "\n")
