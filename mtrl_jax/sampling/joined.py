"""A layer's projections, laid out for the sampler on an accelerator.

A step of decoding takes the time of its many small kernels more than that of their arithmetic. So
the projections that read the same input become one matrix, with their adapters' A factors as its
last rows, and their B factors become one block-diagonal matrix. A layer with LoRA then takes 8
products in place of 21, for the same result.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import block_diag

from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.families import FUSED_MLP, QKV, RECURRENT_INPUTS
from mtrl_jax.model.precision import linear
from mtrl_jax.model.transformer import Weights

_ALONE = ("o_proj", "out_proj", "down_proj", *sorted(FUSED_MLP))
GROUPS = (QKV, RECURRENT_INPUTS, {"gate_proj", "up_proj"}, *({name} for name in _ALONE))
PROJECTIONS = frozenset().union(*GROUPS)
ROW_MULTIPLE = 16
"""XLA would pad a matrix of another height itself, by copying it in every pass."""

Group = tuple[tuple[str, int], ...]
"""The names and the output sizes of projections that read the same input."""


class Joined(NamedTuple):
    weight: Array  # [outputs + ranks, inputs]
    lora_b: Array  # [outputs, ranks]
    biases: dict[str, Array]


def join_projections(config: ModelConfig, params: Weights, lora: Weights) -> Weights:
    """One layer's weights: the "joined" projections by `Group`, and its other "params"."""
    joined: dict[Group, Joined] = {}
    for same_input in GROUPS:
        if names := sorted(same_input & params.keys()):
            group = tuple((name, len(params[name]["weight"])) for name in names)
            joined[group] = _join(config, names, params, lora)
    others = {name: part for name, part in params.items() if name not in PROJECTIONS}
    return {"params": others, "joined": joined}


class JoinedProjections:
    """Takes the place of a layer's projections for one call of the layer."""

    def __init__(self, config: ModelConfig, joined: dict[Group, Joined]) -> None:
        self._config, self._joined = config, joined
        self._outputs: dict[str, Array] = {}

    def __call__(self, name: str, x: Array) -> Array:
        if name not in self._outputs:
            group = next(group for group in self._joined if name in dict(group))
            self._outputs |= _project(self._config, group, self._joined[group], x)
        return self._outputs[name]


def _join(config: ModelConfig, names: list[str], params: Weights, lora: Weights) -> Joined:
    weights, a_factors, b_factors = [params[name]["weight"] for name in names], [], []
    for name, weight in zip(names, weights, strict=True):
        a_factors.append(lora[name]["A"] if name in lora else weight[:0])
        b_factors.append(lora[name]["B"] if name in lora else weight[:, :0])
    weight = jnp.concatenate([part.astype(config.dtype) for part in weights + a_factors])
    lora_b = block_diag(*(factor.astype(config.dtype) for factor in b_factors))
    spare = -lora_b.shape[1] % ROW_MULTIPLE
    return Joined(
        weight=jnp.pad(weight, [(0, spare), (0, 0)]),
        lora_b=jnp.pad(lora_b, [(0, 0), (0, spare)]),
        biases={name: params[name]["bias"] for name in names if name in config.biased},
    )


def _project(config: ModelConfig, group: Group, joined: Joined, x: Array) -> dict[str, Array]:
    y, narrow = jnp.split(linear(x, joined.weight, config.dtype), [len(joined.lora_b)], axis=1)
    if narrow.size:
        y += linear(narrow * config.lora_alpha / config.lora_rank, joined.lora_b, config.dtype)
    outputs, start = {}, 0
    for name, size in group:
        outputs[name] = y[:, start : start + size] + joined.biases.get(name, 0)
        start += size
    return outputs
