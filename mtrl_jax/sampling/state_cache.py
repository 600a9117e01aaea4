"""After which cached tokens the recurrent layers' states are kept.

A state is far too large to keep for every token. So in each step a request computes one *run* of
tokens, from its latest state to a new one. A run stops where requests part, and those states and
the ones at the ends of prompts and turns stay until they are the least recently used.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mtrl_jax.algorithms.prefix_tree import common_length
from mtrl_jax.sampling.prefix_cache import ROOT, tip
from mtrl_jax.sampling.request import Request
from mtrl_jax.sampling.stages import Pieces

EMPTY = 0
"""The state before any token, which is never written. It also stands for "none kept"."""

Piece = tuple[list[int], int, int]
"""Rows of the step's tokens, the state that they start from, and where their own goes."""


@dataclass
class Run:
    source: int
    length: int
    is_lasting: bool
    """Whether its final state is worth keeping once its own request has gone on from it."""
    slots: Sequence[int] = ()


class StateCache:
    def __init__(self, capacity: int, count: int) -> None:
        self._state_of = np.full(capacity, EMPTY)
        self._slot_of = np.full(count, ROOT)
        self._is_lasting = np.zeros(count, bool)
        self._last_used = np.zeros(count, np.int64)
        self._clock = 0
        self._runs: dict[tuple[int, int], Run] = {}
        """This step's, by the slot that they follow and their first token."""

    @property
    def is_full(self) -> bool:
        """Each run of a step needs a state to read and another to write."""
        return 2 * (len(self._runs) + 1) >= len(self._slot_of)

    def next_run(
        self, request: Request, cached: np.ndarray, later: Sequence[Request], room: int
    ) -> tuple[np.ndarray, list[int]]:
        """The cached path as far as its last state, and the tokens to compute from there."""
        start = int(np.flatnonzero(self._state_of[cached]).max(initial=-1)) + 1
        path, tokens = cached[:start], request.tokens
        if (key := (tip(path), tokens[start])) not in self._runs:
            # Where the cached tokens end, this request parts from an earlier one.
            stop = len(cached) if start < len(cached) else len(tokens)
            if stop > start + 1:
                stop = min(stop, _parting(request, later, start))
            source = self._state_of[path[-1]] if start else EMPTY
            is_lasting = stop <= min(start + room, request.prompt_length)
            self._runs[key] = Run(source, min(stop - start, room), is_lasting)
        return path, tokens[start : start + self._runs[key].length]

    def place_run(self, after: int, first_token: int, slots: Sequence[int]) -> None:
        self._runs[after, first_token].slots = slots

    def forget(self, slots: np.ndarray | list[int]) -> None:
        states = self._state_of[slots]
        self._slot_of[states], self._last_used[states], self._state_of[slots] = ROOT, 0, EMPTY

    def finish_step(
        self, rows: Mapping[int, int], size: int, side_by_side: int, chain: int
    ) -> list[Pieces]:
        """The step's runs in rounds. Single tokens go side by side. Padding gets row `size`."""
        runs, self._runs = list(self._runs.values()), {}
        singles: list[Piece] = []
        chains: list[Piece] = []
        for run, target in zip(runs, self._assign_targets(runs), strict=True):
            own = [rows[slot] for slot in run.slots]
            for first in range(0, len(own), chain):
                piece = own[first : first + chain], target if first else run.source, target
                (singles if len(own) == 1 else chains).append(piece)
        abreast = [singles[n : n + side_by_side] for n in range(0, len(singles), side_by_side)]
        rounds = [self._padded(own, size, (side_by_side, 1)) for own in abreast]
        return rounds + [self._padded([piece], size, (1, chain)) for piece in chains]

    def _assign_targets(self, runs: Sequence[Run]) -> list[int]:
        self._clock += 1
        sources = [run.source for run in runs]
        self._last_used[sources] = np.where(self._is_lasting[sources], self._clock, 0)
        oldest_first = np.argsort(self._last_used, kind="stable")
        targets = oldest_first[~np.isin(oldest_first, [EMPTY, *sources])][: len(runs)].tolist()
        for run, target in zip(runs, targets, strict=True):
            self.forget([slot for slot in (self._slot_of[target], run.slots[-1]) if slot != ROOT])
            self._state_of[run.slots[-1]], self._slot_of[target] = target, run.slots[-1]
            self._is_lasting[target], self._last_used[target] = run.is_lasting, self._clock
        return targets

    def _padded(self, pieces: list[Piece], size: int, shape: tuple[int, int]) -> Pieces:
        rows, sources = np.full(shape, size, np.int32), np.full(shape[0], EMPTY, np.int32)
        targets = np.full(shape[0], len(self._slot_of), np.int32)
        for place, (own, source, target) in enumerate(pieces):
            rows[place, : len(own)], sources[place], targets[place] = own, source, target
        return Pieces(rows, sources, targets)


def _parting(request: Request, others: Sequence[Request], start: int) -> int:
    """How many tokens it shares with all the others that have its token at `start` too."""
    tokens, shared = np.frombuffer(request.sort_key, ">u4"), request.sort_key[: 4 * (start + 1)]
    alike = (other.sort_key for other in others if other.sort_key.startswith(shared))
    return min((common_length(tokens, np.frombuffer(k, ">u4")) for k in alike), default=len(tokens))
