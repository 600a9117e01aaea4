"""What layers keep about earlier tokens, for the sampler's cache and the learner's trunks."""

import math
from typing import Any

from mtrl_jax.model.config import Attention, ModelConfig
from mtrl_jax.model.recurrence import state_shapes

TOKENS_PER_STATE = 512
"""A cache has room for one recurrent state for each so many tokens."""

Kept = list[dict[str, Any]]
"""For each stack, `kv` [layers, tokens, ...] or the parts of a state [layers, states, ...]."""


def kept_shapes(config: ModelConfig, tokens: int, states: int) -> Kept:
    return [
        {"kv": (len(stack.layers), tokens, 2, mixer.kv_heads, mixer.head_size)}
        if isinstance(mixer := stack.mixer, Attention)
        else {name: (len(stack.layers), states, *own) for name, own in state_shapes(mixer).items()}
        for stack in config.stacks
    ]


def kept_values(config: ModelConfig, tokens: int, states: int) -> int:
    shapes = kept_shapes(config, tokens, states)
    return sum(math.prod(shape) for own in shapes for shape in own.values())
