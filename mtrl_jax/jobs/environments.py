"""Loading an environment as a job would."""

from pathlib import Path
from typing import Any

from mtrl_jax.envs.environment import Environment
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.recipe import Recipe


def load_environment(source: str | Path, /, **keys: Any) -> Environment:
    """A built-in name, an SOP folder, `file.py:name` or `module:name`. `keys` are a recipe's."""
    (environment,) = Mixture.of_env(Recipe().updated(env=source, **keys)).parts.values()
    return environment
