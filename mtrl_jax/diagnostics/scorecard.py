"""An evaluation's figures. Intervals count tasks: rollouts of one task are not independent."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mtrl_jax.diagnostics import metrics
from mtrl_jax.records import Episode, Group
from mtrl_jax.runs.success import (
    TaskKey,
    interval,
    measure_success,
    missing_tasks,
    scored_attempts,
)
from mtrl_jax.settings import ValidationSettings


def scorecard(settings: ValidationSettings, groups: Sequence[Group]) -> dict[str, Any]:
    episodes = metrics.flatten(groups)
    judged = [episode for episode in episodes if episode.counts]
    measured, outcomes = metrics.episode_metrics(episodes), _outcomes(settings, groups)
    scores = [episode.score for episode in judged if episode.score]
    fields = defaultdict(list)
    for name, right in (item for score in scores for item in score.fields.items()):
        fields[name].append(right)
    passes = metrics.pass_rates(outcomes, settings.pass_k_values)
    success = measure_success(groups)
    independent = {
        "success_rate": success and success.rate,
        "success_interval": success and success.interval,
        "field_accuracy": measured.get("field_accuracy"),
        "tsr": success and success.rate,
        "c_tsr": success and metrics.mean(score.success for score in scores if score.completed),
    }
    return {
        "tasks": len(groups),
        "rollouts": len(episodes),
        "failed_rollouts": sum(_has_failed(episode) for episode in episodes),
        "left_out_rollouts": len(episodes) - len(judged),
        "crashed_rollouts": sum(episode.ending == "crashed" for episode in episodes),
        "scorer_failures": sum(e.blame == "code" and bool(e.reward) for e in episodes),
        "retried_attempts": sum(len(episode.retried) for episode in episodes),
        "first_failure": next((episode.error for episode in episodes if episode.error), None),
        **independent,
        "scored_tasks": success.tasks if success else 0,
        "missing_tasks": missing_tasks(groups),
        "fields": {name: metrics.mean(right) for name, right in fields.items()},
        "completion_rate": measured["completion_rate"],
        "ecr": measured["completion_rate"],
        "reward_mean": measured["reward/mean"] if any(e.reward for e in judged) else None,
        **{name: {str(k): rate for k, rate in by_k.items()} for name, by_k in passes.items()},
        "turns": _under("turns/", measured),
        "tokens": _under("tokens/", measured),
        "tool_calls": _under("tool_calls/", measured),
        "tool_error_frac": measured["tool_error_frac"],
        "reward_components": _under("reward_components/", measured),
        "envs": _under("env/", measured),
        "budget_exhausted": {
            budget: measured[f"{budget}_frac"]
            for budget in ("token_cap", "turn_cap", "context_full")
        },
    }


def compare(
    settings: ValidationSettings, before: Sequence[Group], after: Sequence[Group]
) -> dict[str, Any]:
    """The change in success, task by task."""
    old, new = (_rates(settings, groups) for groups in (before, after))
    changes = [new[task] - old[task] for task in new if task in old]
    return {
        "tasks": len(changes),
        "difference": metrics.mean(changes),
        "interval": change_interval(changes),
        "better": sum(change > 0 for change in changes),
        "worse": sum(change < 0 for change in changes),
    }


def change_interval(changes: Sequence[float]) -> list[float]:
    """95% bounds on the mean change, from those on gains and on losses (Zou and Donner 2008)."""
    if not (tasks := len(changes)):
        return [-1, 1]
    gain, loss = (sum(max(sign * change, 0) for change in changes) / tasks for sign in (1, -1))
    # A task that gains cannot lose, so the two shares move against each other.
    correlation = math.sqrt(gain * loss / ((1 - gain) * (1 - loss))) if gain * loss else 0

    def margin(of_gain: float, of_loss: float) -> float:
        one, other = abs(of_gain - gain), abs(of_loss - loss)
        return math.sqrt(one**2 + other**2 + 2 * correlation * one * other)

    gains, losses = interval(gain * tasks, tasks), interval(loss * tasks, tasks)
    return [gain - loss - margin(gains[0], losses[1]), gain - loss + margin(gains[1], losses[0])]


def _has_failed(episode: Episode) -> bool:
    return episode.ending in ("failed", "timed_out") or not (episode.reward or episode.score)


def _outcomes(settings: ValidationSettings, groups: Sequence[Group]) -> list[list[bool]]:
    """By the independent score. Only where nothing has one, by `success_threshold`."""
    if measure_success(groups):
        return list(map(scored_attempts, groups))
    return [[metrics.succeeded(settings, e) for e in group if e.counts] for group in groups]


def _rates(settings: ValidationSettings, groups: Sequence[Group]) -> dict[TaskKey, float]:
    attempts: dict[TaskKey, list[bool]] = defaultdict(list)
    for group, tried in zip(groups, _outcomes(settings, groups), strict=True):
        attempts[group[0].task.env, group[0].task.id] += tried
    return {task: metrics.mean(tried) for task, tried in attempts.items() if tried}


def _under(prefix: str, measured: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): v for name, v in measured.items() if name.startswith(prefix)}
