"""A sweep's folder: its runs, and a small record of each that has finished.

The records are enough to write the table again, so they can be kept or published without the runs.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.envs.values import to_json
from mtrl_jax.errors import UserError
from mtrl_jax.io.files import local_path, read_json_object, unused_folder, write_text
from mtrl_jax.io.opened_files import files_read
from mtrl_jax.io.provenance import provenance
from mtrl_jax.io.user_code import forget_files
from mtrl_jax.recipe import VERSION_2_DEFAULTS, Recipe
from mtrl_jax.runs.folder import LOCK, RunFolder
from mtrl_jax.runs.inputs import code_digests, data_digest, digest, file_digest
from mtrl_jax.settings import PATH, START

FORMAT_VERSION = 2
"""Version 1 lacks `data` and `made_by`, and its recipes lack the keys at their defaults."""


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = local_path(path)
        self._records, self._runs = self.path / "finished", self.path / "runs"
        self._data_files: set[str] = set()
        """All that were read so far, since a module that is imported again reads none."""

    @contextmanager
    def writing(self) -> Iterator[None]:
        if not self._records.is_dir():
            unused_folder(self.path)
        try:
            self._records.mkdir(parents=True, exist_ok=True)
            self._runs.mkdir(exist_ok=True)
            lock = FileLock(self._runs / LOCK, timeout=0).acquire()
        except Timeout as error:
            raise UserError(f"Another process is writing to {self.path}.") from error
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}.") from error
        with lock:
            yield

    def run(self, name: str) -> Path:
        return self._runs / name

    def warm_start(self, recipe: Recipe) -> Path:
        """The same folder for all the recipes whose step 0 is the same."""
        former_defaults = Recipe().plain() | VERSION_2_DEFAULTS  # which keeps its name as it was
        keys = {
            key: value
            for key, value in self._keys(recipe).items()
            if key in Recipe.keys_with(START) and value != former_defaults[key]
        }
        return self._runs / f"warm_start-seed{recipe.seed}-{digest(keys)}"

    def continuing(self, recipe: Recipe) -> Recipe:
        """A sweep that began in format 1 goes on with the splits that it had."""
        versions = [read_json_object(p)["format_version"] for p in self._records.glob("*.json")]
        has_old_runs = any(
            RunFolder(path).first_format_version < 3 for path in self._runs.glob("*/")
        )
        return recipe.updated(**VERSION_2_DEFAULTS) if 1 in versions or has_old_runs else recipe

    def claim(self, run: Path, recipe: Recipe, with_code: bool = True) -> None:
        """Notes what a run is about to be made from. One that goes on must have the same."""
        inputs = self._inputs(recipe)
        if not with_code:
            del inputs["code"]
        note = self._runs / ".inputs" / f"{run.name}.json"
        note.parent.mkdir(exist_ok=True)
        if RunFolder(run).exists and note.exists():
            self._require_same_inputs(read_json_object(note), recipe, run)
        write_text(note, json.dumps(inputs) + "\n")

    def require_unedited(self, name: str, record: Mapping[str, Any], recipe: Recipe) -> None:
        """Before a record of format 1 is set beside a new run. Its episodes show its data."""
        if "data" in record:
            return
        played = [group[0].task for group in RunFolder(self.run(name)).episodes("val", 0)]
        tasks = Mixture.of_prompts(recipe).tasks("val")
        present = {digest([task.id, task.prompt, to_json(task.labels)]) for task in tasks}
        if not played or any(digest([t.id, t.prompt, t.labels]) not in present for t in played):
            raise UserError(
                f"{self.run(name)} is gone or was validated on other tasks, so new runs cannot be "
                "compared with it. Use another --out."
            )

    def finished(self, name: str, recipe: Recipe) -> dict[str, Any] | None:
        """The run's record, if it was made by this very recipe."""
        if not (path := self._records / f"{name}.json").exists():
            return None
        record = read_json_object(path)
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer mtrl_jax. Upgrade it.")
        stored = Recipe().plain() | VERSION_2_DEFAULTS | record["recipe"]
        keys = self._keys(recipe)
        changed = [key for key in keys if stored[key] != keys[key]]
        # Going on from a run's end does not change how it got there.
        fixed = [k for k in changed if k in ("agent", "val_every") or not self.run(name).exists()]
        if fixed:
            raise UserError(f"{path} was measured with another {fixed[0]}. Use another --out.")
        if not changed:
            self._require_same_inputs(record, recipe, path)
        return None if changed else record

    def finish(self, name: str, recipe: Recipe, measured: Mapping[str, Any]) -> dict[str, Any]:
        made_from = {"recipe": self._keys(recipe), **self._inputs(recipe), "made_by": provenance()}
        record = {"format_version": FORMAT_VERSION, **made_from, **measured}
        write_text(self._records / f"{name}.json", json.dumps(record) + "\n")
        return record

    def _inputs(self, recipe: Recipe) -> dict[str, Any]:
        forget_files()
        with files_read() as paths:
            data = data_digest(recipe)
        self._data_files |= paths
        existing = [Path(path) for path in sorted(self._data_files) if os.path.isfile(path)]
        files = {os.path.relpath(path, self.path): file_digest(path) for path in existing}
        return {"code": code_digests(recipe), "data": data, "files": files}

    def _require_same_inputs(self, noted: Mapping[str, Any], recipe: Recipe, run: Path) -> None:
        code = code_digests(recipe)
        edited = [
            f"code of {k}" for k, old in noted.get("code", {}).items() if code.get(k, old) != old
        ]
        if not edited and "data" in noted and noted["data"] != self._inputs(recipe)["data"]:
            edited.append("environment or its data")
        for name, old in noted.get("files", {}).items():
            if (path := Path(os.path.normpath(self.path / name))).is_file() and file_digest(
                path
            ) != old:
                edited.append(f"file {path}")
        if edited:
            raise UserError(
                f"The {edited[0]} has changed since {run} was measured. Use another --out."
            )

    def _keys(self, recipe: Recipe) -> dict[str, Any]:
        """With paths that still hold if the folder moves."""

        def relative(value: Any) -> Any:
            if isinstance(value, dict):
                return {relative(name): weight for name, weight in value.items()}
            is_absolute = isinstance(value, str) and os.path.isabs(value)
            return os.path.relpath(value, self.path) if is_absolute else value

        paths = Recipe.keys_with(PATH)
        return {
            key: relative(value) if key in paths else value
            for key, value in recipe.plain().items()
            if key != "format_version"
        }


def run_name(settings: Mapping[str, Any], seed: int) -> str:
    """Readable, and never the same for two settings."""
    words = "-".join(f"{key}={value}" for key, value in settings.items())
    if not re.fullmatch(r"[a-z0-9_.=+-]{0,120}", words):
        words = re.sub(r"[^a-z0-9_.=+-]+", "_", words.lower())[-80:] + f"-{digest(settings)}"
    return f"{words}-seed{seed}".lstrip("-.")
