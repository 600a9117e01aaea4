"""From the learner's stacks of layers to the sampler's arrays for each layer.

A program copies an entry each time that it takes one out of a stack. So the layers get arrays of
their own: views of the same memory on one CPU, and elsewhere copies, if there is room for them.
Experts stay in the learner's stack, since they are most of a model.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import getitem, itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import Weights
from mtrl_jax.sampling.forward import SamplerWeights
from mtrl_jax.sampling.joined import join_projections

ROOM_FOR_COPIES = 0.3
"""As a share of the devices' memory."""


class WeightLayout:
    def __init__(self, config: ModelConfig, placement: Placement) -> None:
        self._config, self._placement = config, placement
        self._views: tuple[Weights | None, list[Weights]] = None, []
        """The latest "params", which are the same object each time if frozen, and their views."""

    def of(self, weights: Weights) -> SamplerWeights:
        config, placement, params = self._config, self._placement, weights["params"]
        stacks = _stacks(config, params)
        dense = [{name: stack[name] for name in stack if name != "experts"} for stack in stacks]
        stacked = [{name: stack[name] for name in stack if name == "experts"} for stack in stacks]
        lora = _stacks(config, weights["lora"]) if "lora" in weights else [{}] * len(stacks)
        size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(dense))

        def each_layer(lay_out: Callable[..., Weights], stacks: list[Weights]) -> list[Weights]:
            program, places = placement.jit(lay_out, config), config.layer_places
            return [program(stacks[stack], lora[stack], np.int32(n)) for stack, n in places]

        if size <= ROOM_FOR_COPIES * placement.memory:
            layers = each_layer(_copied_layer if placement.sharded else _joined_layer, dense)
        else:
            layers = each_layer(_copied_layer, [{}] * len(stacks))
            if placement.on_cpu and len(placement.devices) == 1:
                views = zip(layers, self._views_of(params, dense), strict=True)
                layers = [layer | {"params": view} for layer, view in views]
            else:
                stacked = stacks
        outer = {
            name: params[name] for name in ("embed_tokens", "lm_head", "norm") if name in params
        }
        return SamplerWeights({"params": outer}, layers, stacked)

    def _views_of(self, params: Weights, stacks: list[Weights]) -> list[Weights]:
        if params is not self._views[0]:
            views = [
                jax.tree.map(partial(_view_of_entry, number), stacks[stack])
                for stack, number in self._config.layer_places
            ]
            self._views = params, jax.device_put(views, self._placement.sharding((), ()))
        return self._views[1]


def _stacks(config: ModelConfig, collection: Weights) -> list[Weights]:
    return [reduce(getitem, stack.path, collection) for stack in config.stacks]


def _copied_layer(config: ModelConfig, params: Weights, lora: Weights, number: Array) -> Weights:
    """The adapter is rounded once here, and not in every pass."""
    params, lora = jax.tree.map(itemgetter(number), (params, lora))
    return {"params": params, "lora": optax.tree.cast(lora, config.dtype)}


def _joined_layer(config: ModelConfig, params: Weights, lora: Weights, number: Array) -> Weights:
    return join_projections(config, **_copied_layer(config, params, lora, number))


def _view_of_entry(number: int, stack: Array) -> np.ndarray:
    view = np.asarray(stack)[number]
    # A program would copy stored bits to read them as bfloat16.
    return view.view(jnp.bfloat16) if view.dtype == np.uint16 else view
