"""Finding the agent that the settings name."""

import inspect

from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import UserError
from mtrl_jax.io.user_code import import_function
from mtrl_jax.rollouts.agent import Agent, tool_agent
from mtrl_jax.settings import RolloutSettings


def find_agent(settings: RolloutSettings, mixture: Mixture) -> Agent:
    """The built-in agent, a Python function, or agents behind URLs."""
    if not (agent := settings.agent):
        if unpaid := [name for name, part in mixture.parts.items() if not part.reward]:
            raise UserError(
                f"{mixture.dataset or unpaid[0]} has no reward. Label every task, give a reward "
                "function, or set agent to one that reports a reward."
            )
        return tool_agent
    if isinstance(agent, list) or settings.agent_urls:
        from mtrl_jax.serving.external_agents import ExternalAgents

        return ExternalAgents(settings, settings.agent_urls)
    function = import_function(agent)
    if not any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        raise UserError(f"agent {agent} should be a URL, or an `async def` that takes a rollout.")
    return function
