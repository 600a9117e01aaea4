"""Rotary position embeddings (Su et al. 2021), and the ways in which models stretch them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mtrl_jax.errors import UserError


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    """One for each pair of a head's leading features. The other features are not rotated."""
    gain: float = 1.0

    def at(self, positions: Array) -> tuple[Array, Array]:
        angles = positions[:, None, None] * jnp.array(self.frequencies, jnp.float32)
        return jnp.cos(angles) * self.gain, jnp.sin(angles) * self.gain


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def read_rope(keys: Mapping[str, Any], head_size: int, may_be_partial: bool) -> Rope:
    # transformers 4 writes rope_theta and rope_scaling; 5 writes both into rope_parameters.
    own = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    rope = {**keys, **{key: value for key, value in own.items() if value is not None}}
    kind = own.get("rope_type") or own.get("type") or "default"
    base, share = float(rope.get("rope_theta", 10_000)), rope.get("partial_rotary_factor", 1)
    if share not in (0, 1) and not may_be_partial and kind != "proportional":
        raise UserError("a partial_rotary_factor is not supported.")
    size = head_size if kind == "proportional" else int(head_size * share)
    frequencies, gain = base ** -(np.arange(0, size, 2) / size), 1.0
    # Each kind keeps a share of every frequency, and slows the rest by the factor.
    kept: Any
    if kind == "default":
        return Rope(tuple(frequencies.tolist()))
    if kind == "linear":
        kept, factor = 0, rope["factor"]
    elif kind == "proportional":
        frequencies[int(share * size // 2) :] = 0
        kept, factor = 0, rope.get("factor", 1.0)
    elif kind == "llama3":
        cycles = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept, factor = np.clip((cycles - low) / (high - low), 0, 1), rope["factor"]
    elif kind == "yarn":
        (kept, gain), factor = _yarn(rope, base, size), rope["factor"]
    else:
        raise UserError(
            f"RoPE type '{kind}' is not supported. Use default, linear, llama3, proportional or "
            "yarn."
        )
    return Rope(tuple((frequencies * (kept + (1 - kept) / factor)).tolist()), gain)


def _yarn(rope: Mapping[str, Any], base: float, size: int) -> tuple[np.ndarray, float]:
    """Peng et al. 2023: pairs that turn often within the original length keep their speed."""
    if "mscale" in rope and "mscale_all_dim" in rope:
        raise UserError("YaRN's mscale is not supported.")
    length = rope.get("original_max_position_embeddings", rope["max_position_embeddings"])
    turns = np.array([rope.get("beta_fast", 32), rope.get("beta_slow", 1)])
    fast, slow = size / 2 * np.log(length / (2 * math.pi * turns)) / math.log(base)
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    kept = np.interp(np.arange(size // 2), [max(fast, 0), min(slow, size - 1)], [1, 0])
    return kept, rope.get("attention_factor", 1 + 0.1 * math.log(max(rope["factor"], 1)))
