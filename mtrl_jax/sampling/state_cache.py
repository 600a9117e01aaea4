"""After which cached prefixes the recurrent layers' states are kept.

A state is far too large to keep for every token. So in each pass a request computes one *run* of
tokens, from its latest state to a new one. A run stops where requests part. Those states, and the
ones at the ends of prompts and turns, stay until they are the least recently used.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtrl_jax.algorithms.prefix_tree import common_length
from mtrl_jax.sampling.page_cache import Prefix
from mtrl_jax.sampling.request import Request

EMPTY = 0
"""The state before any token, which is never written."""


class StoredState(NamedTuple):
    slot: int
    is_lasting: bool
    """Whether it is worth keeping once its own request has gone on from it."""


class StateCache:
    def __init__(self, count: int, chunk_tokens: int) -> None:
        self.count, self._chunk_tokens = count, chunk_tokens
        self._stored: OrderedDict[Prefix, StoredState] = OrderedDict()
        """The least recently used comes first."""
        self._free = list(range(count - 1, EMPTY, -1))
        self._runs: dict[Prefix, tuple[Prefix, bool]] = {}
        """This pass's runs by their end: the start, and whether the new state is lasting."""
        self._first_tokens: set[tuple[Prefix, int]] = set()
        """The start and the first token of each of those runs."""

    @property
    def most_runs(self) -> int:
        """Each run of a pass needs a state to read and another to write."""
        return (self.count - 1) // 2

    def next_run(
        self, request: Request, cached: Prefix, later: Sequence[Request], budget: int
    ) -> tuple[Prefix, int]:
        """The request's latest state, and the length to which it can compute from there now."""
        start, tokens = self._latest(cached), request.tokens
        is_under_way = (start, tokens[start.length]) in self._first_tokens
        if is_under_way or len(self._runs) == self.most_runs:
            return start, start.length
        # Where the cached tokens end, this request parts from an earlier one.
        stop = cached.length if start.length < cached.length else len(tokens)
        if stop > start.length + 1:
            whole_chunks = max(budget - budget % self._chunk_tokens, 1)
            stop = min(stop, _parting(request, later, start.length), start.length + whole_chunks)
        return start, stop

    def add_run(self, start: Prefix, end: Prefix, request: Request) -> int:
        """Returns how much of the pass's budget of tokens the run takes."""
        self._runs[end] = start, end.length <= len(request.prompt_ids)
        self._first_tokens.add((start, request.tokens[start.length]))
        return self.padded_length(end.length - start.length)

    def padded_length(self, tokens: int) -> int:
        return 1 if tokens == 1 else tokens + -tokens % self._chunk_tokens

    def finish_pass(self) -> dict[Prefix, tuple[int, int]]:
        """For each run's end, the slot of the state that it starts from and of its new one."""
        runs, self._runs, self._first_tokens = self._runs, {}, set()
        sources = {start: self._stored[start] for start, _ in runs.values() if start.length}
        for start in sources:
            self._stored.move_to_end(start)
        slots = {}
        for end, (start, is_lasting) in runs.items():
            if end in self._stored:
                target = self._stored.pop(end).slot
            else:
                target = self._free.pop() if self._free else self._stored.popitem(False)[1].slot
            self._stored[end] = StoredState(target, is_lasting)
            slots[end] = sources[start].slot if start.length else EMPTY, target
        for start, state in sources.items():
            if not state.is_lasting:
                self._stored.move_to_end(start, last=False)
        return slots

    def _latest(self, prefix: Prefix) -> Prefix:
        while prefix.length and prefix not in self._stored:
            prefix = prefix.cut_to(prefix.length - 1)
        return prefix


def _parting(request: Request, others: Sequence[Request], start: int) -> int:
    """How far its prompt agrees with all the other prompts that have its token at `start` too."""
    if start >= len(request.prompt_ids):
        return len(request.tokens)
    prompt, shared = np.frombuffer(request.sort_key, ">u4"), request.sort_key[: 4 * (start + 1)]
    alike = (other.sort_key for other in others if other.sort_key.startswith(shared))
    lengths = (common_length(prompt, np.frombuffer(key, ">u4")) for key in alike)
    return min(lengths, default=len(request.tokens))
