"""A collector for a policy."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import UserError
from mtrl_jax.io.display import Display
from mtrl_jax.rollouts.agent import Agent
from mtrl_jax.rollouts.collector import Collector
from mtrl_jax.serving.agents import find_agent
from mtrl_jax.settings import RolloutSettings, TaskSettings
from mtrl_jax.training import held_out
from mtrl_jax.training.policy import Policy
from mtrl_jax.training.remote_policy import responding_remotely
from mtrl_jax.training.sources import settle_answer_format


def open_collector(
    policy: Policy, env: Any = None, **keys: Any
) -> AbstractContextManager[Collector]:
    """A collector of the policy's episodes in `env`, or else in the policy's own tasks.

    `keys` are a recipe's, of tasks and rollouts. No task that a run trained on is held out.
    """
    if "temperature" in keys:
        raise UserError("Give the temperature to load_policy, so that training uses it too.")
    recipe = policy.recipe.updated_within(keys, TaskSettings, RolloutSettings)
    if env is not None:
        # What `load_policy` was given stands. Only what a run brought along may not.
        resets = policy.recipe.keys_for_playing(env, keys) if policy.run else {"env": env}
        recipe = recipe.updated(**resets)
    recipe = settle_answer_format(recipe, policy.model)
    mixture = Mixture.of_prompts(recipe)
    for finding in mixture.findings:
        Display().finding(finding)
    if policy.run:
        held_out.keep_apart_from(policy.run, recipe, mixture)
    return collecting(policy, recipe, mixture, find_agent(recipe, mixture))


@contextmanager
def collecting(
    policy: Policy,
    settings: RolloutSettings,
    mixture: Mixture,
    agent: Agent,
    step_rollouts: int = 0,
    **options: Any,
) -> Iterator[Collector]:
    """For tasks that are loaded already. `options` are the collector's."""
    copies = len(settings.sampler_url) or policy.model.placement.lanes
    concurrency = settings.concurrency(copies, step_rollouts)
    settings = settings.model_copy(update={"rollout_max_concurrency": concurrency})
    sampling = (
        responding_remotely(policy, settings) if settings.sampler_url else policy.responding()
    )
    with (
        sampling as responder,
        Collector(settings, mixture, responder, agent, responder.sampler, **options) as collector,
    ):
        yield collector
