"""Advantage estimators.

An estimator maps rewards and sampled-token counts, both [groups, group_size, turns], to advantages
of that shape, or to one per episode. Those that compare within a group are written for one group,
[N, T], and `ESTIMATORS` holds them vmapped. A count of 0 means that there is no such turn.

Below, R is an episode's summed reward, L its sampled tokens, and G the return from a turn on. The
group's n episodes have mean m and standard deviation s.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mtrl_jax.errors import UserError, suggest
from mtrl_jax.io.user_code import import_function

Estimator = Callable[..., Array]


def _for_each_group(of_one_group: Estimator) -> Estimator:
    """The estimator of a whole batch, as users write theirs, from one of a single group."""

    @wraps(of_one_group)
    def of_batch(rewards: Array, token_counts: Array, **options: float) -> Array:
        return jax.vmap(partial(of_one_group, **options))(rewards, token_counts)

    return of_batch


def group_based(rewards: Array, token_counts: Array, *, normalize: bool) -> Array:
    """(R - m) / s. [N, T] -> [N]. GRPO (Shao et al. 2024)."""
    return _standardize(rewards.sum(-1), token_counts.any(-1), normalize)


def best_of_group(rewards: Array, token_counts: Array) -> Array:
    """n / k for the k episodes that tie for the best reward, and else 0. [N, T] -> [N].

    With 0/1 rewards it climbs the log of each task's success rate, so a rare success counts as
    much as many common ones, and no answer is pushed down for being rare.
    """
    present = token_counts.any(-1)
    totals = jnp.where(present, rewards.sum(-1), -jnp.inf)
    is_best = present & _reaches(totals, totals.max())
    best, count = is_best.sum(), present.sum()
    return jnp.where(is_best & (best < count), count / jnp.maximum(best, 1), 0.0)


def milestones(rewards: Array, token_counts: Array, *, gamma: float) -> Array:
    """G of n / k on each paid turn, where k episodes got as far as it did. [N, T] -> [N, T].

    It is `best_of_group` for every level of the running total. So each episode teaches the steps
    that it got right, and with a low `gamma`, not the failed calls between them.
    """
    present = token_counts.any(-1)
    reached = rewards.cumsum(-1)
    furthest = jnp.where(present, reached.max(-1), -jnp.inf)
    as_far = _reaches(furthest, reached[..., None]).sum(-1)
    totals = jnp.where(present, rewards.sum(-1), -jnp.inf)
    is_flat = (_reaches(totals, totals.max()) & _reaches(furthest, furthest.max())).all(
        where=present
    )
    return _returns(jnp.where((rewards > 0) & ~is_flat, present.sum() / as_far, 0.0), gamma)


def rloo(rewards: Array, token_counts: Array) -> Array:
    """R less the mean of the others. [N, T] -> [N]. RLOO (Ahmadian et al. 2024)."""
    present = token_counts.any(-1)
    count = present.sum()
    return _center(rewards.sum(-1), present) * count / jnp.maximum(count - 1, 1)


def opo(rewards: Array, token_counts: Array) -> Array:
    """R - sum(L R) / sum(L). [N, T] -> [N]. OPO (Hao et al. 2025)."""
    return _center(rewards.sum(-1), token_counts.sum(-1))


def grpo_passk(rewards: Array, token_counts: Array, *, normalize: bool) -> Array:
    """(best - second) / s for the best episode, and else 0. [N, T] -> [N]. Tang et al. 2025."""
    totals, present = rewards.sum(-1), token_counts.any(-1)
    ranked = jnp.where(present, totals, -jnp.inf)
    is_best = jnp.arange(len(totals)) == ranked.argmax()
    best, second = ranked.max(), jnp.where(is_best, -jnp.inf, ranked).max()
    leads = is_best & (present.sum() > 1) & ~_reaches(second, best)
    advantages = jnp.where(leads, best - second, 0.0)
    return jnp.where(normalize, advantages / _spread(totals, present), advantages)


def group_based_per_turn(
    rewards: Array, token_counts: Array, *, gamma: float, normalize: bool
) -> Array:
    """`group_based` on G, among the episodes that have that turn. [N, T] -> [N, T]."""
    per_turn = jax.vmap(partial(_standardize, normalize=normalize), in_axes=1, out_axes=1)
    return per_turn(_returns(rewards, gamma), token_counts > 0)


def gpg(rewards: Array, token_counts: Array) -> Array:
    """(R - m) / the batch's share with R != 0. [B, N, T] -> [B, N]. GPG (Chu et al. 2025)."""
    totals, present = rewards.sum(-1), token_counts.any(-1)
    return jax.vmap(_center)(totals, present) * present.sum() / jnp.maximum((totals != 0).sum(), 1)


def reinforce_pp(rewards: Array, token_counts: Array, *, gamma: float) -> Array:
    """G, whitened over the batch's tokens. [B, N, T] -> [B, N, T]. REINFORCE++ (Hu 2025)."""
    return _whiten(_returns(rewards, gamma), token_counts)


def reinforce_pp_baseline(rewards: Array, token_counts: Array) -> Array:
    """R - m, whitened over the batch's tokens. [B, N, T] -> [B, N]. Hu 2025."""
    centered = jax.vmap(_center)(rewards.sum(-1), token_counts.any(-1))
    return _whiten(centered, token_counts.sum(-1))


def monte_carlo(rewards: Array, token_counts: Array, *, gamma: float) -> Array:
    """G, with no baseline. [B, N, T] -> [B, N, T]."""
    return _returns(rewards, gamma)


def none(rewards: Array, token_counts: Array) -> Array:
    """0, for learning from a teacher or a loss of your own alone. [B, N, T] -> [B, N, T]."""
    return jnp.zeros_like(rewards)


_OF_GROUP: list[Estimator] = [
    group_based,
    best_of_group,
    milestones,
    rloo,
    opo,
    grpo_passk,
    group_based_per_turn,
]
_OF_BATCH: list[Estimator] = [gpg, reinforce_pp, reinforce_pp_baseline, monte_carlo, none]
ESTIMATORS = {own.__name__: own for own in (*map(_for_each_group, _OF_GROUP), *_OF_BATCH)}
NEED_GROUPS = ESTIMATORS.keys() - {"reinforce_pp", "monte_carlo", "none"}


def find_estimator(method: str | Estimator) -> Estimator:
    if callable(method) or ":" in method:
        return import_function(method)
    if method not in ESTIMATORS:
        raise UserError(f"Unknown advantage_method '{method}'. {suggest(method, ESTIMATORS)}")
    return ESTIMATORS[method]


def compute_advantages(
    method: str | Estimator,
    rewards: ArrayLike,
    token_counts: ArrayLike,
    *,
    gamma: float = 1.0,
    normalize: bool = True,
) -> Array:
    """Advantages [groups, group_size, turns] from rewards and token counts of that shape.

    `method` is an estimator's name, `module:function` or a function. Where a count is 0 the reward
    is ignored and the result is 0; an episode with no turn is absent from every statistic.
    """
    rewards, token_counts = jnp.asarray(rewards, jnp.float32), jnp.asarray(token_counts)
    chex.assert_rank([rewards, token_counts], 3)
    chex.assert_equal_shape([rewards, token_counts])
    estimator = find_estimator(method)
    accepted = inspect.signature(estimator).parameters
    options = {"gamma": gamma, "normalize": normalize}
    estimate: Estimator = partial(estimator, **{k: v for k, v in options.items() if k in accepted})
    advantages = estimate(jnp.where(token_counts > 0, rewards, 0.0), token_counts)
    if advantages.shape == rewards.shape[:2]:
        advantages = advantages[..., None]
    elif advantages.shape != rewards.shape:
        raise UserError(
            f"advantage_method {method} returned shape {advantages.shape} for rewards of shape "
            f"{rewards.shape}. Return one value per turn, or one per episode."
        )
    return jnp.where(token_counts > 0, advantages, 0.0)


def _center(values: Array, weights: Array) -> Array:
    """`values` less their weighted mean; 0 where the weight is."""
    present = weights > 0
    mean = (values * weights).sum() / jnp.maximum(weights.sum(), 1)
    # Equal values leave a rounding residue, which a later division would magnify.
    highest = values.max(where=present, initial=-jnp.inf)
    are_equal = _reaches(values, highest).all(where=present)
    return jnp.where(present & ~are_equal, values - mean, 0.0)


def _reaches(values: Array, level: Array) -> Array:
    """Equal rewards can round differently when they are summed over different turns."""
    return values >= level - 1e-6 * abs(level)


def _variance(values: Array, weights: Array) -> Array:
    return (weights * _center(values, weights) ** 2).sum() / jnp.maximum(weights.sum() - 1, 1)


def _spread(values: Array, present: Array) -> Array:
    return jnp.sqrt(_variance(values, present)) + 1e-6


def _standardize(values: Array, present: Array, normalize: bool) -> Array:
    centered = _center(values, present)
    return jnp.where(normalize, centered / _spread(values, present), centered)


def _whiten(values: Array, token_counts: Array) -> Array:
    return _center(values, token_counts) / jnp.sqrt(_variance(values, token_counts) + 1e-8)


def _returns(rewards: Array, gamma: float) -> Array:
    """The return from each turn on, along the last axis."""

    def add_turn(later: Array, reward: Array) -> tuple[Array, Array]:
        return (reward + gamma * later,) * 2

    by_turn = jnp.moveaxis(rewards, -1, 0)
    _, returns = jax.lax.scan(add_turn, jnp.zeros_like(by_turn[0]), by_turn, reverse=True)
    return jnp.moveaxis(returns, 0, -1)
