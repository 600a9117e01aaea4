"""One step of generation: the next token of many requests, with shared tokens computed once."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from mtrl_jax.algorithms.packing import pad
from mtrl_jax.algorithms.prefix_tree import build_tree
from mtrl_jax.errors import RunError
from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.kept import TOKENS_PER_STATE
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import Weights
from mtrl_jax.records import Sampling
from mtrl_jax.sampling.cached_model import CachedModel, NewTokens
from mtrl_jax.sampling.prefix_cache import PrefixCache, tip
from mtrl_jax.sampling.request import Request
from mtrl_jax.sampling.rounds import Tier, blank_rounds, plan_rounds
from mtrl_jax.sampling.stages import Draws
from mtrl_jax.sampling.state_cache import StateCache

DRAW_SIZES = (8, 16, 32, 128)
MAX_REQUESTS = DRAW_SIZES[-1]
FEWEST_STATES = 33
GRACE_STEPS = 16
"""How long a prompt waits rather than evict a context whose episode may be calling a tool."""


class Shapes(NamedTuple):
    sizes: tuple[int, ...]
    """The numbers of tokens that a step is padded to."""
    tiers: Sequence[Tier]
    side_by_side: int = 4
    """How many single tokens a recurrent layer takes at once."""
    chain: int = 32
    """And how many tokens of one prompt."""


# A CPU's rounds should stay in its cache, and an accelerator's should keep it busy.
CPU_SHAPES = Shapes(
    (8, 16, 32, 64, 128, 192, 256),
    [
        Tier(256, 160, [(1, 512), (1, 256)]),
        Tier(64, 40, [(1, 512), (1, 128)]),
        Tier(16, 4, [(1, 1024), (1, 512), (1, 128), (4, 128)]),
        Tier(1, 1, [(16, 128), (16, 48), (2, 512)]),
    ],
)
ACCELERATOR_SHAPES = Shapes(
    (32, 128, 512, 2048),
    [
        Tier(128, 48, [(1, 1024), (16, 512), (4, 2048)]),
        Tier(8, 2, [(16, 1024), (16, 128), (2, 4096)]),
        Tier(1, 1, [(128, 256), (32, 1024), (32, 128), (4, 4096)]),
    ],
    side_by_side=32,
    chain=256,
)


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
        self.capacity, self._most_tokens = capacity, self._shapes.sizes[-1]
        states = self.state_count = max(FEWEST_STATES, 1 + capacity // TOKENS_PER_STATE)
        self.model = CachedModel(config, placement, capacity, states, self._most_tokens)
        self.tokens_computed = 0
        self._generation = self._version = 0
        self._empty_caches()

    def load(self, weights: Weights, version: int) -> None:
        """Switch weights. The cache goes with the old ones; open requests are prefilled again."""
        is_first, self._version = not self.model.pools, version
        self.model.load(weights)
        if is_first:
            self._compile()
        self._empty_caches()
        self._generation += 1

    def step(self, requests: Sequence[Request]) -> None:
        """Advance as many requests as fit in one step and in the pool, the first ones first."""
        running, new, rows = self.plan(requests)
        outputs = self.model.extend(new)
        self.tokens_computed += len(rows)
        if ready := [request for request in running if len(request.path) == len(request.tokens)]:
            self._draw_next(ready, outputs, rows)
        else:
            outputs.block_until_ready()  # the sampler times its steps

    def plan(self, requests: Sequence[Request]) -> tuple[list[Request], NewTokens, dict[int, int]]:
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
        # Each reply in progress keeps room for its next token, so that no prompt stalls it.
        is_replying = [
            own.pending == 1 and own.generation == self._generation
            for own in requests[:MAX_REQUESTS]
        ]
        for index, request in enumerate(requests[:MAX_REQUESTS]):
            room = self._most_tokens - len(new_slots)
            room = max(room - sum(is_replying[index + 1 :]), min(room, is_replying[index]))
            if not room and any(is_replying[index:]):
                continue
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
    ) -> tuple[NewTokens, dict[int, int]]:
        tree = build_tree([request.path for request in running])
        nodes = np.flatnonzero(np.isin(tree.values, list(new_slots), kind="table")).astype(np.int32)
        slots = tree.values[nodes].tolist()
        size = next(size for size in self._shapes.sizes if size >= len(slots))
        rows = {slot: row for row, slot in enumerate(slots)}
        most, (_, tiers, *abreast) = self._most_tokens, self._shapes
        new = NewTokens(
            tokens=pad(np.array([new_slots[slot] for slot in slots], np.int32), size),
            positions=pad(tree.depths[nodes], size),
            slots=pad(tree.values[nodes], size, self.capacity),
            rounds={
                w: plan_rounds(tree, nodes, w, tiers, most) for w in self.config.sliding_windows
            },
            pieces=self._states.finish_step(rows, most, *abreast) if self._states else [],
        )
        return new, rows

    def _draw_next(self, ready: list[Request], outputs: Array, rows: dict[int, int]) -> None:
        keys = [(rows[tip(r.path)], r.sampling.temperature, r.sampling.top_p) for r in ready]
        distinct = {key: index for index, key in enumerate(sorted(set(keys)))}
        sources, temperatures, top_ps = np.array(list(distinct), np.float32).T
        size = next(size for size in DRAW_SIZES if size >= len(distinct))
        uniforms = np.zeros((MAX_REQUESTS, 2), np.float32)
        uniforms[: len(ready)] = [(r.random.random(), r.random.random()) for r in ready]
        chosen = pad(np.array([distinct[key] for key in keys], np.int32), MAX_REQUESTS)
        draws = Draws(pad(temperatures, size, 1), pad(top_ps, size, 1), chosen, uniforms)
        drawn = self.model.draw(outputs, pad(sources.astype(np.int32), MAX_REQUESTS), draws)
        results = np.asarray(drawn).T.tolist()
        for request, (number, logprob, entropy) in zip(ready, results, strict=False):
            token = int(number)
            if not math.isfinite(logprob):
                raise RunError("The model's logits are not finite.")
            if not request.logprobs:
                request.version = self._version
            request.add_token(token)
            request.logprobs.append(logprob)
            request.entropy += entropy
            at_cap = len(request.logprobs) == request.sampling.max_tokens
            stop_ids = request.sampling.stop_ids
            request.done = at_cap or token in (self.stop_ids if stop_ids is None else stop_ids)
            if request.watch and request.watch(request.tokens[request.prompt_length :]):
                request.done = True

    def _compile(self) -> None:
        """Meet every shape now, so that no rollout's timeout pays for compiling."""
        for size in sorted({1, *self._shapes.sizes, *DRAW_SIZES}):
            # Distinct temperatures make distinct distributions of one shared prompt.
            temperatures = range(1, 1 + min(size, MAX_REQUESTS))
            self._empty_caches()
            self.step(
                [Request([0] * min(size, self.capacity), Sampling(1, t), 0) for t in temperatures]
            )
        self._empty_caches()
        _, new, _ = self.plan([Request([0], Sampling(1), 0)])
        blanks = blank_rounds(self._shapes.tiers, self._most_tokens)
        self.model.extend(new._replace(rounds=dict.fromkeys(new.rounds, blanks)))
        self.tokens_computed = 0

    def _empty_caches(self) -> None:
        self._cache = PrefixCache(self.capacity)
        is_recurrent = self.config.is_recurrent
        self._states = StateCache(self.capacity, self.state_count) if is_recurrent else None
