"""Everything that can be wrong with a training job's input, found before anything is compiled."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from mtrl_jax.algorithms.advantages import NEED_GROUPS, compute_advantages, find_estimator
from mtrl_jax.algorithms.losses import Objective, clip_bounds, find_loss, token_losses
from mtrl_jax.diagnostics.audit.data import leaks
from mtrl_jax.diagnostics.audit.reward import scorer_findings
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import UserError, describe
from mtrl_jax.io.display import Display
from mtrl_jax.jobs.idle_keys import refuse_idle_keys
from mtrl_jax.recipe import PYTHON_OBJECT, SCRATCH, Recipe, with_current_defaults
from mtrl_jax.records import Finding
from mtrl_jax.rollouts.collector import find_agent
from mtrl_jax.rollouts.runner import Agent
from mtrl_jax.runs.checkpoints import Checkpoints
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.training import held_out, scratch, warm_start
from mtrl_jax.training.conversation_files import Conversation
from mtrl_jax.training.demonstrations import gather_demonstrations, opening
from mtrl_jax.training.policy import Model, choose_steps, settle_answer_format

RESUME_MAY_CHANGE = (
    *("max_steps", "max_epochs", "val_every", "save_every", "agent", "max_failed_fraction"),
    *("rollout_", "kv_cache_tokens", "parallelism", "micro_batch_tokens"),
    *("max_steps_without_signal", "accepted_findings", "mlflow_experiment", "traces_per_step"),
    *("prefill_price", "cached_price", "sample_price", "train_price"),
)
"""Keys, or their beginnings."""


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    mixture: Mixture
    agent: Agent
    objective: Objective
    model: Model
    demonstrations: list[warm_start.Demonstration]
    task_record: held_out.Record
    findings: list[Finding]
    """What stays true of the run, whatever its metrics."""


def resumed_recipe(
    run: RunFolder, source: Recipe, is_built_in: bool, overrides: dict[str, Any]
) -> Recipe:
    """The run's own recipe, with what this command changes: overrides, and edits to the file.

    What an upgrade changed, in a default or in a built-in recipe, is no edit.
    """
    saved, noted = run.recipe(), run.notes().get("source_recipe")
    first_source = with_current_defaults(noted) if noted and not is_built_in else source.plain()
    edits = {
        key: getattr(source, key)
        for key, value in source.plain().items()
        if value != first_source[key] or getattr(source, key) != value  # code, or a secret
    }
    recipe = saved.updated(**edits | overrides)
    if not re.fullmatch("[0-9a-f]{40}", recipe.model_revision or ""):
        recipe = recipe.updated(model_revision=saved.model_revision)  # the branch may have moved
    if recipe.answer_format == "auto":
        recipe = recipe.updated(answer_format=saved.answer_format)
    before = saved.plain()
    for key, value in recipe.plain().items():
        if getattr(recipe, key) == PYTHON_OBJECT:
            raise UserError(f"This run's {key} was passed from Python. Pass it again to resume.")
        if before[key] not in (value, PYTHON_OBJECT) and not key.startswith(RESUME_MAY_CHANGE):
            raise UserError(
                f"{run.path} was trained with {key}={before[key]}, so it cannot resume with "
                f"{key}={value}. Start a new run with another --out."
            )
    return recipe


def plan_training(recipe: Recipe, run: RunFolder, display: Display) -> Plan:
    is_warm = bool(Checkpoints(run.path).steps())
    objective = _check_algorithm(recipe)
    mixture = Mixture.of_prompts(recipe)
    teaching = mixture if not recipe.dataset else Mixture.of_env(recipe) if recipe.env else None
    for checked in dict.fromkeys(filter(None, (mixture, teaching))):
        _check_data(recipe, checked, display, is_new=not is_warm)
    if not is_warm:
        refuse_idle_keys(recipe, mixture)
    findings = [f for part in mixture.parts.values() for f in scorer_findings(part)]
    for finding in findings:
        display.finding(finding)
    record = _earlier_record(recipe, run, mixture, is_warm, display)
    agent = find_agent(recipe, mixture)
    if not any(part.score for part in mixture.parts.values()):
        display.say("No val/success_rate: the tasks have no labels, and the recipe no scorer.")
    if not mixture.tasks("val"):
        display.say("No validation: no task is held out. Raise val_fraction or add tasks.")

    is_scratch = recipe.model_name_or_path == SCRATCH
    model = None if is_scratch else Model.open(recipe, run)
    recipe = settle_answer_format(recipe, model)
    (teaching or mixture).ask_by(recipe.answer_format)  # a dataset's prompts have no labels
    needs_warm_start = not recipe.warm_start_from and not is_warm
    conversations = gather_demonstrations(recipe, teaching) if needs_warm_start else []
    if conversations and (recipe.warm_start_file or teaching is not mixture):
        taught = held_out.prompts_of(conversations)
        record["taught"] = record.get("taught", []) + taught
        _say_dropped(held_out.keep_apart(mixture, {"taught": taught}, False), display)
    record = held_out.merged(record, held_out.record_of(mixture))
    # An agent of the user's writes its own prompts.
    by_length = sorted(mixture.tasks("all"), key=lambda task: len(task.prompt))
    longest = list({task.env: task for task in by_length}.values())
    openings = [] if recipe.agent else opening(recipe, mixture, longest)
    if recipe.warm_start_from and not is_warm:
        _check_lender(recipe, run)
    if is_scratch and not run.base.exists():
        scratch.create_model(run.base, conversations or openings, recipe.seed)
    model = model or Model.open(recipe, run)
    for conversation, task in zip(openings, longest, strict=False):
        _check_fit(model, conversation, task.id)
    recipe = recipe.updated(model_revision=model.revision)
    demonstrations = warm_start.tokenize(model, conversations)
    return Plan(recipe, mixture, agent, objective, model, demonstrations, record, findings)


def _earlier_record(
    recipe: Recipe, run: RunFolder, mixture: Mixture, resumes: bool, display: Display
) -> held_out.Record:
    """What the weights have seen so far, which is also taken out of the held-out tasks."""
    if not resumes and not recipe.warm_start_from:
        return {}
    earlier = run if resumes else RunFolder(str(recipe.warm_start_from))
    theirs = earlier.recipe()
    if not resumes and not (theirs.warm_start_demonstrations or theirs.warm_start_from):
        record = {"taught": earlier.task_record().get("taught", [])}  # its step 0 saw no task
    else:
        record = held_out.stored_record(earlier, recipe, mixture)
    # Validating on a task teaches step 0 nothing.
    seen = record if resumes or held_out.splits_alike(theirs, recipe) else record | {"val": []}
    _say_dropped(held_out.keep_apart(mixture, seen, held_out.splits_alike(theirs, recipe)), display)
    return record


def _say_dropped(count: int, display: Display) -> None:
    if count:
        display.say(f"{count} val and test tasks are left out, since the weights have seen them.")


def _check_algorithm(recipe: Recipe) -> Objective:
    if recipe.sampling_top_p < 1:
        raise UserError(
            "Training needs sampling_top_p=1: cutting off the tail biases the gradient."
        )
    if recipe.temperature == 0:
        raise UserError(
            "Training needs a temperature above 0, or a group's rollouts are all alike."
        )
    if recipe.group_size == 1 and recipe.advantage_method in NEED_GROUPS:
        raise UserError(
            f"advantage_method={recipe.advantage_method} compares a task's rollouts, so it needs "
            "a group_size of 2 or more."
        )
    estimator, loss = find_estimator(recipe.advantage_method), find_loss(recipe.loss_fn)
    bounds = clip_bounds(loss, recipe.clip_low_threshold, recipe.clip_high_threshold)
    ones = np.ones((2, recipe.group_size, 3), np.int32)
    trials = {
        "loss_fn": lambda: _try_loss(partial(token_losses, loss, **bounds)),
        "advantage_method": lambda: compute_advantages(estimator, ones, ones),
    }
    for key, trial in trials.items():
        try:
            if callable(code := getattr(recipe, key)) or ":" in code:
                trial()
        except Exception as error:
            raise UserError(f"{key} fails on a trial batch. {describe(error)}") from error
    coefficients = {k: getattr(recipe, k) for k in ("kl_coef", "entropy_coef", "exploration_coef")}
    return Objective(False, loss, **bounds, **coefficients)


def _try_loss(losses: Callable[..., jax.Array]) -> None:
    """The learner passes the tokens of many episodes as one flat list, in any order."""
    values = np.random.default_rng(0).uniform(-1, 0, (3, 12)).astype(np.float32)
    values[1] = values[0] + values[1] / 10
    values[2] *= np.resize([1, -1], 12)
    together = jax.jit(losses)(*values)
    if not np.allclose(together, jax.jit(jax.vmap(losses))(*values[..., None])[:, 0], atol=1e-5):
        raise ValueError(
            "A token's loss depends on other tokens, but it is given those of many episodes at "
            "once. Make it elementwise, and set loss_aggregation for the mean."
        )


def _check_data(recipe: Recipe, mixture: Mixture, display: Display, is_new: bool) -> None:
    findings = [finding for part in mixture.parts.values() for finding in part.findings]
    for finding in [*findings, *(leaks(mixture) if is_new else ())]:
        if finding.code == "training_restricted" and not recipe.has_training_permission:
            raise UserError(finding.message)
        if finding.level == "error" and is_new and finding.code not in recipe.accepted_findings:
            way_out = f"If that is meant, set accepted_findings={finding.code}."
            raise UserError(f"{finding.message} {way_out}")
        display.finding(finding)
    mixture.require_training_tasks()


def _check_lender(recipe: Recipe, run: RunFolder) -> None:
    lender = RunFolder(str(recipe.warm_start_from))
    theirs = lender.recipe()
    choose_steps(lender, 0)
    for key in ("model_name_or_path", "lora_rank", "lora_alpha"):
        if getattr(theirs, key) != getattr(recipe, key):
            raise UserError(f"warm_start_from: {lender.path} has {key}={getattr(theirs, key)}.")
    if lender.base.exists() and run.is_writer:
        shutil.copytree(lender.base, run.base, dirs_exist_ok=True)


def _check_fit(model: Model, conversation: Conversation, task_id: str) -> None:
    if (length := len(model.chat.encode_prompt(*conversation))) >= model.window:
        raise UserError(
            f"The prompt of task {task_id} has {length} tokens, and max_sequence_length is "
            f"{model.window}. Raise it, or use a model with a longer window."
        )
