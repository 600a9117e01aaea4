"""Gated DeltaNet (Yang et al. 2024) over a prefix tree.

Along one sequence, each head's memory S [key size, value size] follows

    S <- exp(g) S;   u = beta (v - S'k);   S <- S + k u';   output = S'q.

So S is the starting memory plus the k u' of a token's ancestors, each decayed by the g's between.
That makes the u's the solution of a triangular system. With "ancestor" in the place of "earlier",
it holds for a tree as it does for a sequence, and no state is needed where the tree branches.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtrl_jax.model.config import Recurrence
from mtrl_jax.model.precision import product
from mtrl_jax.model.triangular import solve_lower

State = dict[str, Array]
"""All that later tokens need: the `memory`, and the `tail` of the convolution's inputs."""


class Recurring(NamedTuple):
    """What a recurrent layer makes of each token on its own, and its convolution's weights."""

    qkv: Array  # [tokens, channels]
    strengths: Array  # [tokens, value_heads]: beta
    log_decays: Array  # [tokens, value_heads]: g
    kernel: Array  # [channels, taps]


class Branches(NamedTuple):
    """Tokens in depth-first order, which all go on from one state."""

    parents: Any  # -1 for those that follow the state directly
    subtree_end: Any
    last: Any
    """The token whose state is wanted."""

    @classmethod
    def chain(cls, length: int, last: Any) -> "Branches":
        return cls(np.arange(length) - 1, np.full(length, length), last)


def state_shapes(mixer: Recurrence) -> dict[str, tuple[int, ...]]:
    memory = mixer.value_heads, mixer.key_size, mixer.value_size
    return {"memory": memory, "tail": (mixer.taps - 1, mixer.channels)}


def recur(
    mixer: Recurrence, inputs: Recurring, state: State, branches: Branches
) -> tuple[Array, State]:
    """Outputs [tokens, value_heads, value_size], and the state after `branches.last`."""
    mixed, tail = _convolve(inputs, state["tail"], branches)
    tokens, key_width = len(mixed), mixer.key_heads * mixer.key_size
    queries, keys, values = jnp.split(mixed, [key_width, 2 * key_width], axis=-1)
    queries, keys = (_unit_heads(mixer, part) for part in (queries, keys))
    queries *= mixer.key_size**-0.5
    values = values.reshape(tokens, mixer.value_heads, -1).swapaxes(0, 1)
    strengths, memory = inputs.strengths.T[..., None], state["memory"]
    since_start, between = _decays(inputs.log_decays, branches)

    def read(probes: Array) -> tuple[Array, Array]:
        """What they get from the starting memory, and their weights on each token's update."""
        overlaps = product("hik,hjk->hij", probes, keys, "float32")
        return since_start * product("hik,hkv->hiv", probes, memory, "float32"), between * overlaps

    recalled, weights = read(keys)
    updates = solve_lower(strengths * weights, strengths * (values - recalled))
    recalled, weights = read(queries)
    outputs = recalled + product("hij,hjv->hiv", weights, updates, "float32")
    written = product("hjk,hjv->hkv", keys * between[:, branches.last, :, None], updates, "float32")
    memory = since_start[:, branches.last, None] * memory + written
    return outputs.swapaxes(0, 1), {"memory": memory, "tail": tail}


def _convolve(inputs: Recurring, tail: Array, branches: Branches) -> tuple[Array, Array]:
    """Over each token and its nearest ancestors, which for the first tokens lie in the tail."""
    history = jnp.concatenate([tail, inputs.qkv])
    parents = jnp.concatenate([jnp.arange(len(tail)) - 1, branches.parents + len(tail)])
    taps = [jnp.arange(len(tail), len(history))]
    for _ in range(len(tail)):
        taps.insert(0, parents[taps[0]])
    mixed = sum(history[rows] * inputs.kernel[:, tap] for tap, rows in enumerate(taps))
    return jax.nn.silu(mixed), history[jnp.stack(taps)[1:, branches.last]]


def _unit_heads(mixer: Recurrence, flat: Array) -> Array:
    """[value_heads, tokens, key_size], each of length 1."""
    heads = flat.reshape(len(flat), mixer.key_heads, -1).swapaxes(0, 1)
    heads *= jax.lax.rsqrt((heads * heads).sum(-1, keepdims=True) + 1e-6)
    # XLA 0.11.2 fuses this norm into a GPU kernel that is wrong for some head sizes.
    heads = jax.lax.optimization_barrier(heads)
    return heads.repeat(mixer.value_heads // mixer.key_heads, axis=0)


def _decays(log_decays: Array, branches: Branches) -> tuple[Array, Array]:
    """What is left at token i of the starting memory [heads, i, 1], and of j's [heads, i, j]."""
    order = jnp.arange(len(log_decays))
    sees = (order <= order[:, None]) & (order[:, None] < branches.subtree_end)
    # Differences of long sums would lose their small digits. Sums of these coarse parts are exact.
    coarse = jax.lax.stop_gradient(jnp.round(log_decays * 16) / 16)
    sums = [product("ij,jh->hi", sees, part, "float32") for part in (coarse, log_decays - coarse)]
    gaps = sum(own[:, :, None] - own[:, None, :] for own in sums)
    return jnp.exp(sums[0] + sums[1])[..., None], jnp.exp(jnp.where(sees, gaps, -jnp.inf))
