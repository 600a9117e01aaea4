"""From episodes to a batch, and a teacher's say in it."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtrl_jax.algorithms.batch import Batch, batch_of_trajectories
from mtrl_jax.chat.format import ChatFormat
from mtrl_jax.envs.answers import OPEN
from mtrl_jax.errors import UserError
from mtrl_jax.io.user_code import import_function
from mtrl_jax.model.loading import Model
from mtrl_jax.records import Episode, Group, Trajectory
from mtrl_jax.settings import BatchSettings
from mtrl_jax.training.policy import Policy

ROUNDING = 1e-4
"""A teacher whose log-probs are this close to the student's, on average, has nothing to teach."""


def build_batch(groups: Sequence[Group], policy: Policy, **keys: Any) -> Batch:
    """The tokens of the episodes that got a reward, with their advantages.

    `keys` are `advantage_method`, `advantage_normalization`, `gamma`, `loss_aggregation`,
    `loss_columns` and `exploration_target`. Their defaults are the policy's.
    """
    settings = policy.recipe.updated_within(keys, BatchSettings)
    if any(isinstance(group, Episode) for group in groups):
        raise UserError("A batch is built from groups: a list of lists of episodes.")
    trajectories = [[trajectory_of(e, policy.model.chat) for e in group] for group in groups]
    batch = batch_of_trajectories(trajectories, settings, settings.max_turns)
    if not settings.loss_columns:
        return batch
    trained = [e for group in groups for e in group if e.reward and e.samples]
    return batch.with_columns(**_columns(import_function(settings.loss_columns), trained))


def distill(batch: Batch, student: Policy, teacher: Policy, coef: float = 1.0) -> Batch:
    """Add `coef` x (teacher's log-prob - student's) to each token's advantage.

    The difference itself becomes the column `teacher_lead`.
    """
    require_same_tokens(student.model, teacher.model)
    teacher = replace(teacher, temperature=student.temperature)
    lead = teacher.score(batch)[0] - student.score(batch)[0]
    # Adam would take a full step on the rounding by which two copies of a model differ.
    if np.abs(lead).sum() < ROUNDING * len(lead):
        lead = np.zeros_like(lead)
    taught = batch.with_advantages(batch.tokens.advantages + coef * lead)
    return taught.with_columns(teacher_lead=lead)


def require_same_tokens(student: Model, teacher: Model) -> None:
    if student.chat.tokenizer.get_vocab() != teacher.chat.tokenizer.get_vocab():
        raise UserError(
            f"The teacher scores the student's own ids, and {teacher.folder} has another tokenizer."
        )


def trajectory_of(episode: Episode, chat: ChatFormat) -> Trajectory:
    """An answer starts after the name of the tool that ended the episode, or after its tag."""
    finals = [result.name for result in episode.tool_results if result.is_final]
    opener, start = chat.format.naming(finals[0]) if finals else OPEN, 0
    if turn := next((turn for turn in reversed(episode.turns) if turn.sample), None):
        # Reasoning may mention either, and is no answer.
        tools = [{"function": {"name": name}} for name in finals]
        reader = chat.reader(turn.messages, tools)
        ids = episode.samples[-1].ids
        start = bisect_left(
            range(len(ids)),
            True,
            key=lambda end: opener in reader.body([*turn.forced_ids, *ids[:end]]),
        )
    return episode.trajectory(start)


def _columns(
    of_episode: Callable[[Episode], Mapping[str, Any]], episodes: Sequence[Episode]
) -> dict[str, np.ndarray]:
    # Training never sees the independent score.
    given = [of_episode(replace(episode, score=None)) for episode in episodes]
    if not all(isinstance(own, Mapping) and own.keys() == given[0].keys() for own in given):
        raise UserError("loss_columns should return a mapping, with the same names each time.")
    pairs = list(zip(given, episodes, strict=True))
    return {
        name: np.concatenate([_per_token(name, own[name], episode) for own, episode in pairs])
        for name in (given[0] if given else ())
    }


def _per_token(name: str, value: Any, episode: Episode) -> np.ndarray:
    values, lengths = np.asarray(value), [len(sample.ids) for sample in episode.samples]
    repeats: dict[tuple[int, ...], Any] = {
        (): sum(lengths),
        (len(lengths),): lengths,
        (sum(lengths),): 1,
    }
    if values.shape not in repeats or values.dtype.kind not in "biuf":
        raise UserError(
            f"loss_columns: '{name}' should be a number, or one for each of the episode's "
            f"{len(lengths)} turns or {sum(lengths)} sampled tokens. It is {repr(value)[:80]}."
        )
    return values.repeat(repeats[values.shape])
