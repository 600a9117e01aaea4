"""Sequences merged into a tree of their shared prefixes, for the sampler and the learner."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np


class PrefixTree(NamedTuple):
    """Nodes in depth-first order: node i sees node j exactly when `j <= i < subtree_end[j]`."""

    values: np.ndarray
    depths: np.ndarray
    subtree_end: np.ndarray
    paths: list[np.ndarray]
    """For each sequence, the node of each of its items."""

    def parents(self) -> np.ndarray:
        """-1 for the roots."""
        parents = np.full(len(self.values), -1, np.int32)
        for path in self.paths:
            parents[path[1:]] = path[:-1]
        return parents


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def sort_key(tokens: Sequence[int] | np.ndarray) -> bytes:
    """Orders sequences as a dictionary does, so that those with a common prefix are neighbours."""
    return np.asarray(tokens, ">u4").tobytes()


def tree_size(sequences: Sequence[np.ndarray]) -> int:
    """The number of nodes in the tree of these sorted sequences."""
    return sum(map(len, sequences)) - sum(common_length(*pair) for pair in pairwise(sequences))


def build_tree(sequences: Sequence[np.ndarray]) -> PrefixTree:
    """Merge sequences that are ordered so that those with a common prefix are neighbours."""
    values, depths, paths = [], [], []
    subtree_end = np.zeros(sum(map(len, sequences)), np.int32)
    previous = path = np.zeros(0, np.int32)
    size = 0
    for sequence in sequences:
        shared = common_length(previous, sequence)
        added = len(sequence) - shared
        values.append(sequence[shared:])
        depths.append(np.arange(shared, len(sequence), dtype=np.int32))
        path = np.concatenate([path[:shared], np.arange(size, size + added, dtype=np.int32)])
        paths.append(path)
        size += added
        subtree_end[path] = size
        previous = sequence
    return PrefixTree(np.concatenate(values), np.concatenate(depths), subtree_end[:size], paths)
