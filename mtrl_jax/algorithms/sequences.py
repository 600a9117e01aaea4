"""Sequence extension: an episode's turns as few training sequences as their tokens allow."""

import math
from collections.abc import Sequence

import numpy as np

from mtrl_jax.algorithms.packing import Targets, TrainingSequence
from mtrl_jax.records import Sample


def extend_turns(samples: Sequence[Sample]) -> list[list[int]]:
    """Chains of turn indices, in which each prompt extends the previous prompt and its reply."""
    chains: list[list[int]] = []
    for index, sample in enumerate(samples):
        for chain in reversed(chains):
            last = samples[chain[-1]]
            history = [*last.prompt_ids, *last.ids]
            if list(sample.prompt_ids[: len(history)]) == history:
                chain.append(index)
                break
        else:
            chains.append([index])
    return chains


def episode_sequences(
    samples: Sequence[Sample],
    advantages: Sequence[float] | np.ndarray,
    weight: float,
    explore_from: float = math.inf,
) -> list[TrainingSequence]:
    """One episode's sequences. Each sampled token, and nothing else, is a target exactly once.

    The last turn's tokens from `explore_from` on are marked as `explored`.
    """
    sequences, starts = [], [*[math.inf] * (len(samples) - 1), explore_from]
    for chain in extend_turns(samples):
        last = samples[chain[-1]]
        tokens = np.array([*last.prompt_ids, *last.ids[:-1]], np.int32)
        targets = [
            _turn_targets(samples[turn], advantages[turn], weight, starts[turn]) for turn in chain
        ]
        sequences.append(TrainingSequence(tokens, Targets.join(targets)))
    return sequences


def token_weights(aggregation: str, episode_tokens: np.ndarray) -> np.ndarray:
    """The weight of each episode's tokens in the loss, from all the scored episodes' lengths."""
    if aggregation == "token_mean":
        return np.full(episode_tokens.shape, 1 / max(episode_tokens.sum(), 1))
    if aggregation == "episode_mean":
        return 1 / np.maximum(episode_tokens * np.count_nonzero(episode_tokens), 1)
    return np.ones(episode_tokens.shape)


def _turn_targets(sample: Sample, advantage: float, weight: float, explore_from: float) -> Targets:
    count = len(sample.ids)
    return Targets(
        source=np.arange(count, dtype=np.int32) + len(sample.prompt_ids) - 1,
        label=np.array(sample.ids, np.int32),
        sampling_logprob=np.array(sample.logprobs, np.float32),
        advantage=np.full(count, advantage, np.float32),
        weight=np.full(count, weight, np.float32),
        reference_logprob=np.zeros(count, np.float32),
        explored=(np.arange(count) >= explore_from).astype(np.float32),
    )
