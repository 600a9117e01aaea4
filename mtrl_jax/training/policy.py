"""A model ready to use: its shape and chat format, its weights, and a sampler for it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mtrl_jax.chat.format import ChatFormat
from mtrl_jax.diagnostics.metrics import best_step
from mtrl_jax.errors import UserError
from mtrl_jax.model import runtime
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.hub import find_model
from mtrl_jax.model.huggingface import load_config, load_params
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import Weights, initial_weights, split_trainable
from mtrl_jax.recipe import SCRATCH, Recipe
from mtrl_jax.records import Metrics
from mtrl_jax.rollouts.responders import ModelResponder
from mtrl_jax.runs.checkpoints import Checkpoints
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.sampling.sampler import Sampler
from mtrl_jax.training.learner import Learner

DEFAULT_WINDOW = 32_768
MAX_DEFAULT_CACHE_TOKENS = 262_144
CPU_CACHE_BYTES = 512 << 20
REMAT_ABOVE_BYTES = 2 << 30


@dataclass(frozen=True)
class Model:
    folder: Path
    revision: str | None
    config: ModelConfig
    chat: ChatFormat
    window: int
    cache_tokens: int
    placement: Placement

    @classmethod
    def open(cls, recipe: Recipe, run: RunFolder | None = None) -> "Model":
        """Reads no weights and compiles nothing."""
        if not (name := recipe.model_name_or_path):
            raise UserError("Set model_name_or_path to a folder or a Hugging Face Hub name.")
        runtime.prepare()
        in_run = run is not None and name == SCRATCH
        folder, revision = (
            (run.base, None) if run and in_run else find_model(name, recipe.model_revision)
        )
        config, chat = (
            load_config(folder),
            ChatFormat.load(folder, bool(run and run.began_in_format_1)),
        )
        if chat.token_count > config.vocab_size:
            raise UserError(
                f"{folder}: the tokenizer has {chat.token_count} tokens, and the model only "
                f"{config.vocab_size}."
            )
        window = recipe.max_sequence_length or min(config.window, DEFAULT_WINDOW)
        if window > config.window:
            raise UserError(f"max_sequence_length={window}, but {name} holds only {config.window}.")
        activations = (
            4
            * recipe.micro_batch_tokens
            * config.layers
            * (8 * config.width + 3 * config.mlp_width)
        )
        config = replace(
            config,
            token_count=chat.token_count,
            dtype=runtime.fastest_dtype()
            if recipe.compute_dtype == "auto"
            else recipe.compute_dtype,
            lora_rank=recipe.lora_rank,
            lora_alpha=recipe.lora_alpha,
            remat=activations > REMAT_ABOVE_BYTES,
        )
        cache_tokens = recipe.kv_cache_tokens or max(window, _affordable_cache_tokens(config))
        if cache_tokens < window:
            raise UserError(f"kv_cache_tokens should be at least max_sequence_length ({window}).")
        placement = Placement.local(sharded=recipe.parallelism == "sharded")
        return cls(folder, revision, config, chat, window, cache_tokens, placement)

    def load_weights(self, seed: int = 0) -> Weights:
        """The base model, with a new adapter that changes nothing yet."""
        weights = {
            "params": load_params(
                self.folder, self.config, self.placement, frozen=self.config.lora_rank > 0
            )
        }
        if self.config.lora_rank:
            weights["lora"] = self.placement.jit(_new_adapter, self.config)(np.uint32(seed))
        return weights

    @contextmanager
    def sampling(
        self, weights: Weights, version: int = 0
    ) -> Iterator[tuple[ModelResponder, Sampler]]:
        sampler = Sampler(self.config, self.chat.stop_ids, self.cache_tokens, self.placement)
        with closing(sampler):
            sampler.start(weights, version)
            yield ModelResponder(self.chat, sampler, self.window), sampler


@dataclass
class PolicySource:
    """The policy that a job is asked to use: a base model, or a step of a run."""

    name: str
    recipe: Recipe
    model: Model
    run: RunFolder | None = None
    steps: Sequence[int] = (0,)
    """The step to use, then those to fall back on if it is damaged."""

    @classmethod
    def open(
        cls,
        model: str | None,
        run: str | Path | None,
        checkpoint: int | str | None,
        keys: dict[str, Any],
    ) -> "PolicySource":
        if bool(model) == bool(run):
            raise UserError("Give either a model or a run.")
        if not run:
            if checkpoint not in (None, "last"):
                raise UserError("--checkpoint needs --run.")
            recipe = Recipe().updated(**keys | {"model_name_or_path": model, "lora_rank": 0})
            opened = Model.open(recipe)
            return cls(str(model), settle_answer_format(recipe, opened), opened)
        folder = RunFolder(run)
        saved, steps = folder.recipe(), choose_steps(folder, checkpoint)
        recipe = saved.updated(**keys)
        for key in ("lora_rank", "lora_alpha"):
            if getattr(recipe, key) != getattr(saved, key):
                raise UserError(f"{folder.path} was trained with {key}={getattr(saved, key)}.")
        if recipe.answer_format == "auto":
            recipe = recipe.updated(answer_format=saved.answer_format)
        return cls(folder.path.name, recipe, Model.open(recipe, folder), folder, steps)

    @property
    def step(self) -> int:
        return self.steps[0]

    @property
    def title(self) -> str:
        if not self.run:
            return self.name
        is_best = self.step == best_step(
            known_metrics(self.run), Checkpoints(self.run.path).steps()
        )
        return f"{self.name}, step {self.step}" + " (its best on validation)" * is_best

    def weights(self) -> Weights:
        if self.run:
            trainable, frozen = split_trainable(self.model.load_weights())
            step, state = Checkpoints(self.run.path).restore_first(
                self.steps, logging.getLogger(__name__).warning, weights=trainable
            )
            self.steps = [step]
            return state["weights"] | frozen
        return {
            "params": load_params(
                self.model.folder, self.model.config, self.model.placement, frozen=True
            )
        }


def settle_answer_format(recipe: Recipe, model: Model | None) -> Recipe:
    """The recipe with `auto` decided. `model` is None for one that is yet to be made."""
    if recipe.answer_format != "auto":
        return recipe
    if recipe.warm_start_from:
        taught = RunFolder(recipe.warm_start_from).recipe().answer_format
        return recipe.updated(answer_format=taught)
    by_tool = model and model.chat.knows_tools and not recipe.agent
    return recipe.updated(answer_format="tool" if by_tool else "tags")


def restore_weights(run: RunFolder, step: int, weights: Weights) -> Weights:
    trainable, frozen = split_trainable(weights)
    return Checkpoints(run.path).restore(step, weights=trainable)["weights"] | frozen


def restore_learner(learner: Learner, checkpoints: Checkpoints, say: Callable[[str], None]) -> int:
    """From the newest checkpoint that is sound. Returns its step."""
    step, state = checkpoints.restore_first(
        checkpoints.steps()[::-1], say, weights=learner.trainable, optimizer=learner.optimizer_state
    )
    learner.trainable, learner.optimizer_state = state["weights"], state["optimizer"]
    return step


def known_metrics(run: RunFolder) -> list[Metrics]:
    """The metrics file's rows, and where it has lost one, the copy in that step's checkpoint."""
    checkpoints = Checkpoints(run.path)
    copies = filter(None, (checkpoints.progress(s).get("metrics") for s in checkpoints.steps()))
    by_step = {row["step"]: row for row in (*copies, *run.metrics())}
    return [by_step[step] for step in sorted(by_step)]


def choose_steps(run: RunFolder, wanted: int | str | None) -> list[int]:
    """The step that is `wanted`, then those that may stand in for it.

    None is the best, or the last where nothing after step 0 was validated.
    """
    if not (steps := Checkpoints(run.path).steps()[::-1]):
        raise UserError(f"{run.path} has no checkpoint yet.")
    rows = known_metrics(run)
    best = best_step(rows, steps)
    if wanted == "last" or (wanted is None and best_step(rows, set(steps) - {0}) is None):
        return steps
    if wanted in ("best", None) and best is not None:
        return [best, *(step for step in steps if step != best)]
    if str(wanted) in map(str, steps):
        return [int(str(wanted))]
    raise UserError(f"{run.path} has no checkpoint '{wanted}'. It has steps {steps[::-1]}.")


def _new_adapter(config: ModelConfig, seed: jax.Array) -> Weights:
    return initial_weights(config, jax.random.key(seed))["lora"]


def _affordable_cache_tokens(config: ModelConfig) -> int:
    memory = jax.local_devices()[0].memory_stats() or {}
    budget = memory["bytes_limit"] // 5 if "bytes_limit" in memory else CPU_CACHE_BYTES
    per_token = 2 * config.layers * config.kv_heads * config.head_size
    limit = MAX_DEFAULT_CACHE_TOKENS if "bytes_limit" in memory else MAX_DEFAULT_CACHE_TOKENS // 8
    return min(budget // (per_token * (2 if config.dtype == "bfloat16" else 4)), limit)
