"""What a model's first rollouts say about its chances in RL."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mtrl_jax.diagnostics import metrics, stuck
from mtrl_jax.diagnostics.audit.reward import unearned
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Finding, Group, is_flat

HEADROOM = 1.5


def baseline_findings(
    recipe: Recipe, groups: Sequence[Group], full: Sequence[float]
) -> Iterator[Finding]:
    """`full` is what solving each group's task pays."""
    episodes = metrics.flatten(groups)
    judged = [episode for episode in episodes if episode.reward]
    successes = sum(metrics.succeeded(recipe, episode) for episode in judged)
    varied = sum(not is_flat(group) for group in groups)
    if failed := [episode for episode in episodes if not episode.reward]:
        message = (
            f"{len(failed)} of {len(episodes)} rollouts got no reward. The first: {failed[0].error}"
        )
        yield Finding("warning", "failed_rollouts", message)
    if not successes:
        yield Finding(
            "warning" if varied else "error",
            "no_foothold",
            f"None of {len(judged)} rollouts succeeded, and RL strengthens only what the policy "
            f"sometimes does. {stuck.explain(recipe, groups)}",
        )
    if not varied and successes < 0.9 * len(judged):
        yield Finding(
            "error",
            "no_reward_variance",
            f"In each of {len(groups)} groups all rollouts got the same reward, so there is no "
            f"gradient. {stuck.explain(recipe, groups) if successes else ''}".strip(),
        )
    # Where no script solves a task, the model's own successes show what that pays.
    own = [e.reward.total for e in judged if e.reward and e.score and e.score.success]
    usual = float(np.median(own)) if own else math.inf
    pays = [
        usual if pay == math.inf else pay for g, pay in zip(groups, full, strict=True) for _ in g
    ]
    if paid := unearned(episodes, pays):
        yield Finding(
            "error" if len(paid) >= 0.1 * len(judged) else "warning",
            "reward_exceeds_eval",
            f"{len(paid)} of the model's {len(judged)} rollouts fail the scorer but are paid like "
            f"a success, such as {paid[0].final_text[:160]!r} on task {paid[0].task.id}. Make the "
            "reward as strict as the scorer.",
        )


def foothold(recipe: Recipe, groups: Sequence[Group]) -> dict[str, int]:
    """RL needs tasks that are sometimes solved, and groups whose rewards differ."""
    return {
        "tasks": len(groups),
        "solved": sum(any(metrics.succeeded(recipe, e) for e in group) for group in groups),
        "with_signal": sum(not is_flat(group) for group in groups),
    }


def suggest_budgets(recipe: Recipe, groups: Sequence[Group]) -> dict[str, Any]:
    """Half as much again as the successes needed; double a cap that the model runs into."""
    episodes = [episode for episode in metrics.flatten(groups) if episode.turns]
    good = [episode for episode in episodes if metrics.succeeded(recipe, episode)] or episodes
    measured = metrics.episode_metrics(episodes)
    lengths = [
        turn.token_counts[1] for episode in good for turn in episode.turns if turn.token_counts
    ]

    def budget(needs: Sequence[int], cap: int, too_often_hit: bool) -> int:
        if too_often_hit or not needs:
            return cap * 2 if too_often_hit else cap
        return math.ceil(HEADROOM * float(np.quantile(needs, 0.95)))

    turns = [len(episode.turns) for episode in good]
    return {
        "max_turns": budget(turns, recipe.max_turns, measured["turn_cap_frac"] > 0.1),
        "sampling_max_tokens": budget(
            lengths, recipe.sampling_max_tokens, measured["token_cap_frac"] > 0.05
        ),
    }
