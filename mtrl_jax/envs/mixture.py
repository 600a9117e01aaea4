"""The environments of one job, by name and weight, with their tasks split and put in order."""

import copy
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, zip_longest
from pathlib import Path
from typing import Any

from mtrl_jax.algorithms.seeds import derive_seed
from mtrl_jax.envs.answers import format_answer
from mtrl_jax.envs.builtin import BUILT_IN
from mtrl_jax.envs.datasets import read_prompts, unread_column_findings
from mtrl_jax.envs.environment import SPLITS, Environment
from mtrl_jax.envs.sop import licence_findings, load_sop
from mtrl_jax.envs.submit import field_schemas
from mtrl_jax.errors import UserError, describe, suggest
from mtrl_jax.io.user_code import PYTHON_OBJECT, import_function, import_object
from mtrl_jax.records import Finding, Task
from mtrl_jax.settings import TaskSettings


class Mixture:
    """Most jobs have a mixture of one."""

    def __init__(self, weights: Mapping[Any, Any], settings: TaskSettings) -> None:
        self.parts: dict[str, Environment] = {}
        self.weights: dict[str, float] = {}
        self.dataset = settings.dataset
        self._may_train = settings.has_training_permission
        self._stratifies = settings.task_order == "stratified"
        self._splits: dict[str, dict[str, list[Task]]] = {}
        for source, weight in weights.items():
            with suppress(TypeError, ValueError):
                weight = float(weight)  # YAML reads 5e-1 as text
            if not isinstance(weight, int | float) or not 0 < weight < float("inf"):
                raise UserError(f"env: the weight of {source} should be a number above 0.")
            name = _name(source)
            name += f"_{len(self.parts) + 1}" if name in self.parts else ""
            part = _with_judges(_load(source, settings), settings)
            fractions = settings.val_fraction, settings.test_fraction
            splits = part.split(settings.split_seed, *fractions, settings.split_method)
            self.parts[name], self.weights[name] = part, weight
            self._splits[name] = {s: [replace(t, env=name) for t in splits[s]] for s in SPLITS}
        is_sop = any(part.input_columns for part in self.parts.values())
        if settings.replay_file and not (is_sop or settings.dataset):
            raise UserError("replay_file is for SOP folders. Other tools take replay_tools.")
        self.ask_by(settings.answer_format)

    def ask_by(self, answer_format: str) -> None:
        """Set how labelled tasks ask for their answers. Until a model settles `auto`, by tags."""
        self._answer_format = answer_format
        for name, part in self.parts.items():
            schemas = (
                field_schemas(self._splits[name]["train"]) if answer_format == "tool" else None
            )
            self.parts[name] = replace(part, answer_schemas=schemas)

    @classmethod
    def of_env(cls, settings: TaskSettings) -> "Mixture":
        if not settings.env:
            raise UserError("Set env to a built-in name, an SOP folder or file.py:name.")
        if isinstance(settings.env, list):
            raise UserError("To mix environments, give weights: env={refund: 2, moderation: 1}.")
        return cls(
            settings.env if isinstance(settings.env, Mapping) else {settings.env: 1}, settings
        )

    @classmethod
    def of_prompts(cls, settings: TaskSettings) -> "Mixture":
        """What rollouts run on: the dataset when there is one, else the environments."""
        if not settings.dataset:
            if settings.validation_dataset:
                raise UserError("validation_dataset needs a dataset. An env brings its own tasks.")
            return cls.of_env(settings)
        path = Path(settings.dataset)
        tasks: Any = read_prompts(path)
        findings = unread_column_findings(path, tasks)
        if settings.validation_dataset:
            tasks = {"train": tasks, "val": read_prompts(Path(settings.validation_dataset))}
        findings += licence_findings(path.parent)
        return cls({Environment(tasks, findings=findings): 1}, settings)

    def unscored(self) -> "Mixture":
        """The same tasks and tools, for episodes that need no verdict."""
        other = copy.copy(self)
        other.parts = {n: replace(part, score=_no_score) for n, part in self.parts.items()}
        return other

    def tasks(self, split: str) -> list[Task]:
        """The parts take turns, so that the first few tasks stand for them all."""
        if split == "all":
            return [task for name in SPLITS for task in self.tasks(name)]
        turns = zip_longest(*(splits[split] for splits in self._splits.values()))
        return [task for turn in turns for task in turn if task]

    def is_split_by_seed(self, task: Task) -> bool:
        """Rather than by its environment's author."""
        return not isinstance(self.parts[task.env].tasks, Mapping)

    def rearrange(self, splits: Mapping[str, Sequence[Task]]) -> None:
        for name, own in self._splits.items():
            own |= {split: [t for t in tasks if t.env == name] for split, tasks in splits.items()}
        self.ask_by(self._answer_format)

    def require_training_tasks(self) -> None:
        if empty := [name for name, splits in self._splits.items() if not splits["train"]]:
            raise UserError(
                f"{empty[0]} has no training task. Lower val_fraction or test_fraction."
            )

    def require_training_permission(self) -> None:
        for finding in self.findings:
            if finding.code == "training_restricted" and not self._may_train:
                raise UserError(finding.message)

    @property
    def findings(self) -> list[Finding]:
        return [finding for part in self.parts.values() for finding in part.findings]

    def excuse_missing_rewards(self) -> None:
        """Pay 0 where there is no reward, for a run that has something else to learn from."""
        for name, part in self.parts.items():
            self.parts[name] = replace(part, reward=part.reward or _no_reward)

    def draws(self, *purpose: int | str) -> Iterator[Task]:
        """Training tasks without end: each part in shuffled epochs, and the parts by weight."""
        streams = {name: self._epochs(name, purpose) for name in self.parts}
        drawn = dict.fromkeys(streams, 0)
        while True:
            name = min(drawn, key=lambda name: (drawn[name] + 0.5) / self.weights[name])
            drawn[name] += 1
            yield next(streams[name])

    def _epochs(self, name: str, purpose: tuple[int | str, ...]) -> Iterator[Task]:
        self.require_training_tasks()
        tasks = self._splits[name]["train"]
        for epoch in count():
            rng = random.Random(derive_seed(*purpose, epoch))
            shuffled = rng.sample(tasks, len(tasks))
            yield from _spread_labels(shuffled, rng) if self._stratifies else shuffled


def _spread_labels(tasks: list[Task], rng: random.Random) -> list[Task]:
    """Each answer's tasks evenly spaced, so that every batch holds the answers in proportion."""
    by_answer = defaultdict(list)
    for task in tasks:
        by_answer[format_answer(task.labels)].append(task)
    placed = []
    for alike in by_answer.values():
        offset = rng.random()
        placed += [((index + offset) / len(alike), task) for index, task in enumerate(alike)]
    return [task for _, task in sorted(placed, key=lambda pair: pair[0])]


def _load(source: Any, settings: TaskSettings) -> Environment:
    if source == PYTHON_OBJECT:
        raise UserError("This run's env was passed from Python. Pass it again.")
    found = source
    if isinstance(source, str):
        folder = Path(source).expanduser()
        if source in BUILT_IN:
            return BUILT_IN[source](settings.split_seed)
        if folder.is_dir():
            return load_sop(folder, settings.replay_file, settings.warm_start_tool_order)
        if ":" not in source:
            raise UserError(
                f"env '{source}' is not a built-in name, a folder, file.py:name or module:name. "
                + suggest(source, BUILT_IN)
            )
        found = import_object(source)
    try:
        found = found() if callable(found) else found
    except Exception as error:
        raise UserError(f"env {source} failed: {describe(error)}") from error
    if not isinstance(found, Environment):
        raise UserError(f"env {source} is a {type(found).__name__}, not an Environment.")
    return found


def _with_judges(environment: Environment, settings: TaskSettings) -> Environment:
    named = {"reward": settings.reward, "score": settings.scorer}
    given: dict[str, Any] = {key: import_function(code) for key, code in named.items() if code}
    return replace(environment, **given) if given else environment


async def _no_reward(episode: object) -> float:
    return 0.0


async def _no_score(episode: object) -> bool:
    return False


def _name(source: Any) -> str:
    if not isinstance(source, str):
        return "env"
    return source.rpartition(":")[2] if ":" in source else Path(source).name
