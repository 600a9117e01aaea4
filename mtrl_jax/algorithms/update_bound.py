"""How far an update moves the policy, and how much of it to take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mtrl_jax.algorithms.packing import TrainingSequence

MAX_TRIES = 6
AIM = 0.5
"""A shortened update aims at this share of the bound, so that most tries fit."""


@dataclass(frozen=True)
class UpdateLimit:
    max_kl: float
    """Per sampled token."""
    sequences: Sequence[TrainingSequence]
    """Where it is measured."""
    is_on_policy: bool
    """Whether the present weights sampled them, so that their log-probs are known already."""
    last_fit: tuple[float, float] = (0.0, 0.0)
    """The share and the KL of the update before."""


def token_kl(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The KL between two policies' odds of each sampled token against all other tokens.

    With p = exp(before) and q = exp(after), both [tokens], it is
    p log(p / q) + (1 - p) log((1 - p) / (1 - q)), a lower bound on the KL over the vocabulary.
    Estimators from the ratio alone miss probability that moves to tokens which nobody sampled.
    """
    # Float32 cannot tell a probability within 1e-7 of 1 from 1.
    before, after = (np.minimum(np.float64(logprobs), -1e-7) for logprobs in (before, after))
    rest_before, rest_after = -np.expm1(before), -np.expm1(after)
    return np.exp(before) * (before - after) + rest_before * np.log(rest_before / rest_after)


def fit_to_bound(kl_at: Callable[[float], float], limit: UpdateLimit) -> tuple[float, float]:
    """A share of the update whose measured KL is within the bound, and that KL."""
    bound = limit.max_kl
    # Each try costs a forward pass, and one update is much like the last.
    share = _aimed(*limit.last_fit, bound) if all(limit.last_fit) else 1.0
    for _ in range(MAX_TRIES):
        if (kl := kl_at(share)) > bound or not np.isfinite(kl):
            share = _aimed(share, kl, bound) if np.isfinite(kl) else share / 100
        else:
            return share, kl
    return 0.0, 0.0


def _aimed(share: float, kl: float, bound: float) -> float:
    """The KL of a small step grows as its square."""
    return min(share * (AIM * bound / kl) ** 0.5, 1.0)
