"""The sampler's weights and caches on a device, and the launches of its programs."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from mtrl_jax.model.config import Attention, ModelConfig
from mtrl_jax.model.placement import Placement, compile_all
from mtrl_jax.model.transformer import Weights
from mtrl_jax.sampling import forward
from mtrl_jax.sampling.forward import Draws, PassInputs, SamplerWeights
from mtrl_jax.sampling.shapes import Shapes
from mtrl_jax.sampling.weight_layout import WeightLayout


class ModelRunner:
    def __init__(
        self, config: ModelConfig, placement: Placement, shapes: Shapes, pages: int, states: int
    ) -> None:
        """Its caches hold at most `pages` pages and `states` recurrent states."""
        self.config, self.placement = config, placement
        self._page_size, self._most_pages, self._states = shapes.page_size, pages, states
        self.page_count = min(pages, shapes.first_pages or pages)
        """How many pages they hold now."""
        self.caches: list[forward.Cache] = []
        self.weights = SamplerWeights({}, [], [])
        self._layout = WeightLayout(config, placement)
        self._most_tokens = shapes.token_counts[-1]
        self._extend = placement.jit(forward.extend_padded, config, self._most_tokens, donate=(2,))
        self._draw = placement.jit(forward.draw, config)
        self._decode_steps = placement.jit(forward.decode_steps, config, donate=(3,))

    def load(self, weights: Weights) -> None:
        config = self.config
        self.weights = SamplerWeights({}, [], [])  # old copies go first
        self.weights = self._layout.of(weights)
        # A pass that failed may have used the caches up.
        if not self.caches or any(array.is_deleted() for array in jax.tree.leaves(self.caches)):
            sizes = self.page_count, self._page_size, self._states
            self.caches = [
                self.placement.jit(forward.empty_cache, config, mixer, *sizes)()
                for mixer in config.mixers
            ]

    def grow_to(self, pages: int) -> None:
        while self.page_count < pages:
            self.page_count = min(2 * self.page_count, self._most_pages)
            grow = self.placement.jit(forward.grow_cache, self.page_count)
            for layer, mixer in enumerate(self.config.mixers):
                if isinstance(mixer, Attention):
                    # Waiting keeps one old cache alive at a time.
                    self.caches[layer] = jax.block_until_ready(grow(self.caches[layer]))

    def launch(self, inputs: PassInputs, draws: Draws | None) -> Array:
        """Queues a pass without waiting. With `draws`, the result is [steps, 3, draws]."""
        if len(inputs.slots) > 1:
            drawn, self.caches = self._decode_steps(self.weights, inputs, draws, self.caches)
            return drawn
        hidden, self.caches = self._extend(self.weights, inputs, self.caches)
        if draws is None:
            return hidden
        return self._draw(self.weights.outer, hidden, draws)

    def compile(self, passes: Sequence[tuple[PassInputs, Draws]], draws: Sequence[Draws]) -> None:
        """Compiles side by side the programs for passes and draws of these shapes."""
        shape, sharding = (self._most_tokens, self.config.width), self.placement.sharding((), ())
        hidden = jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)

        def lowered() -> Iterator[Any]:
            for inputs, its_draws in passes:
                if len(inputs.slots) == 1:
                    yield self._extend.lower(self.weights, inputs, self.caches)
                else:
                    yield self._decode_steps.lower(self.weights, inputs, its_draws, self.caches)
            for its_draws in draws:
                yield self._draw.lower(self.weights.outer, hidden, its_draws)

        compile_all(lowered())
