"""One pass of generation on one replica of the model: schedule, draft, launch, and accept."""

import math
from collections import Counter
from collections.abc import Sequence

import jax
import numpy as np

from mtrl_jax.errors import RunError
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.kept import TOKENS_PER_STATE
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import Weights
from mtrl_jax.sampling.drafter import Drafter, Guess
from mtrl_jax.sampling.forward import Draws, PassInputs
from mtrl_jax.sampling.layout import lay_out_draws, lay_out_runs, lay_out_tokens
from mtrl_jax.sampling.model_runner import ModelRunner
from mtrl_jax.sampling.page_cache import PageCache
from mtrl_jax.sampling.paged_attention import uses_kernel
from mtrl_jax.sampling.request import Request
from mtrl_jax.sampling.scheduler import Chunk, Scheduler
from mtrl_jax.sampling.shapes import (
    ACCELERATOR_SHAPES,
    CPU_SHAPES,
    HOPPER_SHAPES,
    Shapes,
    padded_size,
)
from mtrl_jax.sampling.state_cache import StateCache

FEWEST_STATES = 33
USUAL_ROLLOUTS = 256
WORTH_A_LAUNCH = 0.5
"""Drafts replace a launch of several steps if they promise this many more tokens a rollout."""


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        capacity: int,
        placement: Placement,
        draft_tokens: int = 0,
        shapes: Shapes | None = None,
    ) -> None:
        """Its cache holds `capacity` tokens."""
        self.config, self.capacity = config, capacity
        self.shapes = shapes or _shapes_for(config, placement)
        self.cache = PageCache(math.ceil(capacity / self.shapes.page_size), self.shapes.page_size)
        self.state_count = max(FEWEST_STATES, 1 + capacity // TOKENS_PER_STATE)
        self.runner = ModelRunner(
            config, placement, self.shapes, self.cache.page_count, self.state_count
        )
        # A recurrent state cannot be taken back to where a draft or a reply turns out to end.
        self._draft_tokens = 0 if config.is_recurrent else draft_tokens
        self._steps = 1 if config.is_recurrent else self.shapes.steps
        if self.shapes.page_readers:
            self._draft_tokens = min(self._draft_tokens, self.shapes.page_readers - 1)
        self.drafter = Drafter()
        self.counts: Counter[str] = Counter()
        """`computed` tokens, `sampled` tokens, and the `passes` in which each request drew any."""
        self._version = 0
        self._queued: jax.Array | None = None
        self._empty_caches()

    def load(self, weights: Weights, version: int) -> None:
        """Switch weights. The cache goes with the old ones; open requests are prefilled again."""
        self._version = version
        self.runner.load(weights)
        self._empty_caches()

    def compile(self) -> None:
        """Compile the usual shapes now, so that no step stalls on its first pass of a shape."""
        shapes = self.shapes
        passes = [self._lay_out([], size, 1) for size in shapes.token_counts]
        if self._steps > 1:
            sizes = [size for size in shapes.token_counts if size <= USUAL_ROLLOUTS]
            passes += [self._lay_out([], size, self._steps) for size in sizes]
        draws = [
            Draws(
                rows=np.zeros(logits, np.int32),
                temperatures=np.ones(logits, np.float32),
                top_ps=None,
                distributions=np.zeros(count, np.int32),
                uniforms=np.zeros((1, count, 2), np.float32),
            )
            for logits in shapes.logit_counts
            for count in shapes.draw_counts
            if count >= logits
        ]
        self.runner.compile(passes, draws)

    def step(self, requests: Sequence[Request]) -> None:
        """Advance as many requests as fit in one pass and in the cache, the first ones first."""
        chunks = self._scheduler.schedule(requests)
        # Attention reads a page once for neighbouring queries.
        chunks.sort(key=lambda chunk: chunk.end.page.path.tobytes())
        guesses = self._guess(chunks)
        steps = self._reserve_steps(chunks, guesses, requests)
        if steps == 1:
            self._reserve_drafts(chunks, guesses, requests)
        tokens = sum(len(chunk.tokens) + len(chunk.draft) for chunk in chunks)
        self.counts["computed"] += tokens * steps
        if states := self._scheduler.states:
            tokens = sum(states.padded_length(len(chunk.tokens)) for chunk in chunks)
        self.runner.grow_to(self.cache.pages_touched)
        inputs, draws = self._lay_out(chunks, padded_size(tokens, self.shapes.token_counts), steps)
        if not any(chunk.requests for chunk in chunks):
            # Nothing is read back, so the host plans the next pass while this one runs.
            queued = self.runner.launch(inputs, None)
            self.wait()
            self._queued = queued
            return
        drawn = jax.device_get(self.runner.launch(inputs, draws))
        self._accept(chunks, guesses, drawn)

    def wait(self) -> None:
        """Until the device has finished the latest pass."""
        queued, self._queued = self._queued, None
        jax.block_until_ready(queued)

    def _guess(self, chunks: Sequence[Chunk]) -> dict[Chunk, list[Guess]]:
        """A draft for each distinct context that draws a token."""
        drawing = [chunk for chunk in chunks if chunk.requests]
        guesses = {}
        for chunk in drawing:
            request = chunk.requests[0]
            longest = min(self._draft_tokens, request.tokens_left - 1)
            guesses[chunk] = self.drafter.propose(
                request.draft_context, longest, self._least_chance(len(drawing)), request.stop_ids
            )
        return guesses

    def _least_chance(self, contexts: int) -> float:
        """A drafted token costs one token's time. If it is kept, it saves its share of a pass."""
        return contexts / (contexts + self.shapes.pass_cost)

    def _reserve_steps(
        self,
        chunks: Sequence[Chunk],
        guesses: dict[Chunk, list[Guess]],
        requests: Sequence[Request],
    ) -> int:
        """How many steps to take in one launch. That needs rollouts that are all running apart."""
        steps = self._steps
        if steps == 1 or len(chunks) < len(requests):
            return 1
        if any(len(chunk.tokens) > 1 or not chunk.requests for chunk in chunks):
            return 1
        promised = sum(guess.chance for draft in guesses.values() for guess in draft)
        most_left = max(request.tokens_left for request in requests)
        if promised >= WORTH_A_LAUNCH * len(chunks) or most_left < steps / 2:
            return 1
        return steps if self._scheduler.reserve(dict.fromkeys(chunks, steps - 1), requests) else 1

    def _reserve_drafts(
        self,
        chunks: Sequence[Chunk],
        guesses: dict[Chunk, list[Guess]],
        requests: Sequence[Request],
    ) -> None:
        """Takes the likeliest guesses, up to the size of pass that gains the most time."""
        ranked = [(guess, chunk) for chunk, draft in guesses.items() for guess in draft]
        if not ranked:
            return
        ranked.sort(key=lambda pair: -pair[0].chance)
        savings = np.cumsum([0, *(guess.chance for guess, _ in ranked)])
        savings /= self._least_chance(len(guesses))
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        rooms = [size - tokens for size in self.shapes.token_counts if size >= tokens]
        room = max(rooms, key=lambda room: savings[min(room, len(ranked))] - room)
        draws_left = self.shapes.draw_counts[-1] - sum(len(chunk.requests) for chunk in chunks)
        lengths = Counter[Chunk]()
        for _, chunk in ranked[:room]:
            draws_left -= len(chunk.requests)
            if draws_left < 0:
                break
            lengths[chunk] += 1
        if self._scheduler.reserve(lengths, requests):
            for chunk, length in lengths.items():
                chunk.draft = [guess.token for guess in guesses[chunk][:length]]

    def _lay_out(self, chunks: Sequence[Chunk], size: int, steps: int) -> tuple[PassInputs, Draws]:
        page_count, windows = self.runner.page_count, self.config.sliding_windows
        inputs = lay_out_tokens(chunks, size, steps, self.cache, page_count, windows, self.shapes)
        if states := self._scheduler.states:
            inputs = inputs._replace(runs=lay_out_runs(chunks, size, states, self.shapes))
        return inputs, lay_out_draws(chunks, size, steps, self.shapes)

    def _accept(
        self, chunks: Sequence[Chunk], guesses: dict[Chunk, list[Guess]], drawn: np.ndarray
    ) -> None:
        """Gives each request its draws, and the cache the tokens that any of them kept."""
        steps = len(drawn)
        count = steps * sum(len(chunk.requests) * (1 + len(chunk.draft)) for chunk in chunks)
        by_request = drawn.transpose(1, 2, 0).reshape(3, -1)[:, :count]
        if not np.isfinite(by_request[1]).all():
            raise RunError("The model's logits are not finite.")
        draws = list(zip(by_request[0].astype(int).tolist(), *by_request[1:].tolist(), strict=True))
        first = 0
        for chunk, guessed in guesses.items():
            width, longest = steps + len(chunk.draft), list[int]()
            for request in chunk.requests:
                if not request.ids:
                    request.version = self._version
                kept = request.accept(draws[first : first + width], chunk.draft)
                first += width
                longest = max(longest, kept, key=len)
                self.counts["sampled"] += len(kept)
                self.counts["passes"] += len(kept) if steps > 1 else 1
                if request.done and self._draft_tokens:
                    self.drafter.learn(request.prompt_ids, request.ids)
            self.drafter.score(guessed, longest)
            # The last kept token has not been computed.
            end = self.cache.fill(chunk.end, chunk.reserved, longest[:-1])
            for request in chunk.requests:
                request.cached = end.cut_to(len(request.tokens) - 1)

    def _empty_caches(self) -> None:
        self.cache.clear()
        states = StateCache(self.state_count, self.shapes.chunk_tokens)
        self._scheduler = Scheduler(
            self.cache, states if self.config.is_recurrent else None, self.shapes
        )


def _shapes_for(config: ModelConfig, placement: Placement) -> Shapes:
    if uses_kernel(config):
        return HOPPER_SHAPES
    return CPU_SHAPES if placement.on_cpu else ACCELERATOR_SHAPES
