"""Recipe keys that the rest of a recipe would leave without effect."""

import inspect
from collections.abc import Mapping

from mtrl_jax.algorithms.advantages import find_estimator
from mtrl_jax.algorithms.losses import find_loss
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import UserError
from mtrl_jax.recipe import Recipe


def refuse_idle_keys(recipe: Recipe, mixture: Mixture) -> None:
    estimator = inspect.signature(find_estimator(recipe.advantage_method)).parameters
    loss = inspect.signature(find_loss(recipe.loss_fn)).parameters
    own_splits = all(isinstance(part.tasks, Mapping) for part in mixture.parts.values())
    reasons = {
        "gamma": "gamma" not in estimator and "this advantage_method does not discount",
        **{
            f"{bound}_threshold": bound not in loss and f"this loss_fn takes no {bound}"
            for bound in ("clip_low", "clip_high")
        },
        **dict.fromkeys(
            ("val_fraction", "test_fraction"), own_splits and "the tasks bring their own splits"
        ),
    }
    for key, reason in reasons.items():
        if reason and getattr(recipe, key) != getattr(Recipe(), key):
            raise UserError(f"{key} would have no effect, since {reason}. Remove it.")
