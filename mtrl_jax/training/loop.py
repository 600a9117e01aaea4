"""The RL loop of `train`. examples/own_loop.py is the same loop without the bookkeeping."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from mtrl_jax.algorithms.optimizer import learning_rates
from mtrl_jax.diagnostics import metrics
from mtrl_jax.diagnostics.alarms import History
from mtrl_jax.errors import RunError
from mtrl_jax.model import hosts
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Group, Metrics
from mtrl_jax.rollouts.collector import Collector, require_verdicts
from mtrl_jax.rollouts.runner import EpisodeRunner
from mtrl_jax.runs.episodes import as_entries, from_entries
from mtrl_jax.runs.success import missing_task_findings
from mtrl_jax.training.batches import build_batch, distill
from mtrl_jax.training.collecting import collecting
from mtrl_jax.training.journal import Journal, timed
from mtrl_jax.training.learner import Learner
from mtrl_jax.training.plan import Plan
from mtrl_jax.training.policy import Policy
from mtrl_jax.training.scheduler import Schedule, Scheduler

MAX_SKIPPED_IN_A_ROW = 3
OnStep = Callable[[Metrics], Any]
"""Is given each step's metrics. If it returns True, the run ends there."""


def reinforce(
    plan: Plan, learner: Learner, done: int, journal: Journal, on_step: OnStep | None
) -> None:
    """The steps after `done`. Step 0 only validates."""
    recipe, schedule = plan.recipe, _schedule(plan, done, journal)
    if done >= (last_step := schedule.last_step):
        if plan.mixture.tasks("val") and journal.lacks_last_validation:
            with _collector(plan, learner, journal) as collector:
                journal.conclude(_validate(collector, learner.policy, journal, done))
        return
    rate_at = learning_rates(recipe, last_step)
    teacher = plan.teacher.load() if plan.teacher else None
    with _collector(plan, learner, journal) as collector, journal.display.bar("RL", last_step):
        scheduler = Scheduler(collector, schedule, hosts.share())
        if done > 0:
            # Drafts change rounding, so an exact resume needs those of the run that it resumes.
            collector.examples = journal.folder.episodes("train", done)
            collector.publish(learner.policy)
        for step in range(done + 1, last_step + 1):
            row, started = dict[str, Any](step=step), time.monotonic()
            if step:
                counts_before = collector.sampler_counts
                with timed(row, "rollout"):
                    collector.examples = groups = _from_all_hosts(scheduler.batch(step))
                if (counts := collector.sampler_counts - counts_before)["passes"]:
                    row["rollout/tokens_per_pass"] = counts["sampled"] / counts["passes"]
                _keep(journal, "train", step, groups)
                if not recipe.lora_rank:
                    journal.wait_for_checkpoint()  # this update overwrites the optimizer's state
                with timed(row, "policy_update"):
                    row |= _learn(plan, learner, teacher, groups, rate_at(step))
                _require_finite([*journal.rows, row])
                row |= schedule.metrics(step, len(groups))
                journal.hold(row, learner, schedule.drawn_by(step))
                collector.publish(learner.policy)

            is_last = step == last_step or History(recipe, [*journal.rows, row]).stuck
            if validates := is_last or _is_due(recipe, step):
                row |= _validate(collector, learner.policy, journal, step)
            if step:
                row |= journal.meter(collector.usage, row["usage/train_tokens"])
            journal.record(row, learner, schedule.drawn_by(step), validates, started)
            journal.announce(last_step)

            if on_step:
                journal.flush()  # it may open the run's folder
            if _asks_to_stop(on_step, row) or History(recipe, journal.rows).stuck:
                if not validates:
                    journal.conclude(_validate(collector, learner.policy, journal, step))
                return


def _learn(
    plan: Plan, learner: Learner, teacher: Policy | None, groups: Sequence[Group], rate: float
) -> Metrics:
    recipe, policy = plan.recipe, learner.policy
    batch = build_batch(groups, policy)
    if teacher:
        batch = distill(batch, policy, teacher, recipe.distill_coef)
    row = metrics.training_metrics(recipe, groups, batch, policy.version)
    update = learner.step(
        batch,
        plan.objective,
        updates=recipe.updates_per_batch,
        scale=rate,
        max_kl=recipe.max_update_kl,
        sampled_by_policy=recipe.temperature > 0 and not recipe.sampler_url,
    )
    if teacher:
        update["teacher_kl"] = -metrics.mean(batch.tokens.columns["teacher_lead"])
    row["usage/train_tokens"] = update.pop("train_tokens")
    return row | metrics.prefixed("training/", update | {"learning_rate": rate})


def _validate(collector: Collector, policy: Policy, journal: Journal, step: int) -> Metrics:
    recipe, row = journal.recipe, Metrics()
    if not (tasks := collector.tasks("val")[: recipe.max_eval_tasks]):
        return row
    played: dict[str, list[Group]] = {}
    with timed(row, "eval"):
        for way, decoding in recipe.decodings.items():
            groups = _from_all_hosts(collector.play(tasks[hosts.share()], *decoding, "val"))
            if played:
                journal.write_episodes(f"val_{way}", step, groups)
            else:
                _keep(journal, "val", step, groups)
                measured = metrics.validation_metrics(recipe, groups)
            played[way] = groups
            for finding in missing_task_findings(groups, f"at step {step} ({way})"):
                journal.display.finding(finding)
            if "success_rate" not in measured:
                break
        else:
            measured |= metrics.success_by_decoding(played)
    # An empty cache makes the next step the same whether or not this one validated.
    collector.publish(policy)
    return row | metrics.prefixed("val/", measured)


def _schedule(plan: Plan, done: int, journal: Journal) -> Schedule:
    epoch, steps = len(plan.mixture.tasks("train")), max(done, 0)
    if (drawn := journal.tasks_drawn(done, epoch)) is None:
        drawn = Schedule(plan.recipe, epoch).drawn_by(steps)
    return Schedule(plan.recipe, epoch, steps, drawn)


@contextmanager
def _collector(plan: Plan, learner: Learner, journal: Journal) -> Iterator[Collector]:
    def show(runner: EpisodeRunner) -> None:
        journal.display.update(note=f"{runner.unfinished} rollouts open")

    recipe, counts = plan.recipe, dict[str, int]()
    options: dict[str, Any] = {"on_tick": show, "in_step": recipe.max_steps_off_policy == 0}
    options["step_rollouts"] = recipe.global_batch_size * recipe.group_size
    try:
        with collecting(learner.policy, recipe, plan.mixture, plan.agent, **options) as collector:
            counts = collector.runner.counts
            yield collector
    finally:
        journal.count_attempts(counts)


def _keep(journal: Journal, kind: str, step: int, groups: Sequence[Group]) -> None:
    journal.keep_episodes(kind, step, groups)
    require_verdicts(journal.recipe, groups, f"step {step} ({kind})")


def _is_due(recipe: Recipe, step: int) -> bool:
    return step == 0 or bool(recipe.val_every and step % recipe.val_every == 0)


def _asks_to_stop(on_step: OnStep | None, row: Metrics) -> bool:
    # Only a truth value counts, since a logger may return anything.
    answer = on_step(dict(row)) if on_step else None
    return any(hosts.gather(isinstance(answer, bool | np.bool_) and bool(answer)))


def _require_finite(rows: Sequence[Metrics]) -> None:
    skipped = [row.get("training/update_skipped") for row in rows[-MAX_SKIPPED_IN_A_ROW:]]
    if len(skipped) == MAX_SKIPPED_IN_A_ROW and all(skipped):
        raise RunError(
            f"{MAX_SKIPPED_IN_A_ROW} updates in a row were not finite, and were not applied."
        )


def _from_all_hosts(groups: list[Group]) -> list[Group]:
    if jax.process_count() == 1:
        return groups
    return [group for share in hosts.gather(as_entries(groups)) for group in from_entries(share)]
