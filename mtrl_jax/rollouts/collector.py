"""Groups of episodes on demand, for code that is not asynchronous."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import count, islice
from typing import Any, Self

from mtrl_jax.envs.environment import SPLITS
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import RunError, UserError, suggest
from mtrl_jax.records import Group, Sampling, Task
from mtrl_jax.rollouts.agent import Agent
from mtrl_jax.rollouts.background_jobs import BackgroundJobs
from mtrl_jax.rollouts.responders import Responder
from mtrl_jax.rollouts.runner import TEARDOWN_S, EpisodeRunner
from mtrl_jax.sampling.protocol import Sampler, Versioned
from mtrl_jax.settings import RolloutSettings

STALL_S = 30.0


class Collector:
    """Plays an environment's tasks. `open_collector` makes one for a policy."""

    def __init__(
        self,
        settings: RolloutSettings,
        mixture: Mixture,
        responder: Responder,
        agent: Agent,
        sampler: Sampler | None = None,
        on_tick: Callable[[EpisodeRunner], None] = lambda runner: None,
        in_step: bool = True,
    ) -> None:
        """`in_step` has the sampler wait for all open episodes, so that results repeat exactly."""
        self.settings, self.mixture, self._sampler = settings, mixture, sampler
        # How many requests another agent has open is anybody's guess.
        expect = [sampler.expect] if sampler and in_step and not settings.agent else []
        self.runner = EpisodeRunner(settings, mixture, responder, agent, *expect)
        self._on_tick, self._resources = on_tick, AsyncExitStack()
        self._draws, self._collections = mixture.draws(settings.seed, "train"), count()
        self._is_open = False
        self.examples: Sequence[Group] = ()
        """The episodes whose replies the sampler drafts from after the next `publish`."""

    def __enter__(self) -> Self:
        patience_s = self.settings.rollout_timeout + STALL_S
        self.loop = BackgroundJobs(patience_s, lambda: self._on_tick(self.runner))
        self._is_open = True
        try:
            parts: list[Any] = [self.runner.responder, self.runner.agent]
            for part in parts:
                if hasattr(part, "__aenter__"):
                    self.loop.wait(self.loop.start(self._resources.enter_async_context(part)))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        self.loop.close(self._release(), TEARDOWN_S + 5)

    def tasks(self, split: str) -> list[Task]:
        """Those of `train`, `val`, `test` or `all`."""
        if split not in (*SPLITS, "all"):
            raise UserError(f"Unknown split '{split}'. {suggest(split, (*SPLITS, 'all'))}")
        return self.mixture.tasks(split)

    def draw(self, count: int) -> list[Task]:
        """The next training tasks, in the order in which `train` would take them."""
        self.mixture.require_training_permission()
        return list(islice(self._draws, count))

    def collect(
        self, tasks: Sequence[Task], group_size: int = 1, *, greedy: bool = False
    ) -> list[Group]:
        """`group_size` episodes of each task, with their rewards and scores."""
        if group_size < 1:
            raise UserError(f"group_size should be 1 or more, not {group_size}.")
        sampling = self.settings.sampling
        sampling = Sampling(sampling.max_tokens, 0) if greedy else sampling
        placed = list(map(self._placed, tasks))
        groups = self.play(placed, group_size, sampling, "collect", next(self._collections))
        require_verdicts(self.settings, groups, "collect")
        if not greedy:
            self.examples = groups
        return groups

    def publish(self, policy: Versioned) -> None:
        """Sample from this policy from now on. Open episodes carry on."""
        assert self._sampler, "only a model of our own takes new weights"
        self._sampler.publish(policy.weights, policy.version)
        episodes = [episode for group in self.examples for episode in group]
        self._sampler.draft_from([sample for episode in episodes for sample in episode.samples])

    def play(
        self, tasks: Sequence[Task], size: int, sampling: Sampling, *purpose: int | str
    ) -> list[Group]:
        """The episodes' randomness comes from the seed and `purpose` alone."""
        if not self._is_open:
            raise UserError("This collector is closed. Use it inside its `with` block.")
        return self.loop.wait(self.loop.start(self.runner.groups(tasks, size, sampling, *purpose)))

    @property
    def usage(self) -> Counter[str]:
        """The tokens of all that it has played: `prefill`, `cached` and `sample`."""
        return Counter(getattr(self.runner.responder, "usage", {}))

    @property
    def sampler_counts(self) -> Counter[str]:
        return Counter(self._sampler.counts if self._sampler else {})

    def _placed(self, task: Task) -> Task:
        if not isinstance(task, Task):
            raise UserError(
                f"Give a list of Task records, such as those of draw(), not {task!r:.80}."
            )
        if task.env in (names := list(self.mixture.parts)):
            return task
        if len(names) > 1:
            raise UserError(f"Set the task's env to one of {', '.join(names)}.")
        return replace(task, env=names[0])

    async def _release(self) -> None:
        # Cancelled episodes close their worlds first.
        deadline = time.monotonic() + TEARDOWN_S
        while self.runner.unfinished and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        await self._resources.aclose()


def require_verdicts(settings: RolloutSettings, groups: Sequence[Group], what: str) -> None:
    episodes = [episode for group in groups for episode in group]
    failed = [episode for episode in episodes if episode.reward is None]
    if len(failed) > settings.max_failed_fraction * len(episodes):
        # One rollout's crash often makes the others time out.
        cause = min(failed, key=lambda episode: episode.ending == "timed_out").error
        raise RunError(
            f"{len(failed)} of {len(episodes)} rollouts failed in {what}, which is more than "
            f"max_failed_fraction ({settings.max_failed_fraction:g}). The first cause: {cause}"
        )
