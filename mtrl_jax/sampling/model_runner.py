"""The sampler's weights and caches on a device, and the launches of its programs."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import getitem, itemgetter

import jax
import numpy as np
from jax import Array

from mtrl_jax.model.config import Attention, ModelConfig
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import Weights
from mtrl_jax.sampling import forward
from mtrl_jax.sampling.forward import Draws, PassInputs, SamplerWeights
from mtrl_jax.sampling.shapes import Shapes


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
        self._params: Weights | None = None
        self.weights = self._frozen = SamplerWeights({}, [], [])
        self._most_tokens = shapes.token_counts[-1]
        self._extend = placement.jit(forward.extend_padded, config, self._most_tokens, donate=(2,))
        self._draw = placement.jit(forward.draw, config)
        self._decode_steps = placement.jit(forward.decode_steps, config, donate=(3,))

    def load(self, weights: Weights) -> None:
        """Frozen weights, which are the same object each time, are laid out only once."""
        config, params = self.config, weights["params"]
        if params is not self._params:
            self.weights = self._frozen = SamplerWeights({}, [], [])  # old copies go first
            self._params, self._frozen = params, self._lay_out(params)
        self.weights = self._frozen
        if "lora" in weights:
            adapters = self.placement.jit(_unstack_adapter, config)(weights["lora"])
            pairs = zip(self._frozen.layers, adapters, strict=True)
            layers = [layer | {"lora": adapter} for layer, adapter in pairs]
            self.weights = self._frozen._replace(layers=layers)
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
        weights, caches = self.weights, self.caches
        programs = [
            self._extend.lower(weights, inputs, caches)
            if len(inputs.slots) == 1
            else self._decode_steps.lower(weights, inputs, its_draws, caches)
            for inputs, its_draws in passes
        ]
        shape, sharding = (self._most_tokens, self.config.width), self.placement.sharding((), ())
        hidden = jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)
        programs += [self._draw.lower(weights.outer, hidden, its_draws) for its_draws in draws]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda program: program.compile(), programs))

    def _lay_out(self, params: Weights) -> SamplerWeights:
        """Experts stay in the stack that the learner uses, since they are most of the model."""
        outer = {
            name: params[name] for name in ("embed_tokens", "lm_head", "norm") if name in params
        }
        stacks = [reduce(getitem, stack.path, params) for stack in self.config.stacks]
        others = [
            {name: part for name, part in stack.items() if name != "experts"} for stack in stacks
        ]
        if (entries := self.placement.unstack(others)) is None:
            return SamplerWeights({"params": outer}, [{"params": {}}] * self.config.layers, stacks)
        layers = [{"params": entries[stack][number]} for stack, number in self.config.layer_places]
        experts = [{"experts": stack["experts"]} if "experts" in stack else {} for stack in stacks]
        return SamplerWeights({"params": outer}, layers, experts)


def _unstack_adapter(config: ModelConfig, lora: Weights) -> list[Weights]:
    """Each layer's factors, rounded once here and not in every pass."""
    rounded = jax.tree.map(lambda factor: factor.astype(config.dtype), lora)
    stacks = [reduce(getitem, stack.path, rounded) for stack in config.stacks]
    return [
        jax.tree.map(itemgetter(number), stacks[stack]) for stack, number in config.layer_places
    ]
