"""The optimizer of `train`, and its learning rate at each step."""

from collections.abc import Callable
from functools import cache

import jax
import numpy as np
import optax

from mtrl_jax.errors import UserError, describe, suggest
from mtrl_jax.io.user_code import import_function
from mtrl_jax.settings import OptimizerSettings

DECAYS: dict[str, Callable[[int], optax.Schedule]] = {
    "constant": lambda steps: optax.constant_schedule(1.0),
    "linear": lambda steps: optax.linear_schedule(1.0, 0.0, steps),
    "cosine": lambda steps: optax.cosine_decay_schedule(1.0, steps),
}
SMALLEST_PEAK = 0.01


def adam(settings: OptimizerSettings) -> optax.GradientTransformation:
    """AdamW at a rate of 1, which each step scales: optax does not count steps without signal."""
    return _adam(
        settings.adam_beta1,
        settings.adam_beta2,
        settings.adam_eps,
        settings.adam_weight_decay,
        settings.adam_grad_clip_norm,
    )


def learning_rates(settings: OptimizerSettings, steps: int) -> Callable[[int], float]:
    """The rate of each step from 1 to `steps`. A decay starts when the warm-up ends."""
    wanted, warmup = settings.learning_rate_schedule, settings.warmup_steps
    if callable(wanted) or ":" in wanted:
        factor, delay = _checked(import_function(wanted), steps), 0
    elif wanted in DECAYS:
        factor, delay = DECAYS[wanted](max(steps - warmup, 1)), warmup
    else:
        raise UserError(f"Unknown learning_rate_schedule '{wanted}'. {suggest(wanted, DECAYS)}")

    def rate(step: int) -> float:
        risen = min(step / warmup, 1) if warmup else 1
        return settings.learning_rate * risen * float(factor(max(step - 1 - delay, 0)))  # type: ignore[arg-type]

    return rate


@cache  # compiled programs are found by the optimizer's identity
def _adam(
    beta1: float, beta2: float, eps: float, weight_decay: float, clip_norm: float
) -> optax.GradientTransformation:
    def descend(updates: optax.Updates, weights: optax.Params | None) -> optax.Updates:
        return jax.tree.map(lambda step, weight: -(step + weight_decay * weight), updates, weights)

    # Checkpoints hold a state for each of exactly these three links. optax.adamw has others.
    return optax.chain(
        optax.clip_by_global_norm(clip_norm or np.inf),
        optax.scale_by_adam(beta1, beta2, eps),
        optax.stateless(descend),
    )


def _checked(factor: optax.Schedule, steps: int) -> optax.Schedule:
    try:
        factors = np.array([float(factor(done)) for done in range(min(steps, 1000))])  # type: ignore[arg-type]
    except Exception as error:
        raise UserError(f"learning_rate_schedule failed. {describe(error)}") from error
    if not (factors >= 0).all() or 0 < factors.max(initial=0) < SMALLEST_PEAK:
        raise UserError(
            "learning_rate_schedule should give a factor on learning_rate, such as 1 at its peak. "
            f"It gives {factors.min():g} to {factors.max():g}."
        )
    return factor
