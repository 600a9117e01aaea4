"""A turn being generated."""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mtrl_jax.algorithms.prefix_tree import sort_key
from mtrl_jax.records import Sample, Sampling
from mtrl_jax.sampling.protocol import Watcher

GREEDY_BELOW = 1e-6


class Request:
    def __init__(
        self,
        prompt_ids: Sequence[int],
        sampling: Sampling,
        seed: int,
        watch: Watcher | None = None,
        lane: int = 0,
    ) -> None:
        self.watch, self.lane = watch, lane
        self.seed, self.random = seed, random.Random(seed)
        # Float32 would overflow or round to 0, and fail the whole step.
        is_greedy = min(sampling.temperature, sampling.top_p) < GREEDY_BELOW
        self.sampling = replace(sampling, temperature=0, top_p=1) if is_greedy else sampling
        self.prompt_length = len(prompt_ids)
        self.tokens = list(prompt_ids)
        self.sort_key = sort_key(prompt_ids)
        self.logprobs: list[float] = []
        self.entropy, self.version, self.prefilled, self.done = 0.0, 0, 0, False
        self.path = np.zeros(0, np.int32)
        """The slots of the tokens computed so far; valid while `generation` is the decoder's."""
        self.generation = -1

    @property
    def pending(self) -> int:
        """At most this many tokens must be computed before the next is drawn."""
        return len(self.tokens) - len(self.path)

    def add_token(self, token: int) -> None:
        self.tokens.append(token)
        self.sort_key += token.to_bytes(4, "big")

    def sample(self) -> Sample:
        prompt, ids = self.tokens[: self.prompt_length], self.tokens[self.prompt_length :]
        cached = max(self.prompt_length - self.prefilled, 0)
        return Sample(prompt, ids, self.logprobs, self.version, self.entropy, cached)
