"""Finding a model's files: in a folder, in the local cache, or on the Hugging Face Hub."""

import os
import re
from contextlib import suppress
from pathlib import Path

from mtrl_jax.errors import UserError, describe
from mtrl_jax.io.files import read_text
from mtrl_jax.model.huggingface import load_config
from mtrl_jax.model.tensor_files import SHARD_INDEX, shard_names

_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_OPTIONAL = (
    *(SHARD_INDEX, *_TOKENIZER, "generation_config.json", "chat_template.jinja"),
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
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or folder.parent.is_dir():
        raise UserError(f"The model '{name}' is neither a folder nor a Hub name like owner/model.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    with suppress(Exception):
        config = hf_hub_download(name, "config.json", revision=revision, local_files_only=True)
        if _is_complete(folder := Path(config).parent):
            return folder, folder.name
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


def _download(name: str, revision: str | None) -> Path:
    """File by file, since not every mirror of the Hub lists a repository."""
    from huggingface_hub import hf_hub_download

    folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
    load_config(folder)  # refuses an unsupported model before its weights are fetched
    for file in _OPTIONAL:
        try:
            hf_hub_download(name, file, revision=folder.name)
        except Exception as error:
            if not _is_absent(error):
                raise
    # The weights come last, so that a folder which has them is complete.
    for shard in shard_names(folder):
        hf_hub_download(name, shard, revision=folder.name)
    return folder


def _is_absent(error: BaseException) -> bool:
    """By the status, since the client reports a mirror's plain 404 as a network failure."""
    responses = (getattr(own, "response", None) for own in (error, error.__cause__))
    return any(response is not None and response.status_code == 404 for response in responses)


def _is_complete(folder: Path) -> bool:
    """Another program may have filled the cache, with only the files that it needed."""
    if not all((folder / name).exists() for name in (*_TOKENIZER, *shard_names(folder))):
        return False
    # The Hub's client notes there which files a repository does not have.
    places = folder, folder.parents[1] / ".no_exist" / folder.name
    has_file = any((place / "chat_template.jinja").exists() for place in places)
    return has_file or '"chat_template"' in read_text(folder / "tokenizer_config.json")
