"""Sequence extension: an episode's turns as few training sequences as their tokens allow."""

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
            if sample.continuing(last).kept == last.prompt_length + len(last.ids):
                chain.append(index)
                break
        else:
            chains.append([index])
    return chains


def training_sequences(episodes: Sequence[Sequence[Sample]]) -> list[TrainingSequence]:
    """Each sampled token, and nothing else, is a target exactly once, numbered in order."""
    sequences, count = [], 0
    for samples in episodes:
        targets = []
        for sample in samples:
            offsets = np.arange(len(sample.ids), dtype=np.int32)
            sources = offsets + sample.prompt_length - 1
            targets.append(Targets(sources, np.array(sample.ids, np.int32), count + offsets))
            count += len(sample.ids)
        for chain in extend_turns(samples):
            last = samples[chain[-1]]
            tokens = np.array([*last.prompt_ids, *last.ids[:-1]], np.int32)
            sequences.append(TrainingSequence(tokens, Targets.join([targets[i] for i in chain])))
    return sequences


def cut_to_needed(
    sequences: Sequence[TrainingSequence], needed: np.ndarray
) -> list[TrainingSequence]:
    """Each sequence up to its last needed target, if it has any. `needed` is by target number."""
    cut = []
    for sequence in sequences:
        if len(sources := sequence.targets.source[needed[sequence.targets.number]]):
            stop = sources[-1] + 1
            cut.append(TrainingSequence(sequence.tokens[:stop], sequence.targets_between(0, stop)))
    return cut


def count_tokens(sequences: Sequence[TrainingSequence]) -> int:
    # A sequence's last token is only a label.
    return sum(len(sequence.tokens) + 1 for sequence in sequences)
