"""Finding a model's files: in a folder, in the local cache, or on the Hugging Face Hub."""

import os
import re
from contextlib import suppress
from pathlib import Path

from mtrl_jax.errors import UserError, describe
from mtrl_jax.files import read_json_object
from mtrl_jax.model.huggingface import load_config

_FILES = ["*.json", "*.jinja", "merges.txt", "model*.safetensors"]


def find_model(name: str, revision: str | None = None) -> tuple[Path, str | None]:
    """The folder, and the Hub's commit if it came from there."""
    if (folder := Path(name).expanduser()).is_dir():
        if (folder / "recipe.yaml").exists() or (folder / "adapter_config.json").exists():
            raise UserError(
                f"{folder} holds a run or an adapter, not a whole model. "
                "Make one with `mtrl export --merge`, or use --run."
            )
        return folder, None
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or folder.parent.is_dir():
        raise UserError(f"The model '{name}' is neither a folder nor a Hub name like owner/model.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, snapshot_download

    with suppress(Exception):
        config = hf_hub_download(name, "config.json", revision=revision, local_files_only=True)
        if _is_complete(folder := Path(config).parent):
            return folder, folder.name
    try:
        # The shape first: an unsupported model is refused before its weights are fetched.
        load_config(Path(hf_hub_download(name, "config.json", revision=revision)).parent)
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=_FILES))
    except UserError:
        raise
    except Exception as error:
        cause = describe(error).splitlines()[0]
        raise UserError(
            f"The model '{name}' is not a folder, and cannot be fetched from the Hugging Face Hub. "
            f"Check the name, the network and, for a gated model, HF_TOKEN. {cause}"
        ) from error
    return folder, folder.name


def _is_complete(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    shards = (
        read_json_object(index)["weight_map"].values() if index.exists() else ["model.safetensors"]
    )
    return all(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json", *shards)
    )
