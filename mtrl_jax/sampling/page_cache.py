"""Which page of the KV cache holds which tokens, as a tree, so that a prefix is stored once.

A page holds a run of consecutive tokens. Where two sequences part in the middle of a page, one goes
on in that page and the other starts a child page, so no key or value is ever copied:

    page 0: [The order is late .]        "The order is late ."  reads 5 tokens of page 0
    page 1:              [lost .]        "The order is lost ."  reads 3 of page 0, and 2 of page 1
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mtrl_jax.records import shared_length

RESERVED = -1
"""Stands in a page for a token that is not known yet."""


@dataclass(eq=False, slots=True)
class Page:
    number: int
    parent: "Prefix | None"
    start: int
    """The position of its first token in any sequence that reads it."""
    path: np.ndarray
    """The numbers of the pages from the root down to this one."""
    tokens: list[int] = field(default_factory=list)
    children: dict[tuple[int, int], "Page"] = field(default_factory=dict)
    """By how many of this page's tokens they follow, and by their own first token."""
    is_evicted: bool = False


class Prefix(NamedTuple):
    """A cached sequence. It ends with the first `used` tokens of `page`."""

    page: Page
    used: int

    @property
    def length(self) -> int:
        return self.page.start + self.used

    def cut_to(self, length: int) -> "Prefix":
        page = self.page
        while page.parent and page.start >= length:
            page = page.parent.page
        return Prefix(page, length - page.start)


class Span(NamedTuple):
    """Consecutive slots of one page."""

    page: Page
    offset: int
    size: int


class PageCache:
    def __init__(self, page_count: int, page_size: int) -> None:
        self.page_count, self.page_size = page_count, page_size
        self.starts = np.zeros(page_count, np.int32)
        """`Page.start` by page number."""
        self.root = Prefix(Page(-1, None, 0, np.zeros(0, np.int32)), 0)
        self.pages_touched = 0
        """No page with a higher number than this has been used."""
        self._pages: dict[int, Page] = {}
        self._free = list(range(page_count - 1, -1, -1))
        self._last_used = np.zeros(page_count, np.int64)
        self._clock = 0

    def match(self, prefix: Prefix, tokens: list[int]) -> Prefix:
        """The longest cached start of `tokens`. `prefix` is a start that was cached earlier."""
        page, used = self.root if prefix.page.is_evicted else prefix
        while (length := page.start + used) < len(tokens):
            if used < len(page.tokens) and page.tokens[used] == tokens[length]:
                wanted = tokens[length : page.start + len(page.tokens)]
                used += shared_length(page.tokens[used:], wanted)
            elif child := page.children.get((used, tokens[length])):
                page, used = child, 0
            else:
                break
        return Prefix(page, used)

    def pages_needed(self, prefix: Prefix, count: int) -> int:
        """How many free pages it takes to add `count` tokens."""
        return -(-max(count - self._room_after(prefix), 0) // self.page_size)

    def reserve(self, prefix: Prefix, count: int) -> list[Span]:
        """Slots for `count` tokens after `prefix`. Their pages must be free. Call `fill` next."""
        spans = []
        while count:
            if not self._room_after(prefix):
                prefix = Prefix(self._new_page(prefix), 0)
            page, size = prefix.page, min(count, self.page_size - prefix.used)
            page.tokens += [RESERVED] * size
            spans.append(Span(page, prefix.used, size))
            prefix, count = Prefix(page, prefix.used + size), count - size
        return spans

    def fill(self, prefix: Prefix, spans: Sequence[Span], tokens: list[int]) -> Prefix:
        """Say which tokens the reserved slots hold. Slots beyond `tokens` are given back."""
        for page, offset, size in spans:
            page.tokens[offset:], tokens = tokens[:size], tokens[size:]
            if not page.tokens:
                self._release(page)
                continue
            if page.parent and not offset:
                parent, used = page.parent
                parent.children.setdefault((used, page.tokens[0]), page)
            prefix = Prefix(page, len(page.tokens))
        return prefix

    def slots(self, spans: Sequence[Span]) -> list[int]:
        """A slot is a token's index in the whole cache."""
        slots: list[int] = []
        for page, offset, size in spans:
            first = page.number * self.page_size + offset
            slots += range(first, first + size)
        return slots

    def tick(self) -> None:
        """Start a new pass. Pages that earlier passes touched may be evicted again."""
        self._clock += 1

    def touch(self, prefix: Prefix) -> None:
        """Keep a whole path for this pass. A page is thus never older than its children."""
        self._last_used[prefix.page.path] = self._clock

    def has_free(self, pages: int) -> bool:
        return pages <= len(self._free)

    def evict(self, pages: int, idle_passes: int, waiting: Sequence[Prefix]) -> bool:
        """Evict until `pages` are free, if enough have not been touched for `idle_passes`.

        The least recently used go first, and then those of `waiting` requests, from the last.
        """
        numbers = np.fromiter(self._pages, np.int64)
        is_idle = self._last_used[numbers] <= self._clock - idle_passes
        if (missing := pages - len(self._free)) > is_idle.sum():
            return False
        rank = np.zeros(self.page_count, np.int64)
        for place, prefix in enumerate(reversed(waiting), 1):
            rank[prefix.page.path] = place
        idle = numbers[is_idle]
        # Among pages of equal worth the deepest goes first, so children go before their parents.
        idle = idle[np.lexsort((-self.starts[idle], self._last_used[idle], rank[idle]))]
        # Ranking is slow, so free more at once where no waiting request needs them.
        spare = min(int((rank[idle] == 0).sum()), self.page_count // 16)
        for number in idle[: max(missing, spare)].tolist():
            self._release(self._pages[number])
        return True

    def clear(self) -> None:
        for number in sorted(self._pages, reverse=True):
            self._release(self._pages[number])
        self._free.sort(reverse=True)

    def _room_after(self, prefix: Prefix) -> int:
        is_at_end = prefix.page.parent and prefix.used == len(prefix.page.tokens)
        return self.page_size - prefix.used if is_at_end else 0

    def _new_page(self, parent: Prefix) -> Page:
        number = self._free.pop()
        page = Page(number, parent, parent.length, np.append(parent.page.path, np.int32(number)))
        self._pages[number], self.starts[number] = page, page.start
        self._last_used[number] = self._clock
        self.pages_touched = max(self.pages_touched, number + 1)
        return page

    def _release(self, page: Page) -> None:
        if page.parent and page.tokens:
            parent, used = page.parent
            if parent.children.get((used, page.tokens[0])) is page:
                del parent.children[used, page.tokens[0]]
        page.is_evicted = True
        del self._pages[page.number]
        self._free.append(page.number)
