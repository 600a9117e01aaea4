"""Cutting a batch's prefix tree into rows of bounded length.

A long shared prefix becomes *trunk* rows. Their keys and values stay on a stack, indexed by depth,
where the rows beneath read them, so the prefix is paid for once however many rows follow. A *leaf*
row holds the trees of whole sequence ends. A prefix too short to be worth a row is repeated.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtrl_jax.algorithms.prefix_tree import (
    PrefixTree,
    build_tree,
    common_length,
    sort_key,
    tree_size,
)

TARGETS_PER_TOKEN = 8
"""A row has room for this many targets per token, since episodes that coincide share tokens."""
NOWHERE = 1 << 30
"""Pads an array of indices. It lies beyond any array, so a write to it is dropped."""


class Targets(NamedTuple):
    """The tokens to score or train, one entry each."""

    source: np.ndarray
    """The index of the token that the label follows."""
    label: np.ndarray
    number: np.ndarray
    """Its place among the batch's sampled tokens."""

    @classmethod
    def join(cls, parts: Sequence["Targets"]) -> "Targets":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class TrainingSequence(NamedTuple):
    """Tokens up to the last one that a target follows, and the targets in order of source."""

    tokens: np.ndarray
    targets: Targets

    def targets_between(self, start: int, stop: int) -> Targets:
        window = slice(*np.searchsorted(self.targets.source, [start, stop]))
        return Targets(*(column[window] for column in self.targets))


@dataclass(frozen=True)
class Row:
    """A tree that hangs below `depth` tokens of trunk. `targets.source` indexes its nodes."""

    depth: int
    tree: PrefixTree
    targets: Targets
    children: Sequence["Row"] = ()
    level: int = 0
    """How many rows that trunk has."""

    def __len__(self) -> int:
        return len(self.tree.values)


def pad(values: np.ndarray, length: int, fill: float = 0) -> np.ndarray:
    padded = np.full(length, fill, values.dtype)
    padded[: len(values)] = values
    return padded


def walk(rows: Sequence[Row]) -> Iterator[tuple[Row, bool]]:
    """Yields (row, True) on entering a trunk, and (row, False) when all beneath a row is done."""
    stack = [(row, bool(row.children)) for row in reversed(rows)]
    while stack:
        row, entering = stack.pop()
        yield row, entering
        if entering:
            stack.append((row, False))
            stack += [(child, bool(child.children)) for child in reversed(row.children)]


def all_rows(rows: Sequence[Row]) -> list[Row]:
    return [row for row, entering in walk(rows) if not entering]


def pack(sequences: Sequence[TrainingSequence], row_length: int) -> list[Row]:
    """Rows of at most `row_length` tokens, among which each target stands exactly once."""
    ordered = sorted(sequences, key=lambda sequence: sort_key(sequence.tokens))
    return _pack_below(0, 0, ordered, row_length)


def share_out(sequences: Sequence[TrainingSequence], parts: int) -> list[list[TrainingSequence]]:
    """Parts whose trees are about equally large. Neighbours in the tree stay together."""
    ordered = sorted(sequences, key=lambda sequence: sort_key(sequence.tokens))
    # What all sequences share costs each part the same.
    previous = ordered[0].tokens[: common_length(ordered[0].tokens, ordered[-1].tokens)]
    costs = np.ones(len(ordered))
    for index, sequence in enumerate(ordered):
        costs[index] += len(sequence.tokens) - common_length(previous, sequence.tokens)
        previous = sequence.tokens
    shares: list[list[TrainingSequence]] = [[] for _ in range(parts)]
    for sequence, middle in zip(ordered, costs.cumsum() - costs / 2, strict=True):
        shares[int(parts * middle / costs.sum())].append(sequence)
    return shares


def _pack_below(
    depth: int, level: int, sequences: list[TrainingSequence], row_length: int
) -> list[Row]:
    """Pack what follows the first `depth` tokens, which all of `sequences` share."""
    rows: list[Row] = []
    leaves: list[TrainingSequence] = []
    for cluster in _clusters(depth, sequences, row_length):
        if leaves and not _fits(depth, leaves + cluster, row_length):
            rows.append(_row(depth, level, leaves))
            leaves = []
        if _fits(depth, cluster, row_length):
            leaves += cluster
            continue
        stop = _trunk_stop(depth, cluster, row_length)
        longer = [sequence for sequence in cluster if len(sequence.tokens) > stop]
        children = _pack_below(stop, level + 1, longer, row_length)
        rows.append(_row(depth, level, cluster, stop, children))
    return [*rows, _row(depth, level, leaves)] if leaves else rows


def _clusters(
    depth: int, sequences: list[TrainingSequence], row_length: int
) -> Iterator[list[TrainingSequence]]:
    """Runs of neighbours that either fit in one row or share enough to deserve a trunk."""
    pending = [sequences] if sequences else []
    while pending:
        run = pending.pop()
        if _fits(depth, run, row_length) or _deserves_trunk(depth, run, row_length):
            yield run
            continue
        shared = np.array(
            [common_length(a.tokens, b.tokens) for a, b in zip(run, run[1:], strict=False)]
        )
        cuts = [0, *(np.flatnonzero(shared == shared.min()) + 1), len(run)]
        pending += [run[cuts[i - 1] : cuts[i]] for i in range(len(cuts) - 1, 0, -1)]


def _size(depth: int, sequences: list[TrainingSequence]) -> int:
    return tree_size([sequence.tokens[depth:] for sequence in sequences])


def _fits(depth: int, sequences: list[TrainingSequence], row_length: int) -> bool:
    targets = sum(int((sequence.targets.source >= depth).sum()) for sequence in sequences)
    return targets <= TARGETS_PER_TOKEN * row_length and _size(depth, sequences) <= row_length


def _trunk_stop(depth: int, sequences: list[TrainingSequence], row_length: int) -> int:
    """The depth to which one row can hold the sequences' common prefix and its targets."""
    stop = min(common_length(sequences[0].tokens, sequences[-1].tokens), depth + row_length)
    sources = np.concatenate([s.targets_between(depth, stop).source for s in sequences])
    room = TARGETS_PER_TOKEN * row_length
    return stop if len(sources) <= room else int(np.sort(sources)[room])


def _deserves_trunk(depth: int, sequences: list[TrainingSequence], row_length: int) -> bool:
    shared = _trunk_stop(depth, sequences, row_length) - depth
    repeats = _size(depth, sequences) // row_length
    # A trunk costs a padded row and an extra forward pass.
    return shared * max(repeats, 1) >= row_length / 3


def _row(
    depth: int,
    level: int,
    sequences: list[TrainingSequence],
    stop: int | None = None,
    children: Sequence[Row] = (),
) -> Row:
    tree = build_tree([sequence.tokens[depth:stop] for sequence in sequences])
    parts = []
    for sequence, path in zip(sequences, tree.paths, strict=True):
        targets = sequence.targets_between(depth, depth + len(path))
        parts.append(targets._replace(source=path[targets.source - depth]))
    return Row(depth, tree, Targets.join(parts), children, level)
