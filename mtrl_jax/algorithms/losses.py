"""Losses, of two kinds.

A *token loss* maps log-probs, sampling log-probs and advantages to a loss for each token, element
by element, so the learner can apply it to each row as it goes. A *batch loss* maps a whole batch's
`Tokens` to a value and metrics of its own, and may relate any token to any other.

Below, r is exp(logprob - sampling logprob) and A the advantage.
"""

import inspect
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mtrl_jax.algorithms.tokens import Tokens
from mtrl_jax.errors import UserError, suggest
from mtrl_jax.io.user_code import import_function

Loss = Callable[..., Any]
MAX_STALENESS_WEIGHT = 2.0


def importance_sampling(logprobs: Array, sampling_logprobs: Array, advantages: Array) -> Array:
    """-r A: the policy gradient, corrected for the policy having moved since it sampled."""
    return -ratio(logprobs, sampling_logprobs) * advantages


def ppo(
    logprobs: Array,
    sampling_logprobs: Array,
    advantages: Array,
    *,
    clip_low: float = 0.8,
    clip_high: float = 1.2,
) -> Array:
    """-min(r A, clip(r) A): no gain from moving r beyond its bounds.

    PPO (Schulman et al. 2017).
    """
    return _clipped_objective(ratio(logprobs, sampling_logprobs), advantages, clip_low, clip_high)


def cispo(
    logprobs: Array,
    sampling_logprobs: Array,
    advantages: Array,
    *,
    clip_low: float = 0.0,
    clip_high: float = 4.0,
) -> Array:
    """-stop_gradient(clip(r)) A logprob: only a weight is clipped, so each token keeps a gradient.

    CISPO (MiniMax 2025).
    """
    weight = jnp.clip(ratio(logprobs, sampling_logprobs), clip_low, clip_high)
    return -jax.lax.stop_gradient(weight) * advantages * logprobs


def cross_entropy(logprobs: Array, sampling_logprobs: Array, advantages: Array) -> Array:
    """-logprob: imitation of every token, whatever its advantage."""
    return -logprobs


def gspo(
    tokens: Tokens, *, clip_low: float = 1 - 3e-4, clip_high: float = 1 + 4e-4
) -> tuple[Array, dict[str, Array]]:
    """The mean over episodes of -min(s A, clip(s) A), with s = exp(mean(logprob - old logprob)).

    GSPO (Zheng et al. 2025, arXiv 2507.18071), in the form for each token, which allows an
    advantage for each turn. Sampler and learner differ in rounding by more than these bounds, so s
    is against the learner's old log-probs, and a capped weight on each token corrects staleness.
    """
    chex.assert_rank([tokens.logprobs, tokens.old_logprobs, tokens.advantages], 1)
    log_ratios = tokens.logprobs - tokens.old_logprobs
    of_episode = ratio(tokens.episode_mean(log_ratios), 0.0)[tokens.episode]
    # Its value is s, and its gradient that of the token's own log-prob, times s.
    ratios = jax.lax.stop_gradient(of_episode) * jnp.exp(
        tokens.logprobs - jax.lax.stop_gradient(tokens.logprobs)
    )
    staleness = ratio(tokens.old_logprobs, tokens.sampling_logprobs).clip(max=MAX_STALENESS_WEIGHT)
    losses = staleness * _clipped_objective(ratios, tokens.advantages, clip_low, clip_high)
    is_clipped = (of_episode < clip_low) | (of_episode > clip_high)
    clip_frac = is_clipped.mean(where=tokens.episode < tokens.episodes)  # the rest is padding
    return tokens.episode_mean(losses).mean(), {"clip_frac": clip_frac}


_BUILT_IN: list[Loss] = [importance_sampling, ppo, cispo, gspo, cross_entropy]
LOSSES = {loss.__name__: loss for loss in _BUILT_IN}
NEED_ADVANTAGE: list[Loss] = [importance_sampling, ppo, cispo]
"""Their gradient is 0 wherever the advantage is, so such episodes need not be computed."""


def find_loss(loss_fn: str | Loss) -> Loss:
    if callable(loss_fn) or ":" in loss_fn:
        return import_function(loss_fn)
    if loss_fn not in LOSSES:
        raise UserError(f"Unknown loss_fn '{loss_fn}'. {suggest(loss_fn, LOSSES)}")
    return LOSSES[loss_fn]


def is_batch_loss(loss: Loss) -> bool:
    """Whether it takes one argument, beside its options."""
    kinds = [
        parameter.kind
        for name, parameter in inspect.signature(loss).parameters.items()
        if parameter.default is parameter.empty and name not in ("clip_low", "clip_high")
    ]
    by_position = [kind for kind in kinds if kind <= inspect.Parameter.VAR_POSITIONAL]
    return len(by_position) == 1 and inspect.Parameter.VAR_POSITIONAL not in by_position


def clip_bounds(loss: Loss, clip_low: float | None, clip_high: float | None) -> dict[str, float]:
    """The bounds that `loss` takes: those given, or else its own defaults."""
    parameters = inspect.signature(loss).parameters
    bounds = {
        name: parameters[name].default if given is None else given
        for name, given in {"clip_low": clip_low, "clip_high": clip_high}.items()
        if name in parameters
    }
    for name, bound in bounds.items():
        if bound is inspect.Parameter.empty:
            raise UserError(f"This loss_fn has no default for {name}: set {name}_threshold.")
    return bounds


def token_losses(
    loss_fn: str | Loss,
    logprobs: ArrayLike,
    sampling_logprobs: ArrayLike,
    advantages: ArrayLike,
    *,
    clip_low: float | None = None,
    clip_high: float | None = None,
) -> Array:
    """Each token's loss, elementwise. `loss_fn` is a name, `module:function` or a function.

    The bounds are on the probability ratio itself (0.8, not 0.2); None is the loss's default.
    """
    arrays = [jnp.asarray(x, jnp.float32) for x in (logprobs, sampling_logprobs, advantages)]
    chex.assert_equal_shape(arrays[:2])
    if is_batch_loss(loss := find_loss(loss_fn)):
        raise UserError(
            f"{loss_fn} is a loss of a whole batch. Call Objective(loss_fn)(Tokens.of(...))."
        )
    losses = loss(*arrays, **clip_bounds(loss, clip_low, clip_high))
    if jnp.shape(losses) != jnp.broadcast_shapes(*(array.shape for array in arrays)):
        raise UserError(f"loss_fn {loss_fn} returned shape {jnp.shape(losses)}, not one per token.")
    return losses


def ratio(logprobs: ArrayLike, other_logprobs: ArrayLike) -> Array:
    # An infinite ratio would turn the zero gradient of a clipped token into NaN.
    return jnp.exp(jnp.minimum(jnp.subtract(logprobs, other_logprobs), 60.0))


def _clipped_objective(ratios: Array, advantages: Array, low: float, high: float) -> Array:
    chex.assert_type([ratios, advantages], float)
    return -jnp.minimum(ratios * advantages, jnp.clip(ratios, low, high) * advantages)
