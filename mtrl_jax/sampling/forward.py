"""A pass of the sampler on the device: pure functions of fixed-shape arrays.

Each function is one compiled program. The layers are unrolled, and each has its own weights and
cache, because a loop over a stack of them would copy every layer's arrays for every token.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mtrl_jax.model.attention import HEAD_AXES
from mtrl_jax.model.config import Attention, Mixer, ModelConfig, Recurrence
from mtrl_jax.model.experts import Bank
from mtrl_jax.model.layers import Layer
from mtrl_jax.model.logprobs import draw_tokens, tempered_logits
from mtrl_jax.model.placement import by_heads
from mtrl_jax.model.precision import storage_dtype
from mtrl_jax.model.recurrence import Branches, Recurring, State, recur, state_shapes
from mtrl_jax.model.transformer import Weights, embed, final_norm, output_embedding
from mtrl_jax.sampling.joined import JoinedProjections
from mtrl_jax.sampling.paged_attention import PageTable, write_and_attend

Cache = dict[str, Array]
"""What one layer keeps about earlier tokens: pages of keys and values, or recurrent states."""


class SamplerWeights(NamedTuple):
    outer: Weights
    """The embeddings and the final norm."""
    layers: Sequence[Weights]
    """For each layer, the collections of arrays that it has to itself."""
    stacked: Sequence[Weights]
    """For each of `config.stacks`, the parameters that are too large to copy out of it."""


class Runs(NamedTuple):
    """Runs of new tokens that a recurrent layer takes in rounds, those of a round side by side."""

    rows: Any  # [rounds, runs, length]: among the pass's tokens; beyond them for padding
    sources: Any  # [rounds, runs]: the state that each run starts from
    targets: Any  # [rounds, runs]: where its final state goes; beyond the cache for padding
    round_count: Any  # the rounds in use. None where loops have a fixed length


class PassInputs(NamedTuple):
    """Tokens to compute, from any mix of prompts, replies and drafts."""

    tokens: Any  # [tokens]
    positions: Any  # [tokens]
    slots: Any  # [steps, tokens]: where the keys and values go; beyond the cache for nowhere
    tables: dict[int, PageTable]  # by sliding window
    runs: list[Runs]


class Draws(NamedTuple):
    """Distinct next-token distributions, and the draws to make from them."""

    rows: Any  # [distributions]: the token that each one follows
    temperatures: Any  # [distributions]
    top_ps: Any  # [distributions], or None if all are 1
    distributions: Any  # [draws]
    uniforms: Any  # [steps, draws, 2]


def empty_cache(
    config: ModelConfig, mixer: Mixer, pages: int, page_size: int, states: int
) -> Cache:
    if isinstance(mixer, Recurrence):
        return {name: jnp.zeros((states, *shape)) for name, shape in state_shapes(mixer).items()}
    shape = pages, mixer.kv_heads, page_size, mixer.head_size
    return {name: jnp.zeros(shape, storage_dtype(config.dtype)) for name in ("keys", "values")}


def grow_cache(pages: int, cache: Cache) -> Cache:
    return {
        name: jnp.pad(stored, [(0, pages - len(stored)), (0, 0), (0, 0), (0, 0)])
        for name, stored in cache.items()
    }


def extend(
    config: ModelConfig, weights: SamplerWeights, inputs: PassInputs, caches: list[Cache]
) -> tuple[Array, list[Cache]]:
    """The tokens' final hidden states [tokens, width], and the caches with the tokens added."""
    params = weights.outer["params"]
    x = embed(config, params["embed_tokens"], inputs.tokens)
    rotations = {stack.mixer: stack.rotation(inputs.positions) for stack in config.stacks}
    rotations = dict(
        zip(rotations, jax.lax.optimization_barrier([*rotations.values()]), strict=True)
    )
    updated = []
    for layer, (stack, number) in enumerate(config.layer_places):
        mixer = config.stacks[stack].mixer
        layer_weights = weights.layers[layer], weights.stacked[stack], number
        arguments = *layer_weights, x, rotations[mixer], inputs, caches[layer]
        x, cache = _run_layer(config, mixer, *arguments)
        updated.append(cache)
    return final_norm(config, params["norm"], x), updated


def extend_padded(config: ModelConfig, rows: int, *arguments: Any) -> tuple[Array, list[Cache]]:
    """`extend`, with `rows` hidden states, so that `draw` is not compiled for each size of pass."""
    hidden, caches = extend(config, *arguments)
    return jnp.pad(hidden, [(0, rows - len(hidden)), (0, 0)]), caches


def draw(config: ModelConfig, outer: Weights, hidden: Array, draws: Draws) -> Array:
    """Tokens, log-probs and entropies: [1, 3, draws].

    At temperature 0, the log-probs and entropies are those at 1.
    """
    greedy = draws.temperatures == 0
    temperatures = jnp.where(greedy, 1, draws.temperatures)[:, None]
    head = output_embedding(config, outer)
    logits = tempered_logits(config, head, hidden[draws.rows], temperatures)
    drawn = draw_tokens(logits, greedy, draws.top_ps, draws.distributions, draws.uniforms[0])
    # One array is one transfer. Float32 holds any token's number exactly.
    return jnp.stack(drawn)[None]


def decode_steps(
    config: ModelConfig,
    weights: SamplerWeights,
    inputs: PassInputs,
    draws: Draws,
    caches: list[Cache],
) -> tuple[Array, list[Cache]]:
    """Several tokens in a row for each of the pass's tokens: [steps, 3, tokens], as in `draw`."""

    def step(state: tuple[Any, ...], of_step: tuple[Array, Array]) -> tuple[Any, Array]:
        (tokens, positions, caches), (slots, uniforms) = state, of_step
        current = inputs._replace(tokens=tokens, positions=positions, slots=slots[None])
        hidden, caches = extend(config, weights, current, caches)
        (drawn,) = draw(config, weights.outer, hidden, draws._replace(uniforms=uniforms[None]))
        return (drawn[0].astype(jnp.int32), positions + 1, caches), drawn

    start = inputs.tokens, inputs.positions, caches
    (_, _, caches), drawn = jax.lax.scan(step, start, (inputs.slots, draws.uniforms))
    return drawn, caches


@partial(jax.jit, static_argnums=(0, 1))  # so that each kind of layer is traced only once
def _run_layer(
    config: ModelConfig,
    mixer: Mixer,
    weights: Weights,
    stacked: Weights,
    number: Array,
    x: Array,
    rotation: Any,
    inputs: PassInputs,
    cache: Cache,
) -> tuple[Array, Cache]:
    def mix(mixer: Mixer, projected: Any, cache: Cache) -> tuple[Array, Cache]:
        if isinstance(mixer, Attention):
            attend = partial(write_and_attend, config, mixer)
            attend = by_heads(attend, mixer.kv_heads, (HEAD_AXES, 1, None, None, None), (1, 1))
            table = inputs.tables[mixer.sliding_window]
            return attend(projected, cache, inputs.slots[0], inputs.positions, table)
        outputs = jnp.zeros((len(x), mixer.value_heads, mixer.value_size))
        for runs in inputs.runs:
            outputs, cache = _recur_runs(mixer, projected, runs, outputs, cache)
        return outputs, cache

    others = {name: part for name, part in stacked.items() if name != "experts"}
    params = weights["params"] | jax.tree.map(lambda stack: stack[number], others)
    experts = Bank(stacked["experts"], number) if "experts" in stacked else None
    project = JoinedProjections(config, weights["joined"]) if "joined" in weights else None
    variables = {"params": params, "lora": weights.get("lora", {})}
    layer = Layer(config, mixer, mix, project)
    return layer.apply(variables, x, cache, rotation, experts)  # type: ignore


def _recur_runs(
    mixer: Recurrence, inputs: Recurring, runs: Runs, outputs: Array, states: State
) -> tuple[Array, State]:
    *of_tokens, kernel = inputs

    def recur_run(rows: Array, state: State) -> tuple[Array, State]:
        columns = [column.at[rows].get(mode="fill", fill_value=0) for column in of_tokens]
        chain = Branches.chain(len(rows), jnp.maximum((rows < len(outputs)).sum() - 1, 0))
        return recur(mixer, Recurring._make([*columns, kernel]), state, chain)

    def recur_round(number: Array, results: tuple[Array, State]) -> tuple[Array, State]:
        outputs, states = results
        rows, sources, targets = runs.rows[number], runs.sources[number], runs.targets[number]
        starts = {name: stored[sources] for name, stored in states.items()}
        new_outputs, ends = jax.vmap(recur_run)(rows, starts)
        states = {name: states[name].at[targets].set(ends[name], mode="drop") for name in states}
        return outputs.at[rows].set(new_outputs, mode="drop"), states

    count = len(runs.rows) if runs.round_count is None else runs.round_count
    return jax.lax.fori_loop(0, count, recur_round, (outputs, states))
