"""From groups of trajectories to what a learner trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from mtrl_jax.algorithms.advantages import ESTIMATORS, compute_advantages, find_estimator
from mtrl_jax.algorithms.packing import TrainingSequence
from mtrl_jax.algorithms.sequences import training_sequences
from mtrl_jax.algorithms.tokens import Tokens
from mtrl_jax.errors import UserError
from mtrl_jax.records import Sample, Trajectory
from mtrl_jax.settings import BatchSettings

LAG = 0.2
"""A group lags when its best reward is this share of the batch's range below the top of it."""

_compiled_advantages = jax.jit(compute_advantages, static_argnums=0)


@dataclass(frozen=True, eq=False)
class Batch:
    """The episodes that got a reward: the turns of each, and all their `tokens` in NumPy arrays."""

    samples: Sequence[Sequence[Sample]]
    tokens: Tokens

    @classmethod
    def of_samples(cls, samples: Sequence[Sequence[Sample]]) -> Self:
        """Without advantages, and with each episode a group of its own: to score, or to imitate."""
        turns = [(e, t, turn) for e, own in enumerate(samples) for t, turn in enumerate(own)]
        places = np.array([(e, t) for e, t, _ in turns], np.int32).reshape(-1, 2)
        episode, turn = places.repeat([len(sample.ids) for *_, sample in turns], axis=0).T
        logprobs = np.array([p for *_, sample in turns for p in sample.logprobs], np.float32)
        tokens = Tokens.of(logprobs, logprobs, np.zeros_like(logprobs), episode)
        return cls(samples, tokens.replace(turn=turn, group=episode, episodes=len(samples)))

    @cached_property
    def sequences(self) -> list[TrainingSequence]:
        return training_sequences(self.samples)

    def with_advantages(self, advantages: ArrayLike) -> Self:
        """`advantages` has a value for each token."""
        return self.with_tokens(advantages=self._per_token("advantages", advantages))

    def with_columns(self, **columns: ArrayLike) -> Self:
        """Each has a value for each token, and reaches a batch loss in `tokens.columns`."""
        checked = {name: self._per_token(name, values) for name, values in columns.items()}
        return self.with_tokens(columns={**self.tokens.columns, **checked})

    def with_tokens(self, **fields: Any) -> Self:
        return replace(self, tokens=self.tokens.replace(**fields))

    def select(self, episodes: ArrayLike) -> Self:
        """The episodes with these numbers, or by a mask over episodes, in their present order."""
        is_chosen = np.zeros(len(self.samples), bool)
        is_chosen[episodes] = True  # type: ignore[index]
        tokens = jax.tree.map(lambda values: values[is_chosen[self.tokens.episode]], self.tokens)
        numbers = (is_chosen.cumsum(dtype=np.int32) - 1)[tokens.episode]
        samples = [self.samples[index] for index in np.flatnonzero(is_chosen).tolist()]
        return type(self)(samples, tokens.replace(episode=numbers, episodes=len(samples)))

    def split(self, count: int) -> list[Self]:
        """Parts of whole groups, each weighted to stand for the batch.

        Groups with an advantage are dealt out first. If they are fewer than `count`, so are parts.
        """
        tokens, groups = self.tokens, np.unique(self.tokens.group)
        has_signal = np.isin(groups, tokens.group[tokens.advantages != 0])
        if (count := min(count, int(has_signal.sum()) or len(groups))) <= 1:
            return [self]
        dealt = groups[np.argsort(~has_signal, kind="stable")]
        weighted = self.with_tokens(weights=tokens.weights * np.float32(count))
        return [
            weighted.select(tokens.episode[np.isin(tokens.group, dealt[part::count])])
            for part in range(count)
        ]

    def across_groups(self, count: int) -> Self:
        """At most `count` episodes: the first of each group, then the second, and so on."""
        groups = self.tokens.group[np.unique(self.tokens.episode, return_index=True)[1]]
        rank_in_group = np.arange(len(groups)) - np.searchsorted(groups, groups)
        return self.select(np.argsort(rank_in_group, kind="stable")[:count])

    def _per_token(self, name: str, values: ArrayLike) -> np.ndarray:
        if np.shape(values) != self.tokens.episode.shape:
            raise UserError(
                f"{name} has shape {np.shape(values)}, and the batch {len(self.tokens.episode)} "
                "tokens. Index a value for each episode by batch.tokens.episode."
            )
        return np.asarray(values, np.float32)


def batch_of_trajectories(
    groups: Sequence[Sequence[Trajectory]], settings: BatchSettings, max_turns: int
) -> Batch:
    members = {(g, m): own for g, group in enumerate(groups) for m, own in enumerate(group)}
    members = {place: own for place, own in members.items() if own.samples}
    turns = max([max_turns, *(len(own.samples) for own in members.values())])
    shape = len(groups), max(map(len, groups), default=1), turns
    rewards, counts = np.zeros(shape, np.float32), np.zeros(shape, np.int32)
    for place, own in members.items():
        rewards[place][: len(own.samples)] = own.rewards
        counts[place][: len(own.samples)] = [len(sample.ids) for sample in own.samples]

    advantages = _estimate(settings, rewards, counts)
    # An answer that the reminder saved earns nothing for the prose before it.
    for (g, m), own in members.items():
        for turn in own.lapses:
            advantages[g, m, turn] = min(advantages[g, m, turn], 0)

    batch = Batch.of_samples([own.samples for own in members.values()])
    episode, turn = batch.tokens.episode, batch.tokens.turn
    group, member = np.array(list(members), np.int32).reshape(-1, 2)[episode].T
    lengths = counts.sum(-1)
    in_answer = [
        index >= own.answer_start and number == len(own.samples)
        for own in members.values()
        for number, sample in enumerate(own.samples, 1)
        for index in range(len(sample.ids))
    ]
    lags = _lagging_groups(rewards.sum(-1), lengths > 0, settings.exploration_target)
    return batch.with_tokens(
        group=group,
        advantages=advantages[group, member, turn],
        weights=np.float32(token_weights(settings.loss_aggregation, lengths)[group, member]),
        explored=np.array(in_answer, np.float32) * lags[group],
    )


def token_weights(aggregation: str, episode_tokens: np.ndarray) -> np.ndarray:
    """The weight of each episode's tokens in the loss, from all the scored episodes' lengths."""
    if aggregation == "token_mean":
        return np.full(episode_tokens.shape, 1 / max(episode_tokens.sum(), 1))
    if aggregation == "episode_mean":
        return 1 / np.maximum(episode_tokens * np.count_nonzero(episode_tokens), 1)
    return np.ones(episode_tokens.shape)


def _estimate(settings: BatchSettings, rewards: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """All arrays are [groups, group_size, turns]."""
    estimator, groups = find_estimator(settings.advantage_method), len(rewards)
    options: Any = {"gamma": settings.gamma, "normalize": settings.advantage_normalization}
    if estimator not in ESTIMATORS.values():
        # A user's may be written in NumPy, and may average over groups without asking which exist.
        return np.array(compute_advantages(estimator, rewards, counts, **options))
    # An absent group changes no statistic, and a power of two keeps the compiled shapes few.
    absent = (0, 2 ** (groups - 1).bit_length() - groups), (0, 0), (0, 0)
    padded = np.pad(rewards, absent), np.pad(counts, absent)
    return np.array(_compiled_advantages(estimator, *padded, **options))[:groups]


def _lagging_groups(totals: np.ndarray, present: np.ndarray, target: float | None) -> np.ndarray:
    """[groups, group_size] -> [groups]."""
    if not present.any():
        return np.zeros(len(present), bool)
    best = totals.max(-1, where=present, initial=-np.inf)
    bar = best.max() if target is None else max(best.max(), target)
    return best < bar - LAG * (bar - totals[present].min())
