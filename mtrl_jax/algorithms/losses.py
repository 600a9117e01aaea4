"""Policy-gradient losses, and the objective that the learner minimises."""

import inspect
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from mtrl_jax.algorithms.packing import Targets
from mtrl_jax.errors import UserError, suggest
from mtrl_jax.io.user_code import import_function

Loss = Callable[..., Array]
SUMS = ("loss", "targets", "clipped", "logprob_gap")
ENOUGH_NATS = 1.0
"""A choice among about three tokens. Exploration pays for no more entropy than that."""


def importance_sampling(logprobs: Array, sampling_logprobs: Array, advantages: Array) -> Array:
    """The policy gradient, corrected for the policy having moved since it sampled."""
    return -_ratio(logprobs, sampling_logprobs) * advantages


def ppo(
    logprobs: Array,
    sampling_logprobs: Array,
    advantages: Array,
    *,
    clip_low: float = 0.8,
    clip_high: float = 1.2,
) -> Array:
    """PPO (Schulman et al. 2017): no gain from moving the ratio beyond its bounds."""
    ratio = _ratio(logprobs, sampling_logprobs)
    return -jnp.minimum(ratio * advantages, jnp.clip(ratio, clip_low, clip_high) * advantages)


def cispo(
    logprobs: Array,
    sampling_logprobs: Array,
    advantages: Array,
    *,
    clip_low: float = 0.0,
    clip_high: float = 4.0,
) -> Array:
    """CISPO (MiniMax 2025): clips each token's weight, so that every token keeps a gradient."""
    weight = jnp.clip(_ratio(logprobs, sampling_logprobs), clip_low, clip_high)
    return -jax.lax.stop_gradient(weight) * advantages * logprobs


LOSSES: dict[str, Loss] = {"importance_sampling": importance_sampling, "ppo": ppo, "cispo": cispo}


def find_loss(loss_fn: str | Loss) -> Loss:
    if callable(loss_fn) or ":" in loss_fn:
        return import_function(loss_fn)
    if loss_fn not in LOSSES:
        raise UserError(f"Unknown loss_fn '{loss_fn}'. {suggest(loss_fn, LOSSES)}")
    return LOSSES[loss_fn]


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
    loss = find_loss(loss_fn)
    losses = loss(*arrays, **clip_bounds(loss, clip_low, clip_high))
    if jnp.shape(losses) != jnp.broadcast_shapes(*(array.shape for array in arrays)):
        raise UserError(f"loss_fn {loss_fn} returned shape {jnp.shape(losses)}, not one per token.")
    return losses


@struct.dataclass
class Objective:
    """The weighted sum of token losses. With `imitate` set they are the cross-entropy.

    `imitate` is traced, so that the warm start and RL share their compiled steps.
    """

    imitate: bool = False
    loss: Loss = struct.field(pytree_node=False, default=ppo)
    clip_low: float | None = struct.field(pytree_node=False, default=None)
    clip_high: float | None = struct.field(pytree_node=False, default=None)
    kl_coef: float = struct.field(pytree_node=False, default=0.0)
    entropy_coef: float = struct.field(pytree_node=False, default=0.0)
    exploration_coef: float = struct.field(pytree_node=False, default=0.0)

    def __call__(
        self, logprobs: Array, entropies: Array, targets: Targets
    ) -> tuple[Array, dict[str, Array]]:
        """The loss, and the `SUMS` over the targets. All arrays are [targets]."""
        real = targets.weight > 0
        # Padding is made harmless first: masking afterwards would leave 0 * inf in the gradient.
        logprobs = jnp.where(real, logprobs, targets.sampling_logprob)
        bounds = clip_bounds(self.loss, self.clip_low, self.clip_high)
        losses = token_losses(
            self.loss, logprobs, targets.sampling_logprob, targets.advantage, **bounds
        )
        if self.kl_coef:
            log_ratio = jnp.where(real, targets.reference_logprob - logprobs, 0.0)
            losses += self.kl_coef * (_ratio(log_ratio, 0.0) - 1 - log_ratio)
        if self.entropy_coef:
            losses -= self.entropy_coef * entropies
        if self.exploration_coef:
            losses -= self.exploration_coef * targets.explored * jnp.minimum(entropies, ENOUGH_NATS)
        losses = jnp.where(self.imitate, -logprobs, losses)
        loss = jnp.where(real, losses * targets.weight, 0.0).sum()

        ratio = _ratio(logprobs, targets.sampling_logprob)
        clipped = ratio != jnp.clip(ratio, bounds.get("clip_low"), bounds.get("clip_high"))
        return loss, {
            "loss": loss,
            "targets": real.sum(dtype=jnp.float32),
            "clipped": (clipped & real).sum(dtype=jnp.float32),
            "logprob_gap": jnp.abs(logprobs - targets.sampling_logprob).sum(),
        }


def _ratio(logprobs: ArrayLike, sampling_logprobs: ArrayLike) -> Array:
    # An infinite ratio would turn the zero gradient of a clipped token into NaN.
    return jnp.exp(jnp.minimum(jnp.subtract(logprobs, sampling_logprobs), 60.0))
