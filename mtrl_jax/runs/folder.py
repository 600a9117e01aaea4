"""A run's folder: its recipe, its metrics, and the lock that keeps a second writer out."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from mtrl_jax.errors import UserError
from mtrl_jax.io.files import local_path, read_json_object, read_text, write_text
from mtrl_jax.io.provenance import provenance
from mtrl_jax.recipe import Recipe, load_recipe
from mtrl_jax.records import Group, Metrics
from mtrl_jax.runs.episodes import read_episodes, write_episodes

FORMAT_VERSION = 3
"""Version 2 has another tasks.json. Version 1 has none, and its checkpoints hold no progress."""
LOCK = ".lock"


class RunFolder:
    def __init__(self, path: str | Path, is_writer: bool = True) -> None:
        """Of a job's processes only one is the writer. For the others, writing does nothing."""
        self.is_writer = is_writer
        self.path = local_path(path)
        self.base = self.path / "base"
        """Where a model made from scratch keeps its shape and tokenizer."""
        self.warm_start = self.path / "warm_start"
        """Where an unfinished warm start keeps its checkpoint."""
        self._recipe, self._notes = self.path / "recipe.yaml", self.path / "run.json"
        self._metrics, self._tasks = self.path / "metrics.jsonl", self.path / "tasks.json"

    @property
    def exists(self) -> bool:
        return self._recipe.exists()

    @contextmanager
    def writing(self, resume: bool) -> Iterator[None]:
        """Hold the folder. If a new run proves to have bad input, what it wrote is removed."""
        if not self.is_writer:
            yield
            return
        if resume and not self.path.is_dir():
            raise UserError(f"There is no run to resume in {self.path}.")
        was_there = self.path.exists()
        lock = FileLock(self.path / LOCK, timeout=0)
        try:
            if was_there and not self.exists:
                self._require_empty()
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise UserError(f"Another process is writing to {self.path}.") from error
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}.") from error
        is_new = not self.exists
        try:
            if not is_new and not resume:
                raise UserError(f"{self.path} holds a run. Add --resume, or choose another --out.")
            yield
        except UserError:
            if is_new and not (self.path / "checkpoints").exists():
                shutil.rmtree(self.base, ignore_errors=True)
                for path in (self._recipe, self._notes, self._tasks, self.path / LOCK):
                    path.unlink(missing_ok=True)
                if not was_there and not any(self.path.iterdir()):
                    self.path.rmdir()
            raise
        finally:
            lock.release()

    def recipe(self) -> Recipe:
        if not self.exists:
            raise UserError(f"{self.path} is not a run's folder: it has no recipe.yaml.")
        self.notes()
        return load_recipe(self._recipe)

    def write_recipe(self, recipe: Recipe) -> None:
        self._write(
            self._recipe, yaml.safe_dump(recipe.plain(), sort_keys=False, allow_unicode=True)
        )

    def notes(self) -> dict[str, Any]:
        notes = read_json_object(self._notes) if self._notes.exists() else {}
        if notes.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer mtrl_jax. Upgrade it.")
        return notes

    def note(self, **facts: Any) -> None:
        facts["first_format_version"] = self.first_format_version
        notes = self.notes() | {"format_version": FORMAT_VERSION} | facts
        self._write(self._notes, json.dumps(notes, indent=1) + "\n")

    @property
    def began_in_format_1(self) -> bool:
        return self.first_format_version == 1

    @property
    def first_format_version(self) -> int:
        notes = self.notes()
        return notes.get("first_format_version", notes.get("format_version", FORMAT_VERSION))

    def note_provenance(self) -> None:
        """Each version of the code that has trained this run."""
        if provenance() not in (earlier := self.notes().get("made_by", [])):
            self.note(made_by=[*earlier, provenance()])

    def task_record(self) -> dict[str, Any]:
        return read_json_object(self._tasks) if self._tasks.exists() else {}

    def write_task_record(self, record: Mapping[str, Any]) -> None:
        self._write(self._tasks, json.dumps({"splits": record}) + "\n")

    def metrics(self) -> list[Metrics]:
        """One object per step. A last line that a kill cut short is not one."""
        text = read_text(self._metrics) if self._metrics.exists() else ""
        lines, rows = text.split("\n"), []
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    rows.append(row := json.loads(line))
                    row["step"] += 0
            except (ValueError, TypeError, KeyError) as error:
                if number < len(lines) or not isinstance(error, ValueError):
                    raise UserError(
                        f"{self._metrics}, line {number}: not a step's metrics."
                    ) from error
        return rows

    def append_metrics(self, metrics: Metrics) -> None:
        if self.is_writer:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(_line(metrics))

    def write_metrics(self, rows: Sequence[Metrics]) -> None:
        self._write(self._metrics, "".join(map(_line, rows)))

    def write_episodes(self, kind: str, step: int, groups: Sequence[Group]) -> None:
        if self.is_writer:
            write_episodes(self._episodes(kind, step), groups)

    def episodes(self, kind: str, step: int) -> Sequence[Group]:
        """None if the step has none, or they were deleted to save space."""
        path = self._episodes(kind, step)
        return read_episodes(path) if path.exists() else []

    def episode_steps(self, kind: str) -> list[int]:
        numbers = (
            path.stem.partition("-")[2] for path in self.path.glob(f"episodes/{kind}-*.jsonl")
        )
        return sorted(int(number) for number in numbers if number.isdecimal())

    def cut_back(self, step: int, kept: Sequence[Metrics], others: Sequence[Path]) -> None:
        """Move the steps after `step`, which a resume will run again, and `others` aside."""
        rows, later = self.metrics(), list(others)
        for path in self.path.glob("episodes/*-[0-9]*.jsonl"):
            if (number := path.stem.rpartition("-")[2]).isdecimal() and int(number) > step:
                later.append(path)
        if later or any(row["step"] > step for row in rows):
            with new_folder("resume", self.path / "set_aside") as aside:
                write_text(aside / self._metrics.name, (_line(r) for r in rows if r["step"] > step))
                for path in later:
                    path.rename(aside / path.name)
        self.write_metrics(kept)

    def _episodes(self, kind: str, step: int) -> Path:
        return self.path / "episodes" / f"{kind}-{step:06}.jsonl"

    def _write(self, path: Path, text: str) -> None:
        if self.is_writer:
            write_text(path, text)

    def _require_empty(self) -> None:
        if any(path.name not in (LOCK, ".recipe.yaml.partial") for path in self.path.iterdir()):
            raise UserError(f"{self.path} is not empty and holds no run. Choose another --out.")


@contextmanager
def new_folder(name: str, parent: Path = Path("runs")) -> Iterator[Path]:
    """Claims the first of NAME-1, NAME-2, ... that is free, and gives it up if it stays empty."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            with suppress(FileExistsError):
                (path := parent.absolute() / f"{name}-{number}").mkdir()
                break
    except OSError as error:
        raise UserError(f"Cannot write to {parent.absolute()}: {error.strerror}.") from error
    try:
        yield path
    finally:
        with suppress(OSError):
            path.rmdir()


def _line(metrics: Mapping[str, Any]) -> str:
    # JSON has no NaN.
    return (
        json.dumps({k: v if v is None or math.isfinite(v) else None for k, v in metrics.items()})
        + "\n"
    )
