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

    def unused_for(self, steps: int) -> int:
        """How many slots are free, or were not touched in this many steps up to the present one."""
        return int((self._last_used <= max(self._clock - steps, 0)).sum())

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

    def evict(self, wanted: int, waiting: Sequence[np.ndarray]) -> np.ndarray:
        """Free untouched slots until `wanted` are free, and return those slots.

        The least recently used go first, then the paths of `waiting` requests, from the last.
        """
        stored = np.fromiter(self._children.values(), np.int64)
        worth = self._last_used.astype(np.float64)
        for rank, path in enumerate(reversed(waiting), 1):
            worth[path] = np.maximum(worth[path], self._clock - 1 + rank / (len(waiting) + 1))
        ranked = np.sort(worth[stored])
        # Up to a quarter at a time, since this walks the whole trie.
        idle = min(int((ranked <= self._clock - 1).sum()), len(stored) // 4)
        expired = worth <= ranked[max(wanted - self.free, idle) - 1]
        self._last_used[expired] = 0
        freed = stored[expired[stored]]
        self._free += freed.tolist()
        self._children = {key: slot for key, slot in self._children.items() if not expired[slot]}
        return freed


def tip(path: np.ndarray) -> int:
    return int(path[-1]) if len(path) else ROOT
