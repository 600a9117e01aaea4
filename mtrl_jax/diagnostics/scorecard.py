"""An evaluation's figures. Intervals count tasks: rollouts of one task are not independent."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from scipy.stats import beta

from mtrl_jax.diagnostics import metrics
from mtrl_jax.records import Episode, Group
from mtrl_jax.settings import ValidationSettings

TAIL = 0.025


def scorecard(settings: ValidationSettings, groups: Sequence[Group]) -> dict[str, Any]:
    episodes = metrics.flatten(groups)
    judged = [episode for episode in episodes if episode.counts]
    measured, outcomes = metrics.episode_metrics(episodes), _outcomes(settings, groups)
    rates = [metrics.mean(tried) for tried in outcomes if tried]
    scores = [episode.score for episode in judged if episode.score]
    fields = defaultdict(list)
    for name, right in (item for score in scores for item in score.fields.items()):
        fields[name].append(right)
    passes = metrics.pass_rates(outcomes, settings.pass_k_values)
    distinct = len({(group[0].task.env, group[0].task.id) for group in groups})
    share = distinct / len(groups)  # copies of a task add no evidence
    independent = {
        "success_rate": metrics.mean(rates),
        "success_interval": [
            # A task that an outage kept from being played could have gone either way.
            interval(sum(rates) * share, distinct)[0],
            interval((sum(rates) + len(groups) - len(rates)) * share, distinct)[1],
        ],
        "field_accuracy": measured.get("field_accuracy"),
        "tsr": metrics.mean(rates),
        "c_tsr": metrics.mean(score.success for score in scores if score.completed),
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
        **(independent if scores else dict.fromkeys(independent)),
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
    by_task = defaultdict(list)
    pairs = zip(_outcomes(settings, before), _outcomes(settings, after), after, strict=True)
    for old, new, (first, *_) in pairs:
        if old and new:
            by_task[first.task.env, first.task.id].append(metrics.mean(new) - metrics.mean(old))
    changes = list(map(metrics.mean, by_task.values()))
    return {
        "tasks": len(changes),
        "difference": metrics.mean(changes),
        "interval": change_interval(changes),
        "better": sum(change > 0 for change in changes),
        "worse": sum(change < 0 for change in changes),
    }


def interval(successes: float, tasks: int) -> list[float]:
    """The exact 95% binomial bounds (Clopper and Pearson 1934).

    A task may count as part of a success. That varies less than 0 or 1, so the bounds still hold.
    """
    failures = tasks - successes
    low = beta.ppf(TAIL, successes, failures + 1) if successes > 1e-9 else 0
    high = beta.isf(TAIL, successes + 1, failures) if failures > 1e-9 else 1
    return [float(low), float(high)]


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
    return [metrics.outcomes(settings, group) for group in groups]


def _under(prefix: str, measured: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): v for name, v in measured.items() if name.startswith(prefix)}
