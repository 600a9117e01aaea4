"""A turn being generated."""

import random
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from mtrl_jax.algorithms.prefix_tree import sort_key
from mtrl_jax.records import Sample, Sampling
from mtrl_jax.sampling.drafter import CONTEXT_TOKENS, as_text
from mtrl_jax.sampling.page_cache import Prefix
from mtrl_jax.sampling.protocol import Watcher

GREEDY_BELOW = 1e-6


class Request:
    def __init__(
        self,
        prompt_ids: Sequence[int],
        sampling: Sampling,
        seed: int,
        stop_ids: Collection[int] = (),
        watch: Watcher | None = None,
    ) -> None:
        """`stop_ids` apply unless `sampling` has its own."""
        # Float32 would overflow or round to 0, and fail the whole pass.
        is_greedy = min(sampling.temperature, sampling.top_p) < GREEDY_BELOW
        self.sampling = replace(sampling, temperature=0, top_p=1) if is_greedy else sampling
        self.stop_ids = stop_ids if sampling.stop_ids is None else sampling.stop_ids
        self.seed, self.prompt_ids, self.sort_key = seed, prompt_ids, sort_key(prompt_ids)
        self.tokens = list(prompt_ids)
        """The prompt, and the reply so far."""
        self.draft_context = as_text(prompt_ids[-CONTEXT_TOKENS:])
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.entropy, self.version, self.prefilled, self.done = 0.0, 0, 0, False
        self.cached: Prefix | None = None
        """The start of `tokens` that was computed when the request was last scheduled."""
        self._watch, self._random = watch, random.Random(seed)
        self._uniforms: list[float] = []

    @property
    def pending(self) -> int:
        """At most this many tokens must be computed before the next is drawn."""
        if self.cached is None or self.cached.page.is_evicted:
            return len(self.tokens)
        return len(self.tokens) - self.cached.length

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_tokens - len(self.ids)

    def uniforms(self, count: int) -> list[float]:
        """Two random numbers for each of the next `count` tokens.

        They belong to places in the reply, and not to passes, so drafts cannot change a sample.
        """
        start, stop = 2 * len(self.ids), 2 * (len(self.ids) + count)
        while len(self._uniforms) < stop:
            self._uniforms.append(self._random.random())
        return self._uniforms[start:stop]

    def accept(self, draws: Sequence[tuple[Any, ...]], draft: Sequence[int]) -> list[int]:
        """Keeps draws up to and including the first that leaves the draft, and returns their ids.

        A draw is a token, its log-prob and the entropy, given the draft's tokens before it. So each
        kept token is the policy's own sample.
        """
        start = len(self.ids)
        for place, (token, logprob, entropy) in enumerate(draws):
            self.ids.append(token)
            self.logprobs.append(logprob)
            self.entropy += entropy
            is_stopped = bool(self._watch and self._watch(self.ids)) or token in self.stop_ids
            self.done = is_stopped or len(self.ids) == self.sampling.max_tokens
            if self.done or (place < len(draft) and draft[place] != token):
                break
        kept = self.ids[start:]
        self.tokens += kept
        self.draft_context = self.draft_context[-CONTEXT_TOKENS:] + "".join(map(chr, kept))
        return kept

    def sample(self) -> Sample:
        cached = max(len(self.prompt_ids) - self.prefilled, 0)
        return Sample(self.prompt_ids, self.ids, self.logprobs, self.version, self.entropy, cached)
