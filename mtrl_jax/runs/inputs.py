"""Digests of the data and the code that a recipe names, so that an edit to either is noticed."""

import hashlib
import inspect
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mtrl_jax.envs.environment import SPLITS
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.envs.tools import as_tool
from mtrl_jax.envs.values import to_json
from mtrl_jax.io.user_code import local_modules, source_of
from mtrl_jax.recipe import Recipe
from mtrl_jax.runs.task_data import without_live_objects
from mtrl_jax.settings import PATH


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:8]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def code_digests(recipe: Recipe) -> dict[str, str]:
    """By the key that names the code."""
    digests = {key: digest(source) for key, value in recipe if (source := source_of(value))}
    for key in Recipe.keys_with(PATH):
        value = getattr(recipe, key)
        for code in value if isinstance(value, dict) else [value]:
            for name, path in local_modules(code).items():
                digests[f"{key}'s module {name}"] = digest(path.read_bytes())
    return digests


def data_digest(recipe: Recipe) -> str:
    """Of the tasks in each split, what their environments show and run, and the files read."""
    total = hashlib.sha256()
    for part in _parts(recipe.updated(reward=None, scorer=None)):
        total.update(digest(part).encode())
    return total.hexdigest()[:16]


def _parts(recipe: Recipe) -> Iterator[Any]:
    mixtures = [Mixture.of_prompts(recipe)]
    if recipe.dataset and recipe.env:  # its tasks are demonstrated
        mixtures.append(Mixture.of_env(recipe))
    seen: dict[int, str] = {}  # tasks may share a large table
    for mixture in mixtures:
        for split in SPLITS:
            for task in mixture.tasks(split):
                for value in task.data.values():
                    if id(value) not in seen:
                        seen[id(value)] = digest(to_json(without_live_objects(value)))
                data = {str(name): seen[id(value)] for name, value in task.data.items()}
                yield split, task.env, task.id, task.prompt, to_json(task.labels), data
        for part in mixture.parts.values():
            yield part.instructions, [as_tool(tool).schema for tool in part.tools]
            yield list(map(_users_source, (part.reward, part.score, part.world)))
    sources = list(recipe.env) if isinstance(recipe.env, dict) else [recipe.env]
    for name in (*sources, recipe.warm_start_file, recipe.replay_file):
        if isinstance(name, str) and (path := Path(name)).is_absolute():
            for file in sorted(path.iterdir()) if path.is_dir() else [path]:
                if file.is_file() and file.suffix in (".py", ".json", ".jsonl", ".csv"):
                    yield file_digest(file)


def _users_source(code: Any) -> str:
    if not str(getattr(code, "__module__", "")).startswith("mtrl_jax."):
        with suppress(OSError, TypeError):
            return inspect.getsource(code)
    return ""
