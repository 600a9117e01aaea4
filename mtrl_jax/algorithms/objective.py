"""What a learner minimises: a loss, with its bounds and the terms that are added to it."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Real

import jax.numpy as jnp
import numpy as np
from jax import Array

from mtrl_jax.algorithms.losses import (
    LOSSES,
    NEED_ADVANTAGE,
    Loss,
    clip_bounds,
    find_loss,
    is_batch_loss,
    ratio,
    token_losses,
)
from mtrl_jax.algorithms.tokens import Tokens
from mtrl_jax.errors import UserError

COEFFICIENTS = "kl_coef", "entropy_coef", "exploration_coef"
ENOUGH_NATS = 1.0
"""A choice among about three tokens. Exploration pays for no more entropy than that."""


@dataclass(frozen=True)
class Objective:
    """`loss_fn` is a name, `module:function` or a function. The rest are as in a recipe."""

    loss_fn: str | Loss = "ppo"
    _: KW_ONLY
    clip_low: float | None = None
    clip_high: float | None = None
    kl_coef: float = 0.0
    entropy_coef: float = 0.0
    exploration_coef: float = 0.0

    def __post_init__(self) -> None:
        # Compiled programs are found by this record, so it holds the code rather than its name.
        object.__setattr__(self, "loss_fn", find_loss(self.loss_fn))
        for name in COEFFICIENTS:
            if not (isinstance(value := getattr(self, name), Real) and 0 <= float(value) < np.inf):
                raise UserError(f"{name} should be a finite number from 0 up, not {value!r}.")
        for name in ("clip_low", "clip_high"):
            if getattr(self, name) is not None and name not in self._bounds:
                raise UserError(f"{name} would have no effect: this loss_fn takes no {name}.")
        if not 0 <= (self.clip_low or 0) <= 1 <= (1 if self.clip_high is None else self.clip_high):
            raise UserError("The bounds are on the ratio itself: 0.8 and 1.2, not 0.2.")

    @cached_property
    def is_of_batch(self) -> bool:
        return is_batch_loss(find_loss(self.loss_fn))

    @cached_property
    def _bounds(self) -> dict[str, float]:
        return clip_bounds(find_loss(self.loss_fn), self.clip_low, self.clip_high)

    @property
    def is_users_batch_loss(self) -> bool:
        return self.is_of_batch and self.loss_fn not in LOSSES.values()

    def __call__(self, tokens: Tokens) -> tuple[Array, dict[str, Array]]:
        """The loss, and metrics: `clip_frac`, `logprob_gap`, and a batch loss's own."""
        real = tokens.weights != 0

        def total(losses: Array) -> Array:
            return jnp.where(real, losses * tokens.weights, 0.0).sum()

        def mean(values: Array) -> Array:
            return jnp.where(real, values, 0.0).sum() / jnp.maximum(real.sum(), 1)

        # Padding is made harmless first: masking afterwards would leave 0 * inf in the gradient.
        logprobs = jnp.where(real, tokens.logprobs, tokens.sampling_logprobs)
        metrics = {"logprob_gap": mean(jnp.abs(logprobs - tokens.sampling_logprobs))}
        if self.is_of_batch:
            loss, own = self._of_batch(tokens)
            metrics["clip_frac"] = own.pop("clip_frac", jnp.zeros(()))
            metrics |= {f"loss_metrics/{name}": value for name, value in own.items()}
        else:
            arrays = logprobs, tokens.sampling_logprobs, tokens.advantages
            loss = total(token_losses(self.loss_fn, *arrays, **self._bounds))
            ratios = ratio(logprobs, tokens.sampling_logprobs)
            low, high = self._bounds.get("clip_low"), self._bounds.get("clip_high")
            metrics["clip_frac"] = mean(ratios != jnp.clip(ratios, low, high))
        if self.kl_coef:  # the k3 estimate (Schulman 2020)
            log_ratio = jnp.where(real, tokens.reference_logprobs - logprobs, 0.0)
            loss += self.kl_coef * total(ratio(log_ratio, 0.0) - 1 - log_ratio)
        if self.entropy_coef:
            loss -= self.entropy_coef * total(tokens.entropies)
        if self.exploration_coef:
            paid = tokens.explored * jnp.minimum(tokens.entropies, ENOUGH_NATS)
            loss -= self.exploration_coef * total(paid)
        return loss, metrics

    def reads(self, field: str) -> bool:
        """Whether it uses `entropies`, `old_logprobs` or `reference_logprobs`, which cost time."""
        uses = {
            "entropies": self.entropy_coef or self.exploration_coef,
            "old_logprobs": self.is_of_batch,
            "reference_logprobs": self.kl_coef,
        }
        return bool(uses[field]) or self.is_users_batch_loss

    def can_teach(self, tokens: Tokens) -> np.ndarray:
        """[tokens]: where it can have a gradient. The rest need not be computed."""
        if self.loss_fn not in NEED_ADVANTAGE or self.kl_coef or self.entropy_coef:
            return np.ones(len(tokens.advantages), bool)
        return (tokens.advantages != 0) | (tokens.explored * self.exploration_coef != 0)

    def _of_batch(self, tokens: Tokens) -> tuple[Array, dict[str, Array]]:
        returned = find_loss(self.loss_fn)(tokens, **self._bounds)
        loss, metrics = returned if isinstance(returned, tuple) else (returned, {})
        for name, value in {"loss": loss, **metrics}.items():
            if jnp.shape(value):
                raise UserError(
                    f"A batch loss returns one number, and a mapping of numbers if it likes. "
                    f"Its {name} has shape {jnp.shape(value)}."
                )
        return loss, dict(metrics)
