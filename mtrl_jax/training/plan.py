"""A training job whose input has been checked."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtrl_jax.algorithms.objective import Objective
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.model.loading import Model
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Finding
from mtrl_jax.rollouts.agent import Agent
from mtrl_jax.training.sources import PolicySource
from mtrl_jax.training.task_record import Record
from mtrl_jax.training.warm_start import Demonstration


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    mixture: Mixture
    agent: Agent
    objective: Objective
    model: Model
    teacher: PolicySource | None
    demonstrations: Sequence[Demonstration]
    task_record: Record
    findings: Sequence[Finding]
    """What stays true of the run, whatever its metrics."""
