"""What the rest of the package needs of a sampler."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from mtrl_jax.records import Sample, Sampling

Watcher = Callable[[Sequence[int]], bool]
"""Sees a reply's ids as they grow, and says whether to stop."""


class Sampler(Protocol):
    @property
    def counts(self) -> Mapping[str, int]:
        """What it knows of its work so far: `sampled` tokens, and the `passes` that they took."""

    async def generate(
        self,
        prompt_ids: Sequence[int],
        sampling: Sampling,
        seed: int,
        watch: Watcher | None,
        episode: int,
        turn: int,
    ) -> Sample:
        """One reply, with the log-prob of each of its ids."""

    def publish(self, weights: Any, version: int) -> None:
        """Use these weights from now on. Open requests carry on."""

    def draft_from(self, samples: Sequence[Sample]) -> None:
        """A hint that the next replies will be like these."""

    def expect(self, requests: int) -> None:
        """A hint of how many requests can be open at once."""

    def close(self) -> None: ...


class Versioned(Protocol):
    """A policy, as far as a sampler cares."""

    @property
    def weights(self) -> Any: ...

    @property
    def version(self) -> int: ...
