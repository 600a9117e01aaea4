"""Refusing an algorithm that cannot work, and keys that it would leave without effect."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial

import jax
import numpy as np

from mtrl_jax.algorithms.advantages import NEED_GROUPS, compute_advantages, find_estimator
from mtrl_jax.algorithms.batch import batch_of_trajectories
from mtrl_jax.algorithms.losses import clip_bounds, find_loss, token_losses
from mtrl_jax.algorithms.objective import COEFFICIENTS, Objective
from mtrl_jax.algorithms.optimizer import learning_rates
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import UserError, describe
from mtrl_jax.io.user_code import import_function
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Sample, Trajectory


def checked_objective(recipe: Recipe) -> Objective:
    if recipe.sampling_top_p < 1:
        raise UserError(
            "Training needs sampling_top_p=1: cutting off the tail biases the gradient."
        )
    if recipe.temperature == 0:
        raise UserError(
            "Training needs a temperature above 0, or a group's rollouts are all alike."
        )
    if recipe.group_size == 1 and recipe.advantage_method in NEED_GROUPS and not recipe.teacher:
        raise UserError(
            f"advantage_method={recipe.advantage_method} compares a task's rollouts, so it needs "
            "a group_size of 2 or more."
        )
    estimator, loss = find_estimator(recipe.advantage_method), find_loss(recipe.loss_fn)
    learning_rates(recipe, recipe.max_steps)
    if recipe.loss_columns:
        import_function(recipe.loss_columns)
    bounds = clip_bounds(loss, recipe.clip_low_threshold, recipe.clip_high_threshold)
    coefficients = {k: getattr(recipe, k) for k in COEFFICIENTS}
    objective = Objective(loss, **bounds, **coefficients)
    ones = np.ones((2, recipe.group_size, 3), np.int32)
    trials = {
        "advantage_method": lambda: compute_advantages(estimator, ones, ones),
        "loss_fn": lambda: (
            _try_batch_loss(objective, recipe)
            if objective.is_of_batch
            else _try_token_loss(partial(token_losses, loss, **bounds))
        ),
    }
    for key, trial in trials.items():
        try:
            if callable(code := getattr(recipe, key)) or ":" in code:
                trial()
        except Exception as error:
            raise UserError(f"{key} fails on a trial batch. {describe(error)}") from error
    return objective


def refuse_idle_keys(recipe: Recipe, objective: Objective, mixture: Mixture) -> None:
    estimator = inspect.signature(find_estimator(recipe.advantage_method)).parameters
    loss = inspect.signature(find_loss(recipe.loss_fn)).parameters
    own_splits = all(isinstance(part.tasks, Mapping) for part in mixture.parts.values())
    reasons = {
        "gamma": "gamma" not in estimator and "this advantage_method does not discount",
        **{
            f"{bound}_threshold": bound not in loss and f"this loss_fn takes no {bound}"
            for bound in ("clip_low", "clip_high")
        },
        "max_wasted_calls": recipe.agent_urls and "an agent behind a URL runs its own tools",
        "exploration_target": not recipe.exploration_coef
        and "it aims a bonus that is off while exploration_coef is 0",
        "distill_coef": not recipe.teacher and "there is no teacher",
        "loss_columns": not (objective.is_of_batch and recipe.has_own_loss)
        and "only a batch loss of your own reads columns",
        "loss_aggregation": recipe.loss_fn == "gspo"
        and recipe.loss_aggregation != "episode_mean"
        and not any(getattr(recipe, name) for name in COEFFICIENTS)
        and "gspo averages over episodes",
        **dict.fromkeys(
            ("val_fraction", "test_fraction"), own_splits and "the tasks bring their own splits"
        ),
    }
    for key, reason in reasons.items():
        if reason and getattr(recipe, key) != getattr(Recipe(), key):
            raise UserError(f"{key} would have no effect, since {reason}. Remove it.")


def _try_batch_loss(objective: Objective, recipe: Recipe) -> None:
    if recipe.loss_columns or recipe.teacher:
        return  # its columns come only with real episodes
    turns = [Sample([0], [1, 2], [-1.0, -0.5]), Sample([0, 1, 2], [3], [-2.0])]
    group = [Trajectory(turns, [0, member % 2]) for member in range(recipe.group_size)]
    batch = batch_of_trajectories([group] * recipe.global_batch_size, recipe, recipe.max_turns)
    try:
        jax.eval_shape(objective, batch.tokens)
    except KeyError as error:
        raise KeyError(f"{error.args[0]}. If that is a column, set loss_columns") from error


def _try_token_loss(losses: Callable[..., jax.Array]) -> None:
    """The learner passes the tokens of many episodes as one flat list, in any order."""
    values = np.random.default_rng(0).uniform(-1, 0, (3, 12)).astype(np.float32)
    values[1] = values[0] + values[1] / 10
    values[2] *= np.resize([1, -1], 12)
    together = jax.jit(losses)(*values)
    if not np.allclose(together, jax.jit(jax.vmap(losses))(*values[..., None])[:, 0], atol=1e-5):
        raise ValueError(
            "A token's loss depends on other tokens, but it is given those of many episodes at "
            "once. Make it elementwise, or make it a batch loss: a function of one `Tokens` record."
        )
