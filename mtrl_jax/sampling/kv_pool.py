"""The model on a pool of cached keys, values and states: pure functions of fixed-shape arrays."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mtrl_jax.model.attention import Attending, Visibility, attend_blocks
from mtrl_jax.model.config import Attention, Mixer, ModelConfig, Recurrence
from mtrl_jax.model.kept import Kept, kept_shapes
from mtrl_jax.model.logprobs import draw_tokens, tempered_logits
from mtrl_jax.model.precision import to_storage
from mtrl_jax.model.recurrence import Branches, Recurring, State, recur
from mtrl_jax.model.transformer import Weights, forward


class Pieces(NamedTuple):
    """Chains of new tokens for the recurrent layers. Those of one round run side by side."""

    rows: Any
    """Among the new tokens, [rounds, pieces, length]; beyond them for padding."""
    sources: Any
    """The state that each piece starts from, [rounds, pieces]."""
    targets: Any
    """Where its final state goes; beyond the pool for padding."""
    rounds: Any


class NewTokens(NamedTuple):
    """Tokens to compute, from any mix of prompts and replies."""

    tokens: Any
    positions: Any
    slots: Any
    """Where in the pool each token's keys and values go; beyond it for padding."""
    key_slots: Any
    """The slot of each of the view's keys, [blocks, block]."""
    views: dict[int, Visibility]
    """By sliding window."""
    pieces: list[Pieces]


class Draws(NamedTuple):
    """Distinct next-token distributions, and the draws to make from them."""

    temperatures: Any
    top_ps: Any
    distributions: Any
    uniforms: Any


def empty_pool(config: ModelConfig, capacity: int, states: int) -> Kept:
    dtypes = {"kv": jnp.uint16} if config.dtype == "bfloat16" else {}
    return [
        {name: jnp.zeros(shape, dtypes.get(name, jnp.float32)) for name, shape in own.items()}
        for own in kept_shapes(config, capacity, states)
    ]


def extend_pool(
    config: ModelConfig, weights: Weights, new: NewTokens, pool: Kept
) -> tuple[Array, Kept]:
    """The new tokens' hidden states, and the pool with what later tokens need of them."""

    def mix(mixer: Mixer, inputs: Any, own: Any, layer: Array) -> tuple[Array, Any, None]:
        if isinstance(mixer, Attention):
            view = new.views[mixer.sliding_window]
            return *_attend(inputs, new, view, own["kv"], layer, config.dtype), None
        carry = jnp.zeros((len(new.tokens), mixer.value_heads, mixer.value_size)), own
        for pieces in new.pieces:
            carry = _recur(mixer, inputs, pieces, layer, *carry)
        return *carry, None

    layers = [jnp.arange(len(stack.layers)) for stack in config.stacks]
    hidden, pool, _ = forward(config, weights, new.tokens, new.positions, mix, pool, layers)
    return hidden, pool


def draw(
    config: ModelConfig, head: Array, hidden: Array, draws: Draws
) -> tuple[Array, Array, Array]:
    """Tokens, log-probs and entropies. At temperature 0 the last two are those at 1."""
    greedy = draws.temperatures == 0
    logits = tempered_logits(
        config, head, hidden, jnp.where(greedy, 1, draws.temperatures)[:, None]
    )
    return draw_tokens(logits, greedy, draws.top_ps, draws.distributions, draws.uniforms)


def _attend(
    inputs: Attending, new: NewTokens, view: Visibility, pool: Array, layer: Array, dtype: str
) -> tuple[Array, dict[str, Array]]:
    pool = pool.at[layer, new.slots].set(to_storage(inputs.kv, dtype), mode="drop")

    def fetch(block: Array) -> Array:
        stored = pool.at[layer, new.key_slots[block]].get(mode="promise_in_bounds")
        return jnp.moveaxis(stored, 0, 2)

    return attend_blocks(inputs, fetch, view, dtype)[0], {"kv": pool}


def _recur(
    mixer: Recurrence, inputs: Recurring, pieces: Pieces, layer: Array, outputs: Array, pool: State
) -> tuple[Array, State]:
    def run_piece(rows: Array, state: State) -> tuple[Array, State]:
        *of_tokens, kernel = inputs
        own = (column.at[rows].get(mode="fill", fill_value=0) for column in of_tokens)
        chain = Branches.chain(len(rows), jnp.maximum((rows < len(outputs)).sum() - 1, 0))
        return recur(mixer, Recurring._make([*own, kernel]), state, chain)

    def run_round(number: Array, carry: tuple[Array, State]) -> tuple[Array, State]:
        outputs, pool = carry
        rows, sources, targets = (column[number] for column in pieces[:3])
        own, final = jax.vmap(run_piece)(rows, {name: pool[name][layer, sources] for name in pool})
        pool = {name: pool[name].at[layer, targets].set(final[name], mode="drop") for name in pool}
        return outputs.at[rows].set(own, mode="drop"), pool

    return jax.lax.fori_loop(0, pieces.rounds, run_round, (outputs, pool))
