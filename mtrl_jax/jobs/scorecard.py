"""An evaluation's figures. Intervals resample tasks: rollouts of one task are not independent."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from mtrl_jax.jobs import metrics
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Episode, Group

RESAMPLES = 10_000
CONFIDENCE = 0.95


def scorecard(recipe: Recipe, groups: Sequence[Group]) -> dict[str, Any]:
    episodes = metrics.flatten(groups)
    judged = list(filter(_is_judged, episodes))
    measured, outcomes = metrics.episode_metrics(episodes), _outcomes(recipe, groups)
    rates = [metrics.mean(tried) for tried in outcomes if tried]
    scores = [episode.score for episode in judged if episode.score]
    fields = defaultdict(list)
    for name, right in (item for score in scores for item in score.fields.items()):
        fields[name].append(right)
    passes = metrics.pass_rates(outcomes, recipe.pass_k_values)
    independent = {
        "success_rate": metrics.mean(rates),
        "success_interval": interval(rates, span=(0, 1)),
        "field_accuracy": measured.get("field_accuracy"),
        "tsr": metrics.mean(rates),
        "c_tsr": metrics.mean(score.success for score in scores if score.completed),
    }
    return {
        "tasks": len(groups),
        "rollouts": len(episodes),
        "failed_rollouts": len(episodes) - len(judged),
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


def compare(recipe: Recipe, before: Sequence[Group], after: Sequence[Group]) -> dict[str, Any]:
    """The change in success, task by task."""
    pairs = zip(_outcomes(recipe, before), _outcomes(recipe, after), strict=True)
    changes = [metrics.mean(new) - metrics.mean(old) for old, new in pairs if old and new]
    return {
        "tasks": len(changes),
        "difference": metrics.mean(changes),
        "interval": interval(changes, span=(-1, 1)),
        "better": sum(change > 0 for change in changes),
        "worse": sum(change < 0 for change in changes),
    }


def interval(values: Sequence[float], span: tuple[float, float]) -> list[float]:
    """A 95% percentile bootstrap of the mean of values that lie within `span`."""
    if not values:
        return list(span)
    distinct, counts = np.unique(values, return_counts=True)
    tail = (1 - CONFIDENCE) / 2
    if len(distinct) == 1:
        # Resampling equal values would claim certainty. This share of tasks could differ unseen.
        unseen = 1 - tail ** (1 / len(values))
        return [float(distinct[0] + unseen * (end - distinct[0])) for end in span]
    draws = np.random.default_rng(0).multinomial(len(values), counts / len(values), RESAMPLES)
    return np.quantile(draws @ distinct / len(values), [tail, 1 - tail]).tolist()


def _is_judged(episode: Episode) -> bool:
    return bool(episode.score or episode.reward)


def _outcomes(recipe: Recipe, groups: Sequence[Group]) -> list[list[bool]]:
    return [[metrics.succeeded(recipe, e) for e in group if _is_judged(e)] for group in groups]


def _under(prefix: str, measured: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): v for name, v in measured.items() if name.startswith(prefix)}
