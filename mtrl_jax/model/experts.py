"""A mixture of experts (Shazeer et al. 2017) that computes an expert only for its own tokens.

The choices are sorted by expert and cut into tiles, and a loop runs one expert on one tile at a
time. No token is dropped, and no shape depends on the routes. `lax.ragged_dot` would do the same,
but on a CPU it computes every expert for every token.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.families import Experts
from mtrl_jax.model.placement import AXIS
from mtrl_jax.model.precision import linear

SMALLEST_TILE, LARGEST_TILE = 16, 512


class Bank(NamedTuple):
    """One layer's experts, within a stack of layers.

    A scan would copy each layer's experts out of the stack, which takes far longer than running the
    few that are chosen.
    """

    weights: Any
    """By name, each [layers, experts, ...]: `gate_up_proj`, `down_proj`, and any biases."""
    layer: Any

    @property
    def size(self) -> int:
        return self.weights["down_proj"].shape[1]


def route(experts: Experts, scores: Array) -> tuple[Array, Array]:
    """Each token's experts and their shares: both [tokens, active]."""
    best, choices = jax.lax.top_k(scores, experts.active)
    total = jax.nn.logsumexp(best if experts.renormalised else scores, axis=-1, keepdims=True)
    return choices, jnp.exp(best - total)


def mix_experts(config: ModelConfig, bank: Bank, x: Array, choices: Array, shares: Array) -> Array:
    """The chosen experts' outputs, added up by their shares: [tokens, width].

    When sharded, each device runs the experts that it holds.
    """
    devices = jax.sharding.get_abstract_mesh().shape.get(AXIS, 1)
    if devices == 1 or bank.size % devices:
        return _mix(config, bank, x, choices, shares)

    def on_device(bank: Bank, x: Array, choices: Array, shares: Array) -> Array:
        first = jax.lax.axis_index(AXIS) * bank.size
        return _mix(config, bank, x, choices - first, shares)[None]

    split, whole = PartitionSpec(AXIS), PartitionSpec()
    specs = Bank(PartitionSpec(None, AXIS), whole), whole, whole, whole
    spread = jax.shard_map(on_device, in_specs=specs, out_specs=split, check_vma=False)
    return spread(bank, x, choices, shares).sum(0)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix(config: ModelConfig, bank: Bank, x: Array, choices: Array, shares: Array) -> Array:
    def add(total: Array, _: Array, weights: dict[str, Array], picks: tuple[Array, Array]) -> Array:
        outputs = _run_expert(config, weights, _take(x, picks[0]), _take(shares, picks))
        return total.at[picks[0]].add(outputs, mode="drop")

    return _over_tiles(config, bank, choices, add, jnp.zeros_like(x))


def _mix_backward(config: ModelConfig, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    """A loop of unknown length cannot be reversed, so this one differentiates tile by tile."""
    bank, x, choices, shares = saved
    trained = {} if config.lora_rank else bank.weights

    def add(
        totals: Any, expert: Array, weights: dict[str, Array], picks: tuple[Array, Array]
    ) -> Any:
        _, pull_back = jax.vjp(
            lambda own, *inputs: _run_expert(config, weights | own, *inputs),
            {name: weights[name] for name in trained},
            _take(x, picks[0]),
            _take(shares, picks),
        )
        d_weights, d_x, d_shares = pull_back(_take(cotangent, picks[0]))
        return (
            {name: totals[0][name].at[bank.layer, expert].add(d_weights[name]) for name in trained},
            totals[1].at[picks[0]].add(d_x, mode="drop"),
            totals[2].at[picks].set(d_shares, mode="drop"),
        )

    zeros = jax.tree.map(jnp.zeros_like, (trained, x, shares))
    d_bank, d_x, d_shares = _over_tiles(config, bank, choices, add, zeros)
    return Bank(d_bank or None, None), d_x, None, d_shares


_mix.defvjp(lambda config, *inputs: (_mix(config, *inputs), inputs), _mix_backward)


def _over_tiles(
    config: ModelConfig, bank: Bank, choices: Array, add: Callable[..., Any], totals: Any
) -> Any:
    """Folds `add(totals, expert, its weights, picks)` over the choices that this bank serves.

    `picks` index `choices`, by token and rank. Those that pad a tile lie beyond the tokens.
    """
    assert config.experts
    # Half of an average expert's load, so that about a fifth of the rows are padding.
    half_load = 1 << max(choices.size // config.experts.count // 2, 1).bit_length() - 1
    tile = min(max(half_load, SMALLEST_TILE), LARGEST_TILE, len(choices))
    order = jnp.argsort(choices.ravel())
    bounds = (choices.ravel() < jnp.arange(bank.size + 1)[:, None]).sum(1)
    tiles_before = jnp.cumulative_sum(-(-jnp.diff(bounds) // tile), include_initial=True)

    def visit(number: Array, totals: Any) -> Any:
        expert = (tiles_before <= number).sum() - 1
        places = bounds[expert] + (number - tiles_before[expert]) * tile + jnp.arange(tile)
        picks = jnp.where(places < bounds[expert + 1], _take(order, places), choices.size)
        weights = {name: stack[bank.layer, expert] for name, stack in bank.weights.items()}
        return add(totals, expert, weights, jnp.divmod(picks, choices.shape[1]))

    return jax.lax.fori_loop(0, tiles_before[-1], visit, totals)


def _run_expert(config: ModelConfig, weights: dict[str, Array], x: Array, shares: Array) -> Array:
    assert config.experts
    inner = linear(x, weights["gate_up_proj"], config.dtype) + weights.get("gate_up_proj_bias", 0)
    if config.experts.clamp:
        limit, slope = config.experts.clamp
        gate, up = jnp.minimum(inner[:, ::2], limit), jnp.clip(inner[:, 1::2], -limit, limit)
        gated = gate * jax.nn.sigmoid(slope * gate) * (up + 1)
    else:
        gate, up = jnp.split(inner, 2, axis=-1)
        gated = jax.nn.silu(gate) * up
    outputs = linear(gated, weights["down_proj"], config.dtype) + weights.get("down_proj_bias", 0)
    return outputs * shares[:, None]


def _take(values: Array, index: Any) -> Array:
    return values.at[index].get(mode="fill", fill_value=0)
