"""A job's settings: flat keys from a YAML file, with overrides."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mtrl_jax import settings
from mtrl_jax.errors import UserError, suggest
from mtrl_jax.io.files import MEGABYTE, read_text
from mtrl_jax.io.user_code import PYTHON_OBJECT, reference_to
from mtrl_jax.io.yaml_text import parse_yaml
from mtrl_jax.records import Sampling
from mtrl_jax.redaction import hide_credentials, hide_secret_fields, hide_secrets

FORMAT_VERSION = 3
"""Version 2 lacks `draft_tokens`, `kernels` and `split_method`."""
VERSION_2_DEFAULTS = {"split_method": "rank"}
VERSION_1_DEFAULTS = VERSION_2_DEFAULTS | {
    "answer_format": "tags",
    "task_order": "shuffled",
    "rollout_max_concurrency": 96,
    "max_update_kl": 0.0,
    "max_steps_without_signal": 0,
}
"""Where they differ from today's, so that a recipe of that format runs as it did."""
BUILT_IN = {path.stem: path for path in (Path(__file__).parent / "recipes").glob("*.yaml")}
SCRATCH = "scratch"
"""The `model_name_or_path` of a small new model."""


class Recipe(
    settings.LoggingSettings,
    settings.ValidationSettings,
    settings.RolloutSettings,
    settings.OptimizerSettings,
    settings.LossSettings,
    settings.BatchSettings,
    settings.ScheduleSettings,
    settings.WarmStartSettings,
    settings.TaskSettings,
    settings.ModelSettings,
):
    """All the settings at once, so that it can stand for any one of them."""

    format_version: int = FORMAT_VERSION

    def updated(self, **overrides: Any) -> "Recipe":
        return _validate(dict(self) | _anchor(overrides, Path.cwd()), "")

    def updated_within(self, keys: Mapping[str, Any], *kinds: type[settings.Settings]) -> "Recipe":
        """For a caller that honours only the keys of these `kinds`."""
        updated = self.updated(**keys)
        honoured = {key for kind in kinds for key in kind.model_fields}
        if idle := sorted(keys.keys() - honoured):
            raise UserError(f"{idle[0]} would have no effect here. {suggest(idle[0], honoured)}")
        return updated

    def keys_for_playing(self, env: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given`, with the resets that a job needs when it plays this run's policy on `env`."""
        keys = dict.fromkeys(self.keys_with(settings.OF_JOB)) | {"env": env}
        asked = Recipe().updated(**keys | dict(given))
        are_same_tasks = (self.dataset or self.env) == (asked.dataset or asked.env)
        for key in self.keys_with(settings.OF_TASKS):
            if not are_same_tasks or getattr(self, key) == PYTHON_OBJECT:
                keys[key] = getattr(asked, key)
        return keys | dict(given)

    @property
    def has_own_loss(self) -> bool:
        return callable(self.loss_fn) or ":" in self.loss_fn

    @property
    def decodings(self) -> dict[str, tuple[int, Sampling]]:
        """How held-out tasks are played: rollouts each, and sampling. The first is the headline."""
        ways = {"greedy": (1, Sampling(self.sampling_max_tokens, 0))}
        if not self.temperature:
            return {"greedy": (self.eval_group_size, self.sampling)}
        sampled = {"sampled": (self.eval_group_size, self.sampling)}
        return sampled | ways if self.eval_group_size > 1 else ways | sampled

    def plain(self) -> dict[str, Any]:
        """The keys as YAML or JSON can hold them, and without the secrets in any URL."""
        return {key: _plain(value) for key, value in self}


def load_recipe(source: "str | Path | Mapping[str, Any] | Recipe", /, **overrides: Any) -> Recipe:
    """A recipe from a built-in name, a YAML file or a mapping, with `overrides` on top."""
    if isinstance(source, Recipe | Mapping):
        return _validate(_anchor(dict(source), Path.cwd()), "").updated(**overrides)
    path = BUILT_IN.get(str(source), Path(source).expanduser())
    if not path.is_file():
        raise UserError(
            f"'{source}' is neither a recipe file nor a built-in recipe. "
            + suggest(str(source), BUILT_IN)
        )
    keys = parse_yaml(read_text(path, limit=MEGABYTE), str(path))
    if not isinstance(keys, dict):
        raise UserError(f"{path} should hold lines of the form 'key: value'.")
    keys = _anchor({str(key): value for key, value in keys.items()}, path.parent, Path.cwd())
    return _validate(keys, f"{path}: ").updated(**overrides)


def is_built_in(source: object) -> bool:
    return isinstance(source, str | Path) and str(source) in BUILT_IN


def with_current_defaults(plain: Mapping[str, Any]) -> dict[str, Any]:
    """What the source of a stored `Recipe.plain()` would give today, had nobody edited it."""
    former = VERSION_1_DEFAULTS if plain.get("format_version") == 1 else {}
    unset = {key for key, default in former.items() if plain.get(key, default) == default}
    unset.add("format_version")
    return Recipe().plain() | {key: value for key, value in plain.items() if key not in unset}


def parse_overrides(arguments: tuple[str, ...] | list[str]) -> dict[str, Any]:
    """The command line's `key=value` pairs. Each key's type then decides how its text is read."""
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise UserError(f"'{argument}' should be written as key=value.")
        if text.startswith(("[", "{")) and not {"]", "}"} & set(text):
            raise UserError(f"'{argument}' is not closed. Put quotes around a value with spaces.")
        structured = text in ("", "null") or text[0] in "[{"
        overrides[key] = parse_yaml(text, key) if structured else text
    return overrides


def parse_varied(arguments: Sequence[str]) -> dict[str, list[Any]]:
    """The command line's `key=a,b`. A value that holds commas stands in brackets or braces."""
    varied: dict[str, list[Any]] = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        if key in varied:
            raise UserError(f"--vary names {key} twice. List all its values at once.")
        values = [value.strip() for value in re.findall(r"(?:\{.*?\}|\[.*?\]|[^,])+", text)]
        if not any(values):
            raise UserError(f"--vary {argument} should be written as key=a,b.")
        varied[key] = [parse_overrides([f"{key}={value}"])[key] for value in values if value]
    return varied


def _validate(keys: dict[str, Any], where: str) -> Recipe:
    if isinstance(version := keys.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(f"{where}format_version {version} needs a newer mtrl_jax. Upgrade it.")
    if version == 1:
        keys = VERSION_1_DEFAULTS | keys
    if version in (1, 2):
        keys = VERSION_2_DEFAULTS | keys | {"format_version": FORMAT_VERSION}
    for key, value in keys.items():
        if key not in Recipe.model_fields:
            raise UserError(f"{where}Unknown key '{key}'. {suggest(key, Recipe.model_fields)}")
        if isinstance(value, bool) and Recipe.model_fields[key].annotation is not bool:
            raise UserError(f"{where}{key}={value}: this key is not a switch.")
    try:
        return Recipe(**keys)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        hint = " It bounds the ratio itself: 1.2, not 0.2." if key == "clip_high_threshold" else ""
        raise UserError(f"{where}{key}={repr(keys[key])[:80]}: {problem['msg']}.{hint}") from error


def _anchor(keys: Mapping[str, Any], *folders: Path) -> dict[str, Any]:
    """Make the paths that exist absolute, so that a run opens from any directory."""

    def absolute(value: Any) -> Any:
        if isinstance(value, dict):
            return {absolute(name): weight for name, weight in value.items()}
        if not isinstance(value, str | Path):
            return value
        file, marker, name = str(value).partition(".py:")
        for folder in folders:
            path = folder / os.path.expanduser(file + marker[:-1])
            # A bare word is a built-in name, unless the folder that it names holds such a thing.
            if file and os.path.exists(path) and not _is_unrelated_folder(path, str(value)):
                return f"{os.path.abspath(path)}{marker[-1:]}{name}"
        return str(value)

    paths = Recipe.keys_with(settings.PATH)
    return {key: absolute(value) if key in paths else value for key, value in keys.items()}


def _is_unrelated_folder(path: Path, written: str) -> bool:
    markers = ("sop.txt", "config.json", "recipe.yaml")
    return written.isidentifier() and not any((path / name).exists() for name in markers)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return hide_secret_fields({_plain(key): _plain(item) for key, item in value.items()})
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, str):
        return hide_secrets(value) if "://" in value else hide_credentials(value)
    return value if isinstance(value, int | float | None) else reference_to(value) or PYTHON_OBJECT
