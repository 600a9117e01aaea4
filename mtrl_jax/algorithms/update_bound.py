"""How far an update moves the policy, and how much of it to take."""

from collections.abc import Callable

import chex
import numpy as np

MAX_TRIES = 6
AIM = 0.5
"""A shortened update aims at this share of the bound, so that most tries fit."""


def token_kl(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The KL between two policies' odds of each sampled token against all other tokens.

    With p = exp(before) and q = exp(after), both [tokens], it is
    p log(p / q) + (1 - p) log((1 - p) / (1 - q)), a lower bound on the KL over the vocabulary.
    Estimators from the ratio alone miss probability that moves to tokens which nobody sampled.
    """
    chex.assert_equal_shape([before, after])
    # Float32 cannot tell a probability within 1e-7 of 1 from 1.
    before, after = (np.minimum(np.float64(logprobs), -1e-7) for logprobs in (before, after))
    rest_before, rest_after = -np.expm1(before), -np.expm1(after)
    return np.exp(before) * (before - after) + rest_before * np.log(rest_before / rest_after)


def fit_to_bound(
    kl_at: Callable[[float], float], bound: float, last_fit: tuple[float, float] = (0.0, 0.0)
) -> tuple[float, float]:
    """A share of the update whose measured KL is within the bound, and that KL."""
    # Each try costs a forward pass, and one update is much like the last.
    share = _aimed(*last_fit, bound) if all(last_fit) else 1.0
    for _ in range(MAX_TRIES):
        if (kl := kl_at(share)) > bound or not np.isfinite(kl):
            share = _aimed(share, kl, bound) if np.isfinite(kl) else share / 100
        else:
            return share, kl
    return 0.0, 0.0


def _aimed(share: float, kl: float, bound: float) -> float:
    """The KL of a small step grows as its square."""
    return min(share * (AIM * bound / kl) ** 0.5, 1.0)
