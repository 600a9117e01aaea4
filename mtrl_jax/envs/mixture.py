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
from mtrl_jax.envs.datasets import read_prompts
from mtrl_jax.envs.environment import SPLITS, Environment
from mtrl_jax.envs.sop import licence_findings, load_sop
from mtrl_jax.envs.submit import field_schemas
from mtrl_jax.errors import UserError, describe, suggest
from mtrl_jax.io.user_code import import_function, import_object
from mtrl_jax.recipe import PYTHON_OBJECT, Recipe
from mtrl_jax.records import Task


class Mixture:
    """Most jobs have a mixture of one."""

    def __init__(self, weights: Mapping[Any, Any], recipe: Recipe) -> None:
        self.parts: dict[str, Environment] = {}
        self.weights: dict[str, float] = {}
        self._stratifies = recipe.task_order == "stratified"
        self._splits: dict[str, dict[str, list[Task]]] = {}
        for source, weight in weights.items():
            with suppress(TypeError, ValueError):
                weight = float(weight)  # YAML reads 5e-1 as text
            if not isinstance(weight, int | float) or not 0 < weight < float("inf"):
                raise UserError(f"env: the weight of {source} should be a number above 0.")
            name = _name(source)
            name += f"_{len(self.parts) + 1}" if name in self.parts else ""
            part = _with_judges(_load(source, recipe), recipe)
            splits = part.split(recipe.split_seed, recipe.val_fraction, recipe.test_fraction)
            self.parts[name], self.weights[name] = part, weight
            self._splits[name] = {s: [replace(t, env=name) for t in splits[s]] for s in SPLITS}
        is_sop = any(part.input_columns for part in self.parts.values())
        if recipe.replay_file and not (is_sop or recipe.dataset):
            raise UserError("replay_file is for SOP folders. Other tools take replay_tools.")
        self.ask_by(recipe.answer_format)

    def ask_by(self, answer_format: str) -> None:
        """Set how labelled tasks ask for their answers. Until a model settles `auto`, by tags."""
        self._answer_format = answer_format
        for name, part in self.parts.items():
            schemas = (
                field_schemas(self._splits[name]["train"]) if answer_format == "tool" else None
            )
            self.parts[name] = replace(part, answer_schemas=schemas)

    @classmethod
    def of_env(cls, recipe: Recipe) -> "Mixture":
        if not recipe.env:
            raise UserError("Set env to a built-in name, an SOP folder or file.py:name.")
        if isinstance(recipe.env, list):
            raise UserError("To mix environments, give weights: env={refund: 2, moderation: 1}.")
        return cls(recipe.env if isinstance(recipe.env, Mapping) else {recipe.env: 1}, recipe)

    @classmethod
    def of_prompts(cls, recipe: Recipe) -> "Mixture":
        """What rollouts run on: the dataset when there is one, else the environments."""
        if not recipe.dataset:
            if recipe.validation_dataset:
                raise UserError("validation_dataset needs a dataset. An env brings its own tasks.")
            return cls.of_env(recipe)
        path = Path(recipe.dataset)
        tasks: Any = read_prompts(path)
        if recipe.validation_dataset:
            tasks = {"train": tasks, "val": read_prompts(Path(recipe.validation_dataset))}
        return cls({Environment(tasks, findings=licence_findings(path.parent)): 1}, recipe)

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
        for name in (name for name, splits in self._splits.items() if not splits["train"]):
            raise UserError(f"{name} has no training task. Lower val_fraction or test_fraction.")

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


def load_environment(source: str | Path, /, **keys: Any) -> Environment:
    """A built-in name, an SOP folder, `file.py:name` or `module:name`. `keys` are a recipe's."""
    (environment,) = Mixture.of_env(Recipe().updated(env=source, **keys)).parts.values()
    return environment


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


def _load(source: Any, recipe: Recipe) -> Environment:
    if source == PYTHON_OBJECT:
        raise UserError("This run's env was passed from Python. Pass it again.")
    found = source
    if isinstance(source, str):
        folder = Path(source).expanduser()
        if source in BUILT_IN:
            return BUILT_IN[source](recipe.split_seed)
        if folder.is_dir():
            return load_sop(folder, recipe.replay_file, recipe.warm_start_tool_order)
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


def _with_judges(environment: Environment, recipe: Recipe) -> Environment:
    named = {"reward": recipe.reward, "score": recipe.scorer}
    given: dict[str, Any] = {key: import_function(code) for key, code in named.items() if code}
    return replace(environment, **given) if given else environment


async def _no_score(episode: object) -> bool:
    return False


def _name(source: Any) -> str:
    if not isinstance(source, str):
        return "env"
    return source.rpartition(":")[2] if ":" in source else Path(source).name
