"""Rollouts on an event loop of their own, for callers that block: a learner, or a notebook."""

import asyncio
import concurrent.futures
import inspect
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from typing import Any, Self, TypeVar

from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import RunError, UserError
from mtrl_jax.io.user_code import import_function
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Group, Sampling, Task
from mtrl_jax.rollouts.responders import Policy
from mtrl_jax.rollouts.rollout import tool_agent
from mtrl_jax.rollouts.runner import TEARDOWN_S, Agent, EpisodeRunner

T = TypeVar("T")
TICK_S = 0.25
STALL_S = 30.0


class Rollouts:
    def __init__(self, recipe: Recipe, mixture: Mixture, policy: Policy, agent: Agent) -> None:
        self.runner = EpisodeRunner(recipe, mixture, policy, agent)
        self.on_tick: Callable[[], None] = lambda: None
        """Called now and then on the thread that waits."""
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="mtrl", daemon=True)
        self._resources = AsyncExitStack()
        self._jobs: set[Future[Any]] = set()

    def __enter__(self) -> Self:
        self._thread.start()
        try:
            for part in (self.runner.policy, self.runner.agent):
                if hasattr(part, "__aenter__"):
                    self.wait(self.start(self._resources.enter_async_context(part)))  # type: ignore[arg-type]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for job in list(self._jobs):
            job.cancel()
        with suppress(TimeoutError):
            self.start(self._shut_down()).result(TEARDOWN_S + 5)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(1)
        if not self._thread.is_alive():
            self._loop.close()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        job = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job

    def wait(self, job: Future[T]) -> T:
        """Rollouts time themselves out, so only a blocked loop could make this wait for ever."""
        patience = self.runner.recipe.rollout_timeout + STALL_S
        alive, last_alive = threading.Event(), time.monotonic()
        while not concurrent.futures.wait([job], TICK_S).done:
            self.on_tick()
            if alive.is_set():
                last_alive = time.monotonic()
                alive.clear()
            elif time.monotonic() - last_alive > patience:
                raise RunError(
                    f"An async tool, reward or agent blocked the event loop for {patience:g} s. "
                    "Write code that blocks as a plain function, which gets its own thread."
                )
            self._loop.call_soon_threadsafe(alive.set)
        return job.result()

    def run(
        self, tasks: Sequence[Task], size: int, sampling: Sampling, *purpose: int | str
    ) -> list[Group]:
        return self.wait(self.start(self.runner.groups(tasks, size, sampling, *purpose)))

    async def _shut_down(self) -> None:
        # Cancelled episodes close their worlds first.
        deadline = time.monotonic() + TEARDOWN_S
        while self.runner.unfinished and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        await self._resources.aclose()
        if rest := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in rest:
                task.cancel()
            await asyncio.wait(rest, timeout=1)


def find_agent(recipe: Recipe, mixture: Mixture) -> Agent:
    """The built-in agent, a Python function, or agents behind URLs."""
    agent = recipe.agent
    if not agent:
        for name in (name for name, part in mixture.parts.items() if not part.reward):
            raise UserError(
                f"{recipe.dataset or name} has no reward. Label every task, give a reward "
                "function, or set agent to one that reports a reward."
            )
        return tool_agent
    if isinstance(agent, list) or (isinstance(agent, str) and "://" in agent):
        from mtrl_jax.serving.external_agents import ExternalAgents

        return ExternalAgents(recipe, agent if isinstance(agent, list) else agent.split(","))
    function = import_function(agent)
    if not any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        raise UserError(f"agent {agent} should be a URL, or an `async def` that takes a rollout.")
    return function


def require_verdicts(recipe: Recipe, groups: Sequence[Group], what: str) -> None:
    episodes = [episode for group in groups for episode in group]
    failed = [episode for episode in episodes if episode.reward is None]
    if len(failed) > recipe.max_failed_fraction * len(episodes):
        # One rollout's crash often makes the others time out.
        cause = min(failed, key=lambda episode: episode.ending == "timed_out").error
        raise RunError(
            f"{len(failed)} of {len(episodes)} rollouts failed in {what}, which is more than "
            f"max_failed_fraction ({recipe.max_failed_fraction:g}). The first cause: {cause}"
        )
