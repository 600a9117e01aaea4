"""One step of generation: the next token of many requests, with shared tokens computed once."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mtrl_jax.algorithms.packing import pad
from mtrl_jax.algorithms.prefix_tree import build_tree
from mtrl_jax.errors import RunError
from mtrl_jax.model.attention import Keys, Queries, plan_visibility
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.kept import TOKENS_PER_STATE, Kept
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import Weights, output_embedding
from mtrl_jax.records import Sampling
from mtrl_jax.sampling import kv_pool
from mtrl_jax.sampling.prefix_cache import PrefixCache, tip
from mtrl_jax.sampling.request import Request
from mtrl_jax.sampling.state_cache import StateCache

DRAW_SIZES = (8, 16, 32, 128)
MAX_REQUESTS = DRAW_SIZES[-1]
FEWEST_STATES = 33
GRACE_STEPS = 16
"""How long a prompt waits rather than evict a context whose episode may be calling a tool."""


class Shapes(NamedTuple):
    tiles: dict[int, int]
    """The numbers of tokens that a step is padded to, and the queries per attention product."""
    block: int
    side_by_side: int = 4
    """How many single tokens a recurrent layer takes at once."""
    chain: int = 32
    """And how many tokens of one prompt."""


# A tile's queries all meet the keys of any one of them, so small tiles waste least.
CPU_SHAPES = Shapes({8: 8, 16: 16, 32: 16, 64: 16, 128: 16, 256: 32}, block=256)
ACCELERATOR_SHAPES = Shapes({32: 32, 128: 128, 512: 512, 2048: 512}, 4096, 32, 256)


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        stop_ids: Collection[int],
        capacity: int,
        placement: Placement,
        shapes: Shapes | None = None,
    ) -> None:
        self.config, self.stop_ids = config, stop_ids
        self.placement = placement
        self._shapes = shapes or (CPU_SHAPES if placement.on_cpu else ACCELERATOR_SHAPES)
        self._tiles, self._block = self._shapes.tiles, self._shapes.block
        self.capacity = -(-capacity // self._block) * self._block
        self.state_count = max(FEWEST_STATES, 1 + self.capacity // TOKENS_PER_STATE)
        self._extend_pool = placement.jit(kv_pool.extend_pool, config, donate=(2,))
        self._draw = placement.jit(kv_pool.draw, config)
        self.tokens_computed = 0
        self._pool: Kept = []
        self._generation = 0
        self._empty_caches()

    def load(self, weights: Weights, version: int) -> None:
        """Switch weights. The cache goes with the old ones; open requests are prefilled again."""
        self._weights, self._version = weights, version
        self._empty_caches()
        self._generation += 1
        if not self._pool or any(array.is_deleted() for array in jax.tree.leaves(self._pool)):
            sizes = self.capacity, self.state_count
            self._pool = self.placement.jit(kv_pool.empty_pool, self.config, *sizes)()
            self._compile()

    def step(self, requests: Sequence[Request]) -> None:
        """Advance as many requests as fit in one step and in the pool, the first ones first."""
        running, new, rows = self.plan(requests)
        hidden, self._pool = self._extend_pool(self._weights, new, self._pool)
        self.tokens_computed += len(rows)
        if ready := [request for request in running if len(request.path) == len(request.tokens)]:
            self._draw_next(ready, np.asarray(hidden), rows)

    def plan(
        self, requests: Sequence[Request]
    ) -> tuple[list[Request], kv_pool.NewTokens, dict[int, int]]:
        """The requests that run next, the step's arrays, and each new slot's row in them."""
        running, new_slots = self._admit(requests)
        # By tokens, not slots: rounding must not depend on where things happen to be stored.
        running.sort(key=lambda request: request.sort_key[: 4 * len(request.path)])
        return running, *self._lay_out(running, new_slots)

    def _admit(self, requests: Sequence[Request]) -> tuple[list[Request], dict[int, int]]:
        """The requests that run now, and the token of each slot that they need computed."""
        cache, states = self._cache, self._states
        cache.tick()
        running: list[Request] = []
        new_slots: dict[int, int] = {}
        for index, request in enumerate(requests[:MAX_REQUESTS]):
            room = max(self._tiles) - len(new_slots)
            if not room or (states and states.is_full):
                break
            known = self._cached_path(request)
            cache.touch(known)
            tokens = request.tokens[len(known) :]
            if cache.free < len(tokens):
                # All or nothing: part of a prompt would be evicted again by the requests ahead.
                if cache.unused_for(GRACE_STEPS if index and len(tokens) > 1 else 1) < len(tokens):
                    break
                waiting = list(map(self._cached_path, requests[index + 1 :]))
                evicted = cache.evict(len(tokens), waiting)
                if states:
                    states.forget(evicted)
                self._generation += 1
            if states:
                known, tokens = states.next_run(request, known, requests[index + 1 :], room)
            else:
                tokens = tokens[:room]
            slots = cache.insert(tip(known), tokens)
            if not request.logprobs:
                request.prefilled += sum(slot not in new_slots for slot in slots)
            new_slots.update(zip(slots, tokens, strict=True))
            request.path = np.append(known, np.array(slots, np.int32))
            cache.touch(request.path)
            if states:
                states.place_run(tip(known), tokens[0], slots)
            running.append(request)
        for request in running:
            request.generation = self._generation
        return running, new_slots

    def _cached_path(self, request: Request) -> np.ndarray:
        known = request.path if request.generation == self._generation else request.path[:0]
        # The last token is always computed, for its hidden state.
        found = self._cache.match(tip(known), request.tokens[len(known) : -1])
        return np.append(known, np.array(found, np.int32)) if found else known

    def _lay_out(
        self, running: Sequence[Request], new_slots: dict[int, int]
    ) -> tuple[kv_pool.NewTokens, dict[int, int]]:
        tree = build_tree([request.path for request in running])
        nodes = np.flatnonzero(np.isin(tree.values, list(new_slots), kind="table")).astype(np.int32)
        slots = tree.values[nodes].tolist()
        size = next(size for size in self._tiles if size >= len(slots))
        rows = {slot: row for row, slot in enumerate(slots)}
        queries = Queries(pad(nodes, size, -1), pad(tree.depths[nodes], size))
        first = np.arange(self.capacity, dtype=np.int32)
        keys = Keys(first, pad(tree.subtree_end, self.capacity), pad(tree.depths, self.capacity))
        new = kv_pool.NewTokens(
            tokens=pad(np.array([new_slots[slot] for slot in slots], np.int32), size),
            positions=queries.position,
            slots=pad(tree.values[nodes], size, self.capacity),
            key_slots=pad(tree.values, self.capacity, tree.values[0]).reshape(-1, self._block),
            views={
                window: plan_visibility(queries, keys, self._tiles[size], self._block, window)
                for window in self.config.sliding_windows
            },
            pieces=self._states.finish_step(rows, size, *self._shapes[2:]) if self._states else [],
        )
        return new, rows

    def _draw_next(self, ready: list[Request], hidden: np.ndarray, rows: dict[int, int]) -> None:
        keys = [(rows[tip(r.path)], r.sampling.temperature, r.sampling.top_p) for r in ready]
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
            self._empty_caches()
            self.step([Request([0] * size, Sampling(1, 1 + i), 0) for i in range(count)])
        self._empty_caches()
        self.tokens_computed = 0

    def _empty_caches(self) -> None:
        self._cache = PrefixCache(self.capacity)
        is_recurrent = self.config.is_recurrent
        self._states = StateCache(self.capacity, self.state_count) if is_recurrent else None
