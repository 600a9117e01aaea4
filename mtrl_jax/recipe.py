"""A job's settings: flat keys from a YAML file, with overrides."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from mtrl_jax.errors import UserError, suggest
from mtrl_jax.io.files import MEGABYTE, read_text
from mtrl_jax.io.user_code import reference_to
from mtrl_jax.records import Sampling
from mtrl_jax.redaction import hide_secrets

FORMAT_VERSION = 2
VERSION_1_DEFAULTS = {
    "answer_format": "tags",
    "task_order": "shuffled",
    "max_update_kl": 0.0,
    "max_steps_without_signal": 0,
}
"""Where they differ from today's, so that a recipe of format 1 runs as it did."""
BUILT_IN = {path.stem: path for path in (Path(__file__).parent / "recipes").glob("*.yaml")}
SCRATCH = "scratch"
"""The `model_name_or_path` of a small new model."""
PYTHON_OBJECT = "<Python object>"
"""What a saved recipe holds for a value that was passed from Python and has no name."""

_PATH_KEYS = (
    *("model_name_or_path", "env", "agent", "dataset", "reward", "scorer", "replay_file"),
    *("advantage_method", "loss_fn", "warm_start_file", "warm_start_from", "validation_dataset"),
)


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int) else value


Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Code = str | Callable[..., Any]


class Recipe(BaseModel):
    """docs/reference.md describes each key."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=()
    )

    format_version: int = FORMAT_VERSION
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    model_name_or_path: str | None = None
    model_revision: str | None = None
    lora_rank: NonNegativeInt = 32
    lora_alpha: PositiveFloat = 64
    compute_dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    parallelism: Literal["data", "sharded"] = "data"
    max_sequence_length: PositiveInt | None = None
    kv_cache_tokens: PositiveInt | None = None
    micro_batch_tokens: Annotated[int, Field(ge=64, multiple_of=64)] = 1024

    env: Any = None
    agent: Code | list[str] | None = None
    dataset: str | None = None
    validation_dataset: str | None = None
    reward: Code | None = None
    scorer: Code | None = None
    answer_format: Literal["auto", "tool", "tags"] = "auto"
    replay_file: str | None = None
    split_seed: NonNegativeInt = 0
    val_fraction: Share = 0.15
    test_fraction: Share = 0.15
    has_training_permission: bool = False
    accepted_findings: Annotated[list[str], BeforeValidator(_as_list)] = []

    warm_start_from: str | None = None
    warm_start_demonstrations: NonNegativeInt = 0
    warm_start_policy: Code | None = None
    warm_start_tool_order: Annotated[list[str], BeforeValidator(_as_list)] = []
    warm_start_file: str | None = None
    warm_start_epochs: PositiveInt = 1
    warm_start_batch_size: PositiveInt = 8
    warm_start_learning_rate: PositiveFloat = 1e-3

    global_batch_size: PositiveInt = 128
    group_size: PositiveInt = 8
    task_order: Literal["stratified", "shuffled"] = "stratified"
    max_epochs: PositiveInt = 1
    max_steps: NonNegativeInt = 50
    max_steps_without_signal: NonNegativeInt = 3
    advantage_method: Code = "group_based"
    advantage_normalization: bool = True
    gamma: Share = 1.0
    loss_fn: Code = "ppo"
    clip_low_threshold: Share | None = None
    clip_high_threshold: Annotated[float, Field(ge=1)] | None = None
    loss_aggregation: Literal["token_mean", "episode_mean", "token_sum"] = "token_mean"
    kl_coef: NonNegativeFloat = 0.0
    entropy_coef: NonNegativeFloat = 0.0
    exploration_coef: NonNegativeFloat = 0.0
    learning_rate: NonNegativeFloat = 4e-5
    max_update_kl: NonNegativeFloat = 0.01
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.95
    adam_eps: PositiveFloat = 1e-8
    adam_weight_decay: NonNegativeFloat = 0.0
    adam_grad_clip_norm: NonNegativeFloat = 1.0

    temperature: NonNegativeFloat = 1.0
    sampling_top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    sampling_max_tokens: PositiveInt = 4096
    max_turns: PositiveInt = 30
    rollout_max_concurrency: PositiveInt = 96
    rollout_timeout: PositiveFloat = 600.0
    rollout_max_retries: NonNegativeInt = 3
    max_failed_fraction: Share = 0.5
    max_steps_off_policy: NonNegativeInt = 3
    max_group_replacements: NonNegativeInt = 0
    rollout_server_host: str = "127.0.0.1"
    rollout_server_port: Annotated[int, Field(ge=0, le=65535)] = 0
    rollout_server_url: str | None = None

    val_every: NonNegativeInt = 10
    max_eval_tasks: PositiveInt | None = None
    eval_group_size: PositiveInt = 1
    pass_k_values: Annotated[list[PositiveInt], BeforeValidator(_as_list)] = [1, 2, 4, 8, 16, 32]
    success_threshold: float = 1.0
    save_every: PositiveInt = 1
    mlflow_experiment: str | None = "mtrl"
    traces_per_step: NonNegativeInt = 8
    prefill_price_per_million: NonNegativeFloat | None = None
    cached_price_per_million: NonNegativeFloat | None = None
    sample_price_per_million: NonNegativeFloat | None = None
    train_price_per_million: NonNegativeFloat | None = None

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.sampling_max_tokens, self.temperature, self.sampling_top_p)

    def updated(self, **overrides: Any) -> "Recipe":
        return _validate(dict(self) | _anchor(overrides, Path.cwd()), "")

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
    keys = _parse_yaml(read_text(path, limit=MEGABYTE), str(path))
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
    return Recipe().plain() | {key: value for key, value in plain.items() if key not in unset}


def parse_overrides(arguments: tuple[str, ...] | list[str]) -> dict[str, Any]:
    """The command line's `key=value` pairs. Each key's type then decides how its text is read."""
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise UserError(f"'{argument}' should be written as key=value.")
        structured = text in ("", "null") or text[0] in "[{"
        overrides[key] = _parse_yaml(text, key) if structured else text
    return overrides


class _Loader(yaml.SafeLoader):
    """Refuses what plain YAML gets silently wrong, or what can blow up."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(None, None, "aliases are not supported", self.get_mark())
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{where}, line {line}: {error.problem}.") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{where}: not valid YAML: {error}") from error


def _validate(keys: dict[str, Any], where: str) -> Recipe:
    if isinstance(version := keys.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(f"{where}format_version {version} needs a newer mtrl_jax. Upgrade it.")
    if version == 1:
        keys = VERSION_1_DEFAULTS | keys | {"format_version": FORMAT_VERSION}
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

    return {key: absolute(value) if key in _PATH_KEYS else value for key, value in keys.items()}


def _is_unrelated_folder(path: Path, written: str) -> bool:
    markers = ("sop.txt", "config.json", "recipe.yaml")
    return written.isidentifier() and not any((path / name).exists() for name in markers)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, str):
        return hide_secrets(value) if "://" in value else value
    return value if isinstance(value, int | float | None) else reference_to(value) or PYTHON_OBJECT
