"""Finding a model's files: in a folder, in the local cache, or on the Hugging Face Hub."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from mtrl_jax.errors import UserError, describe
from mtrl_jax.io.files import read_text
from mtrl_jax.model.huggingface import MODELOPT_CONFIG, load_config
from mtrl_jax.model.tensor_files import SHARD_INDEX, shard_names

_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_GENERATION_CONFIG = "generation_config.json"
_OPTIONAL = (
    *(SHARD_INDEX, *_TOKENIZER, _GENERATION_CONFIG, "chat_template.jinja"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
)


def find_model(name: str, revision: str | None = None) -> tuple[Path, str | None]:
    """The folder, and the Hub's commit if it came from there."""
    if (folder := Path(name).expanduser()).is_dir():
        if (folder / "recipe.yaml").exists() or (folder / "adapter_config.json").exists():
            raise UserError(
                f"{folder} holds a run or an adapter, not a whole model. "
                "Make one with `mtrl export --merge`, or use --run."
            )
        return folder, None
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UserError(f"The model '{name}' is neither a folder nor a Hub name like owner/model.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    cached = _cached_folder(name, revision)
    if cached and _is_complete(cached):
        _fetch_generation_config(name, cached)
        return cached, cached.name
    if folder.parent.is_dir() and not cached and not revision:
        # It may be a mistyped path, which is not to be sent anywhere.
        raise UserError(
            f"The folder {folder.parent} holds no model '{folder.name}'. If '{name}' is a name on "
            "the Hugging Face Hub, set model_revision=main to download it."
        )
    try:
        folder = _download(name, revision)
    except UserError:
        raise
    except Exception as error:
        cause = describe(error).splitlines()[0]
        raise UserError(
            f"The model '{name}' is not a folder, and cannot be fetched from the Hugging Face Hub. "
            f"Check the name, the network and, for a gated model, HF_TOKEN. {cause}"
        ) from error
    return folder, folder.name


def _cached_folder(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import hf_hub_download

    with suppress(Exception):
        config = hf_hub_download(name, "config.json", revision=revision, local_files_only=True)
        return Path(config).parent
    return None


def _download(name: str, revision: str | None) -> Path:
    """File by file, since not every mirror of the Hub lists a repository."""
    from huggingface_hub import hf_hub_download

    folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
    _fetch_if_present(name, MODELOPT_CONFIG, folder)
    load_config(folder)  # refuses an unsupported model before its weights are fetched
    for file in _OPTIONAL:
        _fetch_if_present(name, file, folder)
    # The weights come last, so that a folder which has them is complete.
    for shard in shard_names(folder):
        hf_hub_download(name, shard, revision=folder.name)
    return folder


def _fetch_if_present(name: str, file: str, folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, file, revision=folder.name)
    except Exception as error:
        # By the status, since the client reports a mirror's plain 404 as a network failure.
        responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        if not any(getattr(response, "status_code", None) == 404 for response in responses):
            raise


def _fetch_generation_config(name: str, folder: Path) -> None:
    """Not every model has one, so a model that is otherwise whole still opens offline."""
    if _was_looked_up(folder, _GENERATION_CONFIG):
        return
    try:
        _fetch_if_present(name, _GENERATION_CONFIG, folder)
    except Exception:
        logging.getLogger(__name__).warning(
            f"The cache has no {_GENERATION_CONFIG} for {name}, and it cannot be fetched. Replies "
            "end only at the stop tokens of the chat template, the tokenizer and config.json."
        )


def _is_complete(folder: Path) -> bool:
    """Another program may have filled the cache, with only the files that it needed."""
    if not all((folder / name).exists() for name in (*_TOKENIZER, *shard_names(folder))):
        return False
    if _was_looked_up(folder, "chat_template.jinja"):
        return True
    return '"chat_template"' in read_text(folder / "tokenizer_config.json")


def _was_looked_up(folder: Path, file: str) -> bool:
    """The Hub's client notes in `.no_exist` which files a repository does not have."""
    places = folder, folder.parents[1] / ".no_exist" / folder.name
    return any((place / file).exists() for place in places)
