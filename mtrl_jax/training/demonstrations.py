"""The conversations that a warm start imitates: from a scripted policy, or from a file."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from mtrl_jax.envs.environment import Script
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import UserError, suggest
from mtrl_jax.io.user_code import import_function
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Task
from mtrl_jax.rollouts.agent import Agent, tool_agent
from mtrl_jax.rollouts.collector import Collector
from mtrl_jax.rollouts.responders import scripted_responder
from mtrl_jax.rollouts.rollout import EpisodeOver, Rollout
from mtrl_jax.training.conversation_files import Conversation, read_conversations


def gather_demonstrations(recipe: Recipe, mixture: Mixture | None) -> list[Conversation]:
    """`mixture` holds the recipe's `env`, if it has one."""
    if recipe.warm_start_file:
        tools = opening(recipe, mixture, mixture.tasks("all")[:1])[0].tools if mixture else []
        return read_conversations(Path(recipe.warm_start_file), tools)
    if not recipe.warm_start_demonstrations:
        return []
    if not mixture:
        raise UserError("warm_start_demonstrations needs an env. Set one, or set it to 0.")
    scripts = {name: _find_script(recipe, mixture, name) for name in mixture.parts}
    count = min(recipe.warm_start_demonstrations, len(mixture.tasks("train")))
    tasks = list(
        {id(t): t for t in islice(mixture.draws(recipe.seed, "warm start"), count)}.values()
    )
    return _play(recipe, mixture, tasks, lambda task: scripts[task.env], tool_agent)


def opening(recipe: Recipe, mixture: Mixture, tasks: Sequence[Task]) -> list[Conversation]:
    """What the policy is shown first on each task. Tools can depend on the task's world."""

    async def say_nothing(rollout: Rollout) -> None:
        await rollout.chat(rollout.messages)

    played = _play(recipe, mixture, tasks, lambda task: lambda *_: "", say_nothing)
    return [Conversation(messages[:-1], tools) for messages, tools in played]


def _play(
    recipe: Recipe,
    mixture: Mixture,
    tasks: Sequence[Task],
    script_for: Callable[[Task], Script],
    agent: Agent,
) -> list[Conversation]:
    tools = {}

    async def play(rollout: Rollout) -> float:
        tools[id(rollout.task)] = rollout.tools
        with suppress(EpisodeOver):
            await agent(rollout)
        return 0.0  # so that no judge is paid to read a demonstration

    with Collector(recipe, mixture.unscored(), scripted_responder(script_for), play) as collector:
        episodes = [group[0] for group in collector.play(tasks, 1, recipe.sampling, "warm start")]
    for episode in episodes:
        where = f"{episode.task.env}, task {episode.task.id}"
        if episode.error:
            raise UserError(f"{where} failed before training. {episode.error}")
        if episode.ending == "turn_cap":
            raise UserError(
                f"{where}: the demonstration needs over {recipe.max_turns} turns. Raise max_turns."
            )
    return [Conversation(episode.messages, tools[id(episode.task)]) for episode in episodes]


def _find_script(recipe: Recipe, mixture: Mixture, env: str) -> Script:
    wanted, scripts = recipe.warm_start_policy, mixture.parts[env].policies
    if wanted and (callable(wanted) or ":" in wanted):
        return import_function(wanted)
    if not scripts:
        raise UserError(
            f"{env} has no scripted policy to demonstrate it. Give it `policies`, or set "
            "warm_start_policy or warm_start_file, or set warm_start_demonstrations=0."
        )
    if wanted and wanted not in scripts:
        raise UserError(f"{env} has no warm_start_policy '{wanted}'. {suggest(wanted, scripts)}")
    return scripts[wanted or next(iter(scripts))]
