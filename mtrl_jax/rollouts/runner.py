"""Episodes from start to verdict, under a concurrency limit, a deadline and retries.

Drawing again where the policy may be at fault would flatter it, so whom an attempt's end is blamed
on decides whether it is retried, and every attempt that is replaced stays on its episode's record.
"""

import asyncio
import logging
import sysconfig
import traceback
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mtrl_jax.algorithms.seeds import derive_seed
from mtrl_jax.envs.calling import EpisodeThread
from mtrl_jax.envs.environment import Environment, World
from mtrl_jax.envs.main_thread import WrongThread
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.envs.outages import is_outage
from mtrl_jax.envs.verdicts import as_reward, as_score
from mtrl_jax.errors import RunError, describe
from mtrl_jax.records import Blame, Episode, Group, Sampling, Score, Task
from mtrl_jax.redaction import printable
from mtrl_jax.rollouts.agent import Agent
from mtrl_jax.rollouts.responders import Responder
from mtrl_jax.rollouts.rollout import EpisodeOver, Rollout, overrides
from mtrl_jax.settings import RolloutSettings

FIRST_BACKOFF_S = 0.25
LONGEST_BACKOFF_S = 30.0
TEARDOWN_S = 10.0
SHORTEST_WAIT_S = 0.1
WAVES_TO_STALL, FEWEST_TO_STALL, STALLED_SHARE = 3, 8, 0.9
"""A job stops when nearly all of so many waves of rollouts, and of so many rollouts, time out."""
_NOT_THE_USERS = (str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib")))

log = logging.getLogger(__name__)


class AgentFailed(Exception):
    """An agent behind a URL reported a failure, or answered with one."""


class EpisodeRunner:
    def __init__(
        self,
        settings: RolloutSettings,
        mixture: Mixture,
        responder: Responder,
        agent: Agent,
        on_active: Callable[[int], None] = lambda episodes: None,
    ) -> None:
        """`on_active` is told how many episodes can be running, whenever that changes."""
        self.settings, self.mixture = settings, mixture
        self.responder, self.agent, self._on_active = responder, agent, on_active
        self.counts = Counter(started=0, finished=0, failed=0, timed_out=0, cancelled=0)
        """Attempts: each one that started ends under exactly one of the other names."""
        self.unfinished = self.delivered = 0
        self._slots = asyncio.Semaphore(settings.concurrency())
        window = max(WAVES_TO_STALL * settings.concurrency(), FEWEST_TO_STALL)
        self._timed_out: deque[bool] = deque([False] * window, window)
        """Of the latest first attempts. Retries would make a few hard tasks look like many."""

    async def groups(
        self,
        tasks: Sequence[Task],
        size: int,
        sampling: Sampling,
        *purpose: int | str,
        trains: bool = False,
        max_wasted_calls: int | None = None,
    ) -> list[Group]:
        """`size` episodes of each task. Their randomness comes from the seed and `purpose`."""
        playing = []
        for draw, task in enumerate(tasks):
            for member in range(size):
                seed = derive_seed(self.settings.seed, *purpose, draw, member)
                episode = self._episode(task, sampling, seed, trains, max_wasted_calls)
                playing.append(asyncio.create_task(episode))
                playing[-1].add_done_callback(lambda _: self._count_unfinished(-1))
        self._count_unfinished(len(playing))
        try:
            episodes = await asyncio.gather(*playing)
        except Exception:
            for other in playing:
                other.cancel()
            raise
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]

    def _count_unfinished(self, change: int) -> None:
        self.unfinished += change
        self._on_active(min(self.unfinished, self.settings.concurrency()))

    async def _episode(
        self, task: Task, sampling: Sampling, seed: int, trains: bool, max_wasted_calls: int | None
    ) -> Episode:
        settings, retried = self.settings, list[Blame]()
        for retry in range(settings.rollout_max_retries + 1):
            if retry:
                backoff = FIRST_BACKOFF_S * 2 ** min(retry - 1, 20)
                await asyncio.sleep(min(backoff, LONGEST_BACKOFF_S))
                seed = derive_seed(seed, "retry")
            async with self._slots:
                self._require_progress()
                limits = sampling, settings.max_turns, seed, max_wasted_calls
                episode = await self._attempt(Rollout(task, self.responder, *limits))
            if not retry:
                self._note_first_attempt(episode)
            may_retry = episode.blame == "outage" or (trains and episode.blame == "policy")
            if episode.ending not in ("failed", "timed_out") or not may_retry:
                break
            retried.append(episode.blame)
        self.delivered += 1
        if self.mixture.parts[task.env].score and not episode.score:
            failure = Score(False, completed=False) if episode.counts else None
            episode = replace(episode, score=failure, lacks_score=not failure)
        return replace(episode, retried=tuple(retried[:retry]))

    def _note_first_attempt(self, episode: Episode) -> None:
        if episode.ending == "timed_out" and not any(self._timed_out):
            log.warning(
                "A rollout of task %s timed out. %s", printable(episode.task.id), episode.error
            )
        self._timed_out.append(episode.ending == "timed_out")

    def _require_progress(self) -> None:
        """Without this, a tool that hangs for good would cost a timeout for each queued attempt."""
        count, window = sum(self._timed_out), len(self._timed_out)
        if count >= STALLED_SHARE * window and count > self.settings.max_failed_fraction * window:
            raise RunError(
                f"{count} of the last {window} rollouts got no verdict within rollout_timeout "
                f"({self.settings.rollout_timeout:g} s). A tool, world, agent or reward may hang. "
                "If they are only slow, raise rollout_timeout."
            )

    async def _attempt(self, rollout: Rollout) -> Episode:
        self.counts["started"] += 1
        state, timeout = "cancelled", self.settings.rollout_timeout
        work = asyncio.create_task(self._play(rollout, self.mixture.parts[rollout.task.env]))
        try:
            # Unlike a timeout, this returns on time even if the work ignores being cancelled.
            while not work.done() and rollout.seconds < timeout:
                await asyncio.wait([work], timeout=max(timeout - rollout.seconds, SHORTEST_WAIT_S))
            if not work.done():
                cause = f"No verdict within rollout_timeout ({timeout:g} s)."
                # A hung tool cannot be told from a policy that made it hang.
                blame: Blame = "policy" if rollout.turns else "outage"
                episode = replace(rollout.episode(), ending="timed_out", error=cause, blame=blame)
            elif work.cancelled():
                episode = replace(
                    rollout.episode(), ending="failed", error="CancelledError", blame="outage"
                )
            else:
                episode = work.result()
            state = episode.ending if episode.ending in ("failed", "timed_out") else "finished"
            return episode
        finally:
            work.cancel()
            self.counts[state] += 1
            await tear_down(rollout)

    async def _play(self, rollout: Rollout, environment: Environment) -> Episode:
        given = None
        try:
            await rollout.open(environment)
            try:
                given = await self.agent(rollout)
            except* EpisodeOver:
                pass
            if not rollout.turns:
                raise ValueError("The agent finished without calling the model.")
        except (Exception, SystemExit, WrongThread) as error:
            episode = _ended_by(error, rollout.episode())
            if episode.ending != "crashed":
                return episode
        else:
            episode = rollout.episode()
        toolbox = None if self.settings.agent else rollout.toolbox
        live = replace(episode, world=rollout.world, toolbox=toolbox)
        return await _judge(episode, live, environment, given, rollout.thread)


def _ended_by(error: BaseException, episode: Episode) -> Episode:
    episode = replace(episode, error=describe(error) + _place_of(error))
    if is_outage(error) or (isinstance(error, AgentFailed) and not episode.turns):
        return replace(episode, ending="failed", blame="outage")
    if episode.ending == "context_full" and not episode.turns:
        return episode
    if isinstance(error, RunError | WrongThread) or not episode.turns:
        return replace(episode, ending="failed", blame="code")
    # Most likely the agent choked on a reply. Its protocol has a URL's failure go unjudged.
    return replace(episode, ending="failed" if isinstance(error, AgentFailed) else "crashed")


def _place_of(error: BaseException) -> str:
    """The line of the user's own code that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    return f" (at {Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


async def _judge(
    episode: Episode, live: Episode, environment: Environment, given: Any, thread: EpisodeThread
) -> Episode:
    """A reward that fails is not retried: that would favour the episodes that it can judge."""
    try:
        # What a crash leaves behind may look like a success, so it is not scored.
        if environment.score and episode.ending != "crashed":
            episode = replace(episode, score=as_score(await thread.call(environment.score, live)))
    except Exception as failure:
        episode = replace(episode, error=f"The scorer failed. {describe(failure)}", blame="code")
        if is_outage(failure):
            return replace(episode, ending="failed", blame="outage")
    try:
        if given is None and environment.reward:
            given = await thread.call(environment.reward, live)
        elif given is None and episode.ending != "finished":
            cause = episode.error or f"The agent was stopped ({episode.ending})."
            return replace(episode, error=f"No reward. {cause}")
        return replace(episode, reward=as_reward(given, len(episode.turns)))
    except Exception as failure:
        blame: Blame = "outage" if is_outage(failure) else "code"
        return replace(episode, error=f"No reward. {describe(failure)}", blame=blame)


async def tear_down(rollout: Rollout) -> None:
    world, thread = rollout.world, rollout.thread
    if world is None or not overrides(world, "close"):
        thread.close()
        return
    closing = asyncio.ensure_future(_close(world, thread))
    await asyncio.wait([closing], timeout=TEARDOWN_S)
    if not closing.done() or closing.exception():
        cause = describe(closing.exception() or TimeoutError()) if closing.done() else "it hangs"
        log.warning(
            "Closing the world of task %s failed: %s", printable(world.task.id), printable(cause)
        )


async def _close(world: World, thread: EpisodeThread) -> None:
    await asyncio.sleep(0)  # a call that was just cancelled first gives up the thread
    try:
        await thread.call(world.close)
    finally:
        thread.close()
