"""The recipe's keys, in the small records that each layer takes. docs/reference.md describes them.

What else is true of a key stands beside its type, as traits.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from mtrl_jax.records import Sampling

EPISODES_PER_COPY, MOST_EPISODES_PER_COPY = 96, 256


class Trait(Enum):
    PATH = auto()
    """It may name a file or a folder."""
    RESUMABLE = auto()
    """A resume may change it."""
    SHAPE = auto()
    """Weights fit only a model with the same value."""
    START = auto()
    """The weights of step 0 depend on it, so runs that differ in it share no warm start."""
    OF_JOB = auto()
    """A run's value does not carry over to a job that plays its policy."""
    OF_TASKS = auto()
    """A run's value carries over only to the tasks that it was trained on."""


PATH, RESUMABLE, SHAPE, START, OF_JOB, OF_TASKS = Trait


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int) else value


Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Price = Annotated[NonNegativeFloat | None, RESUMABLE]
Code = str | Callable[..., Any]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )

    seed: Annotated[int, Field(ge=0, lt=2**32), START] = 0

    @classmethod
    def keys_with(cls, trait: Trait) -> list[str]:
        return [key for key, field in cls.model_fields.items() if trait in field.metadata]


class ModelSettings(Settings):
    model_name_or_path: Annotated[str | None, PATH, SHAPE, START] = None
    model_revision: Annotated[str | None, START] = None
    chat_template_kwargs: Annotated[dict[str, JsonValue], START] = {}
    lora_rank: Annotated[NonNegativeInt, SHAPE, START] = 32
    lora_alpha: Annotated[PositiveFloat, SHAPE, START] = 64
    compute_dtype: Annotated[Literal["auto", "float32", "bfloat16"], START] = "auto"
    parallelism: Annotated[Literal["data", "sharded"], RESUMABLE] = "data"
    max_sequence_length: PositiveInt | None = None
    kv_cache_tokens: Annotated[PositiveInt | None, RESUMABLE] = None
    micro_batch_tokens: Annotated[int, Field(ge=64, multiple_of=64), RESUMABLE] = 1024
    draft_tokens: Annotated[int, Field(ge=0, le=64), RESUMABLE] = 16
    kernels: Annotated[Literal["auto", "xla"], RESUMABLE] = "auto"
    sampling_ignore_eos: bool = False


class TaskSettings(Settings):
    env: Annotated[Any, PATH, START] = None
    dataset: Annotated[str | None, PATH, START, OF_JOB] = None
    validation_dataset: Annotated[str | None, PATH, START, OF_JOB] = None
    reward: Annotated[Code | None, PATH, OF_TASKS] = None
    scorer: Annotated[Code | None, PATH, OF_TASKS] = None
    answer_format: Annotated[Literal["auto", "tool", "tags"], START] = "auto"
    replay_file: Annotated[str | None, PATH, START, OF_TASKS] = None
    warm_start_tool_order: Annotated[Names, START, OF_TASKS] = []
    task_order: Annotated[Literal["stratified", "shuffled"], START] = "stratified"
    split_seed: Annotated[NonNegativeInt, START] = 0
    split_method: Annotated[Literal["hash", "rank"], START] = "hash"
    val_fraction: Annotated[Share, START] = 0.15
    test_fraction: Annotated[Share, START] = 0.15
    has_training_permission: bool = False
    accepted_findings: Annotated[Names, RESUMABLE] = []


class WarmStartSettings(Settings):
    warm_start_from: Annotated[str | None, PATH, START] = None
    warm_start_demonstrations: Annotated[NonNegativeInt, START] = 0
    warm_start_policy: Annotated[Code | None, PATH, START] = None
    warm_start_file: Annotated[str | None, PATH, START] = None
    warm_start_epochs: Annotated[PositiveInt, START] = 1
    warm_start_batch_size: Annotated[PositiveInt, START] = 8
    warm_start_learning_rate: Annotated[PositiveFloat, START] = 1e-3


class ScheduleSettings(Settings):
    global_batch_size: PositiveInt = 128
    group_size: PositiveInt = 8
    max_epochs: Annotated[PositiveInt, RESUMABLE] = 1
    max_steps: Annotated[NonNegativeInt, RESUMABLE] = 50
    max_steps_without_signal: Annotated[NonNegativeInt, RESUMABLE] = 3
    max_steps_off_policy: NonNegativeInt = 3
    max_group_replacements: NonNegativeInt = 0
    max_wasted_calls: NonNegativeInt | None = None


class BatchSettings(Settings):
    advantage_method: Annotated[Code, PATH] = "group_based"
    advantage_normalization: bool = True
    gamma: Share = 1.0
    loss_aggregation: Literal["token_mean", "episode_mean", "token_sum"] = "token_mean"
    loss_columns: Annotated[Code | None, PATH] = None
    exploration_target: float | None = None


class LossSettings(Settings):
    loss_fn: Annotated[Code, PATH] = "ppo"
    clip_low_threshold: Share | None = None
    clip_high_threshold: Annotated[float, Field(ge=1)] | None = None
    kl_coef: NonNegativeFloat = 0.0
    entropy_coef: NonNegativeFloat = 0.0
    exploration_coef: NonNegativeFloat = 0.0
    teacher: Annotated[str | None, PATH, OF_JOB] = None
    distill_coef: PositiveFloat = 1.0


class OptimizerSettings(Settings):
    learning_rate: NonNegativeFloat = 4e-5
    learning_rate_schedule: Annotated[Code, PATH] = "constant"
    warmup_steps: NonNegativeInt = 0
    updates_per_batch: PositiveInt = 1
    max_update_kl: NonNegativeFloat = 0.01
    adam_beta1: Annotated[Beta, START] = 0.9
    adam_beta2: Annotated[Beta, START] = 0.95
    adam_eps: Annotated[PositiveFloat, START] = 1e-8
    adam_weight_decay: Annotated[NonNegativeFloat, START] = 0.0
    adam_grad_clip_norm: Annotated[NonNegativeFloat, START] = 1.0


class RolloutSettings(Settings):
    agent: Annotated[Code | list[str] | None, PATH, RESUMABLE, START, OF_JOB] = None
    temperature: NonNegativeFloat = 1.0
    sampling_top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    sampling_max_tokens: PositiveInt = 4096
    max_turns: PositiveInt = 30
    max_failed_fraction: Annotated[Share, RESUMABLE] = 0.5
    rollout_max_concurrency: Annotated[PositiveInt | None, RESUMABLE] = None
    rollout_timeout: Annotated[PositiveFloat, RESUMABLE] = 600.0
    rollout_max_retries: Annotated[NonNegativeInt, RESUMABLE] = 3
    rollout_server_host: Annotated[str, RESUMABLE] = "127.0.0.1"
    rollout_server_port: Annotated[int, Field(ge=0, le=65535), RESUMABLE] = 0
    rollout_server_url: Annotated[str | None, RESUMABLE] = None
    sampler_url: Annotated[Names, BeforeValidator(lambda urls: urls or []), RESUMABLE, OF_JOB] = []
    sampler_adapter_dir: Annotated[str | None, RESUMABLE, OF_JOB] = None

    @property
    def agent_urls(self) -> list[str]:
        if isinstance(self.agent, str):
            return self.agent.split(",") if "://" in self.agent else []
        return self.agent if isinstance(self.agent, list) else []

    def concurrency(self, copies: int = 1, step_rollouts: int = 0) -> int:
        """How many episodes may be open, where this many copies of the model sample."""
        # Each open episode may hold a sandbox, so a large step does not open all at once.
        for_a_step = min(step_rollouts, MOST_EPISODES_PER_COPY * copies)
        return self.rollout_max_concurrency or max(EPISODES_PER_COPY * copies, for_a_step)

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.sampling_max_tokens, self.temperature, self.sampling_top_p)


class ValidationSettings(Settings):
    val_every: Annotated[NonNegativeInt, RESUMABLE] = 10
    max_eval_tasks: Annotated[PositiveInt | None, OF_JOB] = None
    eval_group_size: PositiveInt = 1
    pass_k_values: Annotated[list[PositiveInt], BeforeValidator(_as_list)] = [1, 2, 4, 8, 16, 32]
    success_threshold: float = 1.0


class LoggingSettings(Settings):
    save_every: Annotated[PositiveInt, RESUMABLE] = 1
    mlflow_experiment: Annotated[str | None, RESUMABLE] = "mtrl"
    traces_per_step: Annotated[NonNegativeInt, RESUMABLE] = 8
    prefill_price_per_million: Price = None
    cached_price_per_million: Price = None
    sample_price_per_million: Price = None
    train_price_per_million: Price = None
