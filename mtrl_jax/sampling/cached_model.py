"""The model with its pool of cached keys, values and states. It queues a step's stages."""

from functools import partial, reduce
from operator import getitem
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from mtrl_jax.model.config import Attention, ModelConfig
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.streams import Streams, share_by_cost, stream_count
from mtrl_jax.model.transformer import Weights, output_embedding
from mtrl_jax.sampling import stages
from mtrl_jax.sampling.rounds import Round

FIRST_CPU_SLOTS = 8192
"""A CPU's pools start this small, and double when they must. Each size compiles anew."""


class NewTokens(NamedTuple):
    """Tokens to compute, from any mix of prompts and replies."""

    tokens: Any
    positions: Any
    slots: Any
    """Where in the pool each token's keys and values go; beyond it for padding."""
    rounds: dict[int, list[Round]]
    """By sliding window."""
    pieces: list[stages.Pieces]


class CachedModel:
    def __init__(
        self, config: ModelConfig, placement: Placement, capacity: int, states: int, rows: int
    ) -> None:
        """It keeps `capacity` tokens and `states` states. A step has at most `rows` tokens."""
        self.config, self._placement = config, placement
        self._capacity, self._states = capacity, states
        self._slots = min(capacity, FIRST_CPU_SLOTS) if placement.on_cpu else capacity
        self._desk_sizes, self._streams = (rows, stream_count(placement)), Streams()
        self._order = sorted(
            (layer, kind, number)
            for kind, stack in enumerate(config.stacks)
            for number, layer in enumerate(stack.layers)
        )
        self.pools: list[stages.Arrays] = []
        self.layers: list[list[tuple[Weights, Any]]] = []
        self.desks: list[stages.Desk] = []

    def load(self, weights: Weights) -> None:
        stacks = [
            {name: reduce(getitem, stack.path, own) for name, own in weights.items()}
            for stack in self.config.stacks
        ]
        self._weights, self.layers = weights, []  # any copies of the old ones go first
        self.layers = self._placement.unstack(stacks)
        # A step that failed may have used a pool up.
        if not self.pools or any(a.is_deleted() for a in jax.tree.leaves((self.pools, self.desks))):
            self.desks = [
                self._placement.jit(
                    stages.empty_desk, self.config, stack.mixer, *self._desk_sizes
                )()
                for stack in self.config.stacks
            ]
            mixers = (self.config.stacks[kind].mixer for _, kind, _ in self._order)
            sizes = self._slots, self._states
            self.pools = [
                self._placement.jit(stages.empty_pool, self.config, mixer, *sizes)()
                for mixer in mixers
            ]

    def extend(self, new: NewTokens) -> Array:
        """Add the tokens to the pool, and return the last layer's outputs. It does not wait."""
        config, jit = self.config, self._placement.jit
        while np.any((self._slots <= new.slots) & (new.slots < self._capacity)):
            self._grow()
        slots, rounds, pieces = self._placement.put(new[2:])
        embedding = self._weights["params"]["embed_tokens"]
        x, rotations = jit(stages.enter, config)(embedding, new.tokens, new.positions)
        attend = jit(stages.attend, config.dtype, donate=(2,))
        shares = {
            window: share_by_cost(own, [plan.cost for plan in own], self._desk_sizes[1])
            for window, own in rounds.items()
        }
        # Looking a program up hashes the config, which is too slow to do for each layer.
        programs = [
            (
                jit(stages.open_layer, config, stack.mixer, donate=(4, 5)),
                jit(stages.recur_pieces, stack.mixer, donate=(2, 3)),
                jit(stages.close_layer, config, stack.mixer),
            )
            for stack in config.stacks
        ]
        for layer, kind, number in self._order:
            open_layer, recur, close_layer = programs[kind]
            own = stages.LayerWeights(*self.layers[kind][number]), x, rotations[kind]
            (inputs, sums), self.pools[layer] = open_layer(
                *own, slots, self.desks[kind], self.pools[layer]
            )
            if isinstance(mixer := config.stacks[kind].mixer, Attention):
                step = partial(attend, inputs, self.pools[layer])
                sums = self._streams.fold(step, shares[mixer.sliding_window], sums)
            else:
                for plan in pieces:
                    sums, self.pools[layer] = recur(inputs, plan, sums, self.pools[layer])
            x, self.desks[kind] = close_layer(*own, sums), stages.Desk(inputs, sums)
        return x

    def draw(self, outputs: Array, rows: np.ndarray, draws: stages.Draws) -> Array:
        """`stages.draw` after these rows of `extend`'s outputs."""
        config, jit = self.config, self._placement.jit
        hidden = jit(stages.leave, config)(self._weights["params"]["norm"], outputs, rows)
        return jit(stages.draw, config)(output_embedding(config, self._weights), hidden, draws)

    def _grow(self) -> None:
        self._slots = min(2 * self._slots, self._capacity)
        for layer, kind, _ in self._order:
            if isinstance(self.config.stacks[kind].mixer, Attention):
                grown = self._placement.jit(stages.grow_pool, self._slots)(self.pools[layer])
                self.pools[layer] = jax.block_until_ready(grown)  # one old pool at a time
