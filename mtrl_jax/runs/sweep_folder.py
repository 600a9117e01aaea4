"""A sweep's folder: its runs, and a small record of each that has finished.

The records are enough to write the table again, so they can be kept or published without the runs.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mtrl_jax.errors import UserError
from mtrl_jax.io.files import local_path, read_json_object, unused_folder, write_text
from mtrl_jax.io.user_code import source_of
from mtrl_jax.recipe import Recipe
from mtrl_jax.runs.folder import LOCK
from mtrl_jax.settings import PATH, START

FORMAT_VERSION = 1


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = local_path(path)
        self._records, self._runs = self.path / "finished", self.path / "runs"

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
        keys = self._keys(recipe, Recipe.keys_with(START))
        return self._runs / f"warm_start-seed{recipe.seed}-{_digest(keys)}"

    def finished(self, name: str, recipe: Recipe) -> dict[str, Any] | None:
        """The run's record, if it was made by this very recipe."""
        if not (path := self._records / f"{name}.json").exists():
            return None
        record = read_json_object(path)
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer mtrl_jax. Upgrade it.")
        keys, code = self._keys(recipe), _code(recipe)
        if edited := [
            key for key in code if record.get("code", {}).get(key, code[key]) != code[key]
        ]:
            raise UserError(
                f"The code of {edited[0]} has changed since {path} was measured. Use another --out."
            )
        changed = [k for k in record["recipe"] | keys if record["recipe"].get(k) != keys.get(k)]
        # Going on from a run's end does not change how it got there.
        fixed = [k for k in changed if k in ("agent", "val_every") or not self.run(name).exists()]
        if fixed:
            raise UserError(f"{path} was measured with another {fixed[0]}. Use another --out.")
        return None if changed else record

    def finish(self, name: str, recipe: Recipe, measured: Mapping[str, Any]) -> dict[str, Any]:
        made_by = {"recipe": self._keys(recipe), "code": _code(recipe)}
        record = {"format_version": FORMAT_VERSION, **made_by, **measured}
        write_text(self._records / f"{name}.json", json.dumps(record) + "\n")
        return record

    def _keys(self, recipe: Recipe, among: Collection[str] = ()) -> dict[str, Any]:
        """Those that are not at their default, with paths that still hold if the folder moves."""

        def relative(value: Any) -> Any:
            if isinstance(value, dict):
                return {relative(name): weight for name, weight in value.items()}
            is_absolute = isinstance(value, str) and os.path.isabs(value)
            return os.path.relpath(value, self.path) if is_absolute else value

        defaults, paths = Recipe().plain(), Recipe.keys_with(PATH)
        return {
            key: relative(value) if key in paths else value
            for key, value in recipe.plain().items()
            if value != defaults[key] and (key in among or not among)
        }


def run_name(settings: Mapping[str, Any], seed: int) -> str:
    """Readable, and never the same for two settings."""
    words = "-".join(f"{key}={value}" for key, value in settings.items())
    if not re.fullmatch(r"[a-z0-9_.=+-]{0,120}", words):
        words = re.sub(r"[^a-z0-9_.=+-]+", "_", words.lower())[-80:] + f"-{_digest(settings)}"
    return f"{words}-seed{seed}".lstrip("-.")


def _code(recipe: Recipe) -> dict[str, str]:
    return {key: _digest(source) for key, value in recipe if (source := source_of(value))}


def _digest(keys: object) -> str:
    return hashlib.sha256(json.dumps(keys, sort_keys=True, default=str).encode()).hexdigest()[:8]
