"""From a step's trajectories to what the learner trains on."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from mtrl_jax.algorithms.advantages import ESTIMATORS, compute_advantages, find_estimator
from mtrl_jax.algorithms.packing import TrainingSequence
from mtrl_jax.algorithms.sequences import episode_sequences, token_weights
from mtrl_jax.algorithms.update_bound import UpdateLimit
from mtrl_jax.chat.format import ChatFormat
from mtrl_jax.envs.answers import OPEN
from mtrl_jax.envs.submit import lapses
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Episode, Trajectory

MAX_WATCHED_EPISODES = 32
"""An update's KL is measured on this many, which keeps it cheap in a large batch."""

LAG = 0.2
"""A group lags when its best reward is this share of the batch's range below the batch's best."""

_compiled_advantages = jax.jit(compute_advantages, static_argnums=0)


@dataclass(frozen=True)
class Batch:
    advantages: np.ndarray
    token_counts: np.ndarray
    """Both [groups, group_size, turns]."""
    sequences: list[TrainingSequence]
    """Of all scored episodes."""
    trained: list[TrainingSequence]
    """Those that can have a gradient."""
    limit: UpdateLimit


def trajectory_of(episode: Episode, chat: ChatFormat) -> Trajectory:
    """An answer starts after the name of the tool that ended the episode, or after its tag."""
    opener = next((f'"{result.name}"' for result in episode.tool_results if result.is_final), OPEN)
    ids = episode.samples[-1].ids if episode.samples else ()
    start = bisect_left(range(len(ids)), True, key=lambda end: opener in chat.decode(ids[:end]))
    return episode.trajectory(lapses(episode), start)


def build_batch(recipe: Recipe, groups: Sequence[Sequence[Trajectory]], version: int = 0) -> Batch:
    """`version` is that of the weights which will learn from it."""
    # One shape for the whole run: an absent episode or turn changes no statistic.
    most_groups = max(recipe.global_batch_size + recipe.max_group_replacements, len(groups))
    shape = most_groups, recipe.group_size, recipe.max_turns
    rewards, counts = np.zeros(shape, np.float32), np.zeros(shape, np.int32)
    members = {(g, m): member for g, group in enumerate(groups) for m, member in enumerate(group)}
    for place, trajectory in members.items():
        turns = len(trajectory.samples)
        rewards[place][:turns] = trajectory.rewards
        counts[place][:turns] = [len(sample.ids) for sample in trajectory.samples]

    estimator = find_estimator(recipe.advantage_method)
    estimate: Callable[..., jax.Array] = _compiled_advantages
    if estimator not in ESTIMATORS.values():
        # A user's may be written in NumPy, and may average over groups without asking which exist.
        estimate, rewards, counts = (
            compute_advantages,
            rewards[: len(groups)],
            counts[: len(groups)],
        )
    options = {"gamma": recipe.gamma, "normalize": recipe.advantage_normalization}
    advantages = np.array(estimate(estimator, rewards, counts, **options))
    # An answer that the reminder saved earns nothing for the prose before it.
    for (g, m), trajectory in members.items():
        for turn in trajectory.lapses:
            advantages[g, m, turn] = min(advantages[g, m, turn], 0)

    weights = token_weights(recipe.loss_aggregation, counts.sum(-1))
    is_behind = _lagging_groups(rewards.sum(-1), counts.sum(-1) > 0)
    by_place = {
        place: episode_sequences(
            trajectory.samples,
            advantages[place],
            weights[place],
            trajectory.answer_start
            if recipe.exploration_coef and is_behind[place[0]]
            else math.inf,
        )
        for place, trajectory in members.items()
    }
    sequences = [sequence for own in by_place.values() for sequence in own]
    regularised = recipe.kl_coef or recipe.entropy_coef
    trained = [
        sequence
        for sequence in sequences
        if regularised or sequence.targets.advantage.any() or sequence.targets.explored.any()
    ]
    # Groups without a gradient count too: an update can harm the tasks that it did not learn from.
    across_groups = sorted(members, key=lambda place: place[1])
    watched = [place for place in across_groups if members[place].samples][:MAX_WATCHED_EPISODES]
    limit = UpdateLimit(
        recipe.max_update_kl,
        [sequence for place in watched for sequence in by_place[place]],
        all(sample.version == version for place in watched for sample in members[place].samples),
    )
    return Batch(advantages[: len(groups)], counts[: len(groups)], sequences, trained, limit)


def _lagging_groups(totals: np.ndarray, present: np.ndarray) -> np.ndarray:
    """[groups, group_size] -> [groups]."""
    if not present.any():
        return np.zeros(len(present), bool)
    best = totals.max(-1, where=present, initial=-np.inf)
    return best < best.max() - LAG * np.ptp(totals[present])
