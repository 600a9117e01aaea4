"""One step of generation: the next token of many requests, with shared tokens computed once."""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from mtrl_jax.algorithms.packing import pad
from mtrl_jax.algorithms.prefix_tree import build_tree, sort_key
from mtrl_jax.errors import RunError
from mtrl_jax.model.attention import plan_visibility
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import Weights, output_embedding
from mtrl_jax.records import Sample, Sampling
from mtrl_jax.sampling import kv_pool
from mtrl_jax.sampling.prefix_cache import ROOT, PrefixCache
from mtrl_jax.sampling.protocol import Watcher

DRAW_SIZES = (8, 16, 32, 128)
MAX_REQUESTS = DRAW_SIZES[-1]
GREEDY_BELOW = 1e-6
GRACE_STEPS = 16
"""How long a prompt waits rather than evict a context whose episode may be calling a tool."""


class Shapes(NamedTuple):
    tiles: dict[int, int]
    """The numbers of tokens that a step is padded to, and the queries per attention product."""
    block: int


# A tile's queries all meet the keys of any one of them, so small tiles waste least.
CPU_SHAPES = Shapes({8: 8, 16: 16, 32: 16, 64: 16, 128: 16, 256: 32}, block=256)
ACCELERATOR_SHAPES = Shapes({32: 32, 128: 128, 512: 512, 2048: 512}, block=4096)


class Request:
    """A turn being generated."""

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

    def sample(self) -> Sample:
        prompt, ids = self.tokens[: self.prompt_length], self.tokens[self.prompt_length :]
        cached = max(self.prompt_length - self.prefilled, 0)
        return Sample(prompt, ids, self.logprobs, self.version, self.entropy, cached)


class Decoder:
    def __init__(
        self, config: ModelConfig, stop_ids: Collection[int], capacity: int, placement: Placement
    ) -> None:
        self.config, self.stop_ids = config, stop_ids
        self.placement = placement
        self._tiles, self._block = CPU_SHAPES if placement.on_cpu else ACCELERATOR_SHAPES
        self.capacity = -(-capacity // self._block) * self._block
        self._extend_pool = placement.jit(kv_pool.extend_pool, config, donate=(2,))
        self._draw = placement.jit(kv_pool.draw, config)
        self.tokens_computed = 0
        self._pool: jax.Array | None = None
        self._generation = 0

    def load(self, weights: Weights, version: int) -> None:
        """Switch weights. The cache goes with the old ones; open requests are prefilled again."""
        self._weights, self._version = weights, version
        self._cache = PrefixCache(self.capacity)
        self._generation += 1
        if self._pool is None or self._pool.is_deleted():
            self._pool = self.placement.jit(kv_pool.empty_pool, self.config, self.capacity)()
            self._compile()

    def step(self, requests: Sequence[Request]) -> None:
        """Advance as many requests as fit in one step and in the pool, the first ones first."""
        running, new_slots = self._admit(requests)
        # By tokens, not slots: rounding must not depend on where things happen to be stored.
        running.sort(key=lambda request: request.sort_key[: 4 * len(request.path)])
        new, rows = self._lay_out(running, new_slots)
        hidden, self._pool = self._extend_pool(self._weights, new, self._pool)
        self.tokens_computed += len(new_slots)
        if ready := [request for request in running if len(request.path) == len(request.tokens)]:
            self._draw_next(ready, np.asarray(hidden), rows)

    def _admit(self, requests: Sequence[Request]) -> tuple[list[Request], dict[int, int]]:
        """The requests that run now, and the token of each slot that they need computed."""
        cache = self._cache
        cache.tick()
        running: list[Request] = []
        new_slots: dict[int, int] = {}
        for index, request in enumerate(requests[:MAX_REQUESTS]):
            if len(new_slots) == max(self._tiles):
                break
            known = self._cached_path(request)
            cache.touch(known)
            tokens = request.tokens[len(known) :]
            if cache.free < len(tokens):
                # All or nothing: part of a prompt would be evicted again by the requests ahead.
                if cache.unused_for(GRACE_STEPS if index and len(tokens) > 1 else 1) < len(tokens):
                    break
                cache.evict(len(tokens), list(map(self._cached_path, requests[index + 1 :])))
                self._generation += 1
            tokens = tokens[: max(self._tiles) - len(new_slots)]
            slots = cache.insert(_tip(known), tokens)
            if not request.logprobs:
                request.prefilled += sum(slot not in new_slots for slot in slots)
            new_slots.update(zip(slots, tokens, strict=True))
            request.path = np.append(known, np.array(slots, np.int32))
            cache.touch(request.path)
            running.append(request)
        for request in running:
            request.generation = self._generation
        return running, new_slots

    def _cached_path(self, request: Request) -> np.ndarray:
        known = request.path if request.generation == self._generation else request.path[:0]
        # The last token is always computed, for its hidden state.
        found = self._cache.match(_tip(known), request.tokens[len(known) : -1])
        return np.append(known, np.array(found, np.int32)) if found else known

    def _lay_out(
        self, running: Sequence[Request], new_slots: dict[int, int]
    ) -> tuple[kv_pool.NewTokens, dict[int, int]]:
        """The step's arrays, and each new slot's row in them."""
        tree = build_tree([request.path for request in running])
        nodes = np.flatnonzero(np.isin(tree.values, list(new_slots), kind="table")).astype(np.int32)
        slots = tree.values[nodes].tolist()
        size = next(size for size in self._tiles if size >= len(slots))
        first = np.arange(self.capacity, dtype=np.int32)
        end = pad(tree.subtree_end, self.capacity)
        new = kv_pool.NewTokens(
            tokens=pad(np.array([new_slots[slot] for slot in slots], np.int32), size),
            positions=pad(tree.depths[nodes], size),
            slots=pad(tree.values[nodes], size, self.capacity),
            key_slots=pad(tree.values, self.capacity, tree.values[0]).reshape(-1, self._block),
            view=plan_visibility(pad(nodes, size, -1), first, end, self._tiles[size], self._block),
        )
        return new, {slot: row for row, slot in enumerate(slots)}

    def _draw_next(self, ready: list[Request], hidden: np.ndarray, rows: dict[int, int]) -> None:
        keys = [(rows[_tip(r.path)], r.sampling.temperature, r.sampling.top_p) for r in ready]
        distinct = {key: index for index, key in enumerate(sorted(set(keys)))}
        sources, temperatures, top_ps = np.array(list(distinct), np.float32).T
        size = next(size for size in DRAW_SIZES if size >= len(distinct))
        uniforms = np.zeros((MAX_REQUESTS, 2), np.float32)
        uniforms[: len(ready)] = [(r.random.random(), r.random.random()) for r in ready]
        chosen = pad(np.array([distinct[key] for key in keys], np.int32), MAX_REQUESTS)
        draws = kv_pool.Draws(pad(temperatures, size, 1), pad(top_ps, size, 1), chosen, uniforms)
        head = output_embedding(self.config, self._weights)
        drawn = self._draw(head, hidden[pad(sources.astype(int), size)], draws)
        columns = (np.asarray(column).tolist() for column in drawn)
        for request, token, logprob, entropy in zip(ready, *columns, strict=False):
            if not math.isfinite(logprob):
                raise RunError("The model's logits are not finite.")
            if not request.logprobs:
                request.version = self._version
            request.tokens.append(token)
            request.sort_key += token.to_bytes(4, "big")
            request.logprobs.append(logprob)
            request.entropy += entropy
            at_cap = len(request.logprobs) == request.sampling.max_tokens
            request.done = at_cap or token in self.stop_ids
            if request.watch and request.watch(request.tokens[request.prompt_length :]):
                request.done = True

    def _compile(self) -> None:
        """Meet every shape now, so that no rollout's timeout pays for compiling."""
        for size in sorted({*self._tiles, *DRAW_SIZES}):
            count = min(size, MAX_REQUESTS)
            # Distinct temperatures make distinct distributions of one shared prompt.
            self._cache = PrefixCache(self.capacity)
            self.step([Request([0] * size, Sampling(1, 1 + i), 0) for i in range(count)])
        self._cache, self.tokens_computed = PrefixCache(self.capacity), 0


def _tip(path: np.ndarray) -> int:
    return int(path[-1]) if len(path) else ROOT
