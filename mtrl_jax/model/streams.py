"""Two series of programs at once on one CPU.

XLA spreads each product over the cores, which gains little for attention's small ones. Programs
that two threads queue run side by side, and each keeps its data in one core's cache.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import TypeVar

import jax

from mtrl_jax.model.placement import Placement

Item = TypeVar("Item")
State = TypeVar("State")


def stream_count(placement: Placement) -> int:
    return 2 if placement.on_cpu and jax.local_device_count() == 1 else 1


def share_by_cost(items: Sequence[Item], costs: Sequence[float], parts: int) -> list[list[Item]]:
    """Parts that cost about the same. The dearest item goes first, each to the cheapest part."""
    shares: list[list[Item]] = [[] for _ in range(parts)]
    totals = [0.0] * parts
    for index in sorted(range(len(items)), key=lambda index: -costs[index]):
        cheapest = totals.index(min(totals))
        shares[cheapest].append(items[index])
        totals[cheapest] += costs[index]
    return shares


class Streams:
    def __init__(self) -> None:
        self._helper = ThreadPoolExecutor(1, "mtrl-stream")

    def fold(
        self,
        step: Callable[[State, Item], State],
        series: Sequence[Sequence[Item]],
        states: Sequence[State],
    ) -> list[State]:
        """Takes each state through its own series of items."""
        has_ended = Event()

        def run(items: Sequence[Item], state: State) -> State:
            for item in items:
                state = state if has_ended.is_set() else step(state, item)
            return state

        first, *others = zip(series, states, strict=True)
        futures = [self._helper.submit(run, *other) for other in others]
        try:
            return [run(*first), *(future.result() for future in futures)]
        finally:
            has_ended.set()  # after an interrupt, the helper must not work on
