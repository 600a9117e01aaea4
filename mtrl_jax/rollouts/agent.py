"""What an agent is, and the built-in one."""

from collections.abc import Awaitable, Callable
from typing import Any

from mtrl_jax.rollouts.rollout import Rollout

Agent = Callable[[Rollout], Awaitable[Any]]
"""Plays an episode. What it returns, unless that is None, is the reward."""


async def tool_agent(rollout: Rollout) -> None:
    """Ask, run the tools that were called, and ask again, until the episode is done."""
    messages = rollout.messages
    while not rollout.is_over:
        reply = await rollout.chat(messages)
        messages.append(reply)
        if "tool_calls" in reply:
            messages += [await rollout.run_tool(requested) for requested in reply["tool_calls"]]
        elif answer := await rollout.respond(reply):
            messages.append(answer)
        else:
            return
