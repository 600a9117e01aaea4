"""Multi-turn reinforcement learning for tool-using language-model agents, in JAX.

The names in `__all__` are the public interface. Each is imported on first use, so that
`import mtrl_jax` loads neither JAX, MLflow nor transformers.
"""

import importlib
from typing import Any

_HOMES = {
    "algorithms.advantages": ("compute_advantages",),
    "algorithms.losses": ("token_losses",),
    "runs.episodes": ("read_episodes",),
    "envs.answers": ("exact_score", "field_reward", "format_answer", "parse_answer"),
    "envs.environment": ("Environment", "World"),
    "envs.mixture": ("load_environment",),
    "envs.replay": ("record_tools", "replay_tools"),
    "envs.rewards": ("judge_reward", "required_steps", "weighted_reward"),
    "envs.sandbox": ("Sandbox",),
    "envs.sql": ("Database",),
    "envs.tools": ("Tool", "ends_episode"),
    "errors": ("RunError", "UserError"),
    "jobs.check": ("check",),
    "jobs.evaluate": ("evaluate",),
    "jobs.export": ("export",),
    "jobs.report": ("report",),
    "jobs.serve": ("serve",),
    "jobs.train": ("train",),
    "records": ("Episode", "Reward", "Score", "Task", "ToolCall"),
    "rollouts.rollout": ("EpisodeOver", "Rollout"),
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mtrl_jax' has no attribute '{name}'")
    return getattr(importlib.import_module(f"mtrl_jax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
