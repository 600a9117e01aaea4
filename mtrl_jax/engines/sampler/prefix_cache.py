"""Which slot of the KV pool holds which token, as a trie, so that a prefix is stored once."""

from collections.abc import Sequence

import numpy as np

ROOT = -1


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self._children: dict[tuple[int, int], int] = {}
        self._free = list(range(capacity - 1, -1, -1))
        self._last_used = np.zeros(capacity, np.int64)
        self._clock = 1

    @property
    def free(self) -> int:
        return len(self._free)

    def match(self, parent: int, tokens: Sequence[int]) -> list[int]:
        """The slots of as many leading `tokens` as are stored below `parent`."""
        slots = []
        for token in tokens:
            parent = self._children.get((parent, token), ROOT)
            if parent == ROOT:
                break
            slots.append(parent)
        return slots

    def insert(self, parent: int, tokens: Sequence[int]) -> list[int]:
        """Slots for `tokens` below `parent`, taking a free one for each that is not stored yet."""
        slots = []
        for token in tokens:
            if (parent, token) not in self._children:
                self._children[parent, token] = self._free.pop()
            parent = self._children[parent, token]
            slots.append(parent)
        return slots

    def tick(self) -> None:
        """Start a new step: what was touched before may be evicted again."""
        self._clock += 1

    def touch(self, path: np.ndarray) -> None:
        """Keep a whole path for this step. A token is thus never older than what follows it."""
        self._last_used[path] = self._clock

    def evict(self, wanted: int) -> bool:
        """Free the least recently used slots, `wanted` or more if possible. Were any freed?"""
        stored = np.fromiter(self._children.values(), np.int64)
        ages = np.sort(self._last_used[stored])
        ages = ages[ages < self._clock]
        if not len(ages):
            return False
        # A quarter at a time, since this walks the whole trie.
        expired = self._last_used <= ages[min(max(wanted, len(stored) // 4), len(ages)) - 1]
        self._free += stored[expired[stored]].tolist()
        self._children = {key: slot for key, slot in self._children.items() if not expired[slot]}
        return True
