import asyncio
import math
import threading
import time
from collections import Counter

import pytest
from helpers import Puppet, call_text, collector_for, play, play_all, wait_until

from mtrl_jax import Environment, EpisodeOver, Reward, RunError, Sandbox, Task, World, format_answer
from mtrl_jax.algorithms.sequences import extend_turns
from mtrl_jax.recipe import Recipe
from mtrl_jax.rollouts import runner
from mtrl_jax.rollouts.collector import require_verdicts
from mtrl_jax.training.scheduler import Schedule, Scheduler


def scheduler_of(collector):
    schedule = Schedule(collector.settings, len(collector.mixture.tasks("train")))
    return Scheduler(collector, schedule, slice(0, None, 1))


def one(episode):
    return 1


def add(a: int, b: int) -> int:
    return a + b


def doing(action, prompts, **options):
    """An environment whose one tool runs `action(prompt)`."""

    class Doing(World):
        def tools(self):
            return [self.act]

        def act(self):
            return action(self.task.prompt)

    return Environment(prompts, world=Doing, **{"reward": one} | options)


def acting():
    return Puppet.saying(call_text("act"), "done")


@pytest.fixture
def forever():
    event = threading.Event()
    yield event.wait
    event.set()


def test_bad_tool_calls_are_observations():
    ran = []

    def add(a: int) -> None:
        ran.append(a)

    bodies = ['{"name": "add", "arguments": {"a":1,', '{"name": "add", "arguments": [1]}']
    replies = [f"<tool_call>{body}</tool_call>" for body in bodies]
    puppet = Puppet.saying(*replies, call_text("sum"), call_text("add", a="x"), "done")
    (episode,) = play(Environment(["go"], [add], reward=one), puppet)
    assert [result.is_error for result in episode.tool_results] == [True] * 4
    assert "a: Input should be a valid integer" in episode.tool_results[3].output
    assert not ran
    assert extend_turns(episode.trajectory().samples) == [[0, 1, 2, 3, 4]]


def test_every_rollout_ends_in_one_counted_state(forever):
    def action(prompt):
        if prompt == "raises":
            raise ConnectionError("the database is down")
        return forever() if prompt == "hangs" else "ok"

    env = doing(action, ["a", "b", "c", "hangs", "raises"])
    with collector_for(env, acting(), rollout_timeout=2, rollout_max_concurrency=2) as collector:
        episodes = play_all(collector)
        assert collector.runner._slots._value == 2
    assert +collector.runner.counts == Counter(started=5, finished=3, failed=1, timed_out=1)
    assert [episode.reward is None for episode in episodes] == [False] * 3 + [True] * 2
    assert "the database is down" in episodes[4].error


def test_hung_tools_fill_no_pool_and_queue_time_is_free(forever):
    env = doing(
        lambda prompt: forever() if "hang" in prompt else add(1, 2),
        [f"hang {n}" for n in range(80)] + ["sum"],
    )
    with collector_for(env, acting(), rollout_timeout=2, rollout_max_concurrency=80) as collector:
        tasks = sorted(collector.mixture.tasks("all"), key=lambda task: task.prompt)
        groups = collector.play(tasks, 1, collector.settings.sampling)
    assert Counter(group[0].ending for group in groups) == {"timed_out": 80, "finished": 1}
    assert groups[-1][0].tool_results[0].output == "3"


def test_an_outage_is_retried(monkeypatch):
    monkeypatch.setattr(runner, "FIRST_BACKOFF_S", 0.001)
    outcomes = [TimeoutError(), ConnectionError(), None]

    def action(prompt):
        if error := outcomes.pop(0):
            raise error

    (episode,) = play(doing(action, ["a"]), acting(), rollout_max_retries=3)
    assert episode.reward.total == 1
    assert not outcomes


@pytest.mark.parametrize(
    "reward", [None, math.nan, math.inf, "1", [1, 2, 3], Reward(1, {"x": math.nan})]
)
def test_a_missing_reward_is_no_score(reward):
    (episode,) = play(doing(str, ["a"], reward=lambda _: reward, score=lambda _: True), acting())
    assert episode.reward is None
    assert episode.score.success
    assert episode.trajectory().samples == ()


def test_a_reward_that_always_raises_stops_the_run_with_its_error():
    with collector_for(doing(str, ["a", "b"], reward=lambda episode: 1 / 0), acting()) as collector:
        groups = [play_all(collector)]
    with pytest.raises(RunError, match="2 of 2 .* ZeroDivisionError"):
        require_verdicts(collector.settings, groups, "step 1")


def test_the_window_limits_a_reply_and_a_right_answer_there_keeps_its_reward():
    env = Environment([Task("2+2", {"n": 4})])
    answer = format_answer({"n": 4})
    prompt = len(play(env, Puppet.saying(answer))[0].samples[0].prompt_ids)
    (episode,) = play(env, Puppet.saying(answer, window=prompt + 4), sampling_max_tokens=8)
    assert len(episode.samples[0].ids) == 4
    (episode,) = play(env, Puppet.saying(answer, window=prompt + len(answer)))
    assert (episode.reward.total, episode.turns[0].truncated) == (1, True)


def test_an_oversized_tool_result_ends_only_its_episode():
    puppet = Puppet.saying(call_text("act"), "done", window=1000)
    big, small = play(
        doing(lambda prompt: prompt * (500 if prompt == "big" else 1), ["big", "small"]), puppet
    )
    assert (big.ending, len(big.turns), big.reward.total) == ("context_full", 1, 1)
    assert small.ending == "finished"


def test_the_turn_cap_passes_through_an_agents_own_error_handling():
    async def stubborn(rollout):
        while True:
            try:
                await rollout.chat(rollout.messages)
            except Exception:
                continue

    (episode,) = play(doing(str, ["a"]), acting(), agent=stubborn, max_turns=3)
    assert (episode.ending, len(episode.turns), episode.reward.total) == ("turn_cap", 3, 1)


def test_a_world_can_answer_back_and_tools_can_be_async():
    class Guessing(World):
        def respond(self, text):
            return None if text == "7" else "higher"

    async def hint() -> dict:
        await asyncio.sleep(0)
        return {"odd": True}

    env = Environment(["guess"], [hint], world=Guessing, reward=lambda e: [0, -1, 1])
    (episode,) = play(env, Puppet.saying(call_text("hint"), "3", "7"))
    assert [m["content"] for m in episode.messages[2:]] == ['{"odd": true}', "3", "higher", "7"]
    assert episode.trajectory().rewards == [0, -1, 1]


def test_a_sandbox_is_torn_down_however_the_episode_ends(forever):
    folders = []

    class Box(Sandbox):
        def set_up(self):
            folders.append(self.folder)
            if self.task.prompt == "bad set-up":
                raise OSError("no space")
            if self.task.prompt == "slow set-up":
                time.sleep(1.5)

        def tools(self):
            return [self.act]

        def act(self):
            if self.task.prompt == "crash":
                raise ConnectionError
            return forever() if self.task.prompt == "hang" else None

    env = Environment(
        ["bad set-up", "crash", "fine", "hang", "slow set-up"],
        world=Box,
        reward=lambda e: e.world.folder.exists(),
    )
    episodes = play(env, acting(), rollout_timeout=1)
    assert [e.ending for e in episodes] == [
        "failed",
        "failed",
        "finished",
        "timed_out",
        "timed_out",
    ]
    assert episodes[2].reward.total == 1

    with collector_for(Environment(["hang"], world=Box, reward=one), acting()) as collector:
        collector.loop.start(
            collector.runner.groups(collector.mixture.tasks("all"), 1, collector.settings.sampling)
        )
        wait_until(lambda: len(folders) == 6)
    assert collector.runner.counts["cancelled"] == 1
    wait_until(lambda: not any(folder.exists() for folder in folders), seconds=20)


def test_a_blocked_event_loop_is_reported(monkeypatch):
    monkeypatch.setattr("mtrl_jax.rollouts.collector.STALL_S", 0)

    async def act():
        time.sleep(2.5)

    with pytest.raises(RunError, match="blocked the event loop"):
        play(Environment(["a"], [act], reward=one), acting(), rollout_timeout=1)


@pytest.mark.parametrize("bound", [0, 1, 3])
def test_slow_tasks_all_train_once_within_the_staleness_bound(bound):
    prompts = [f"{speed} {n}" for speed in ("fast", "slow") for n in range(5)]
    env, puppet = (
        doing(lambda prompt: time.sleep(0.1 if "slow" in prompt else 0.01), prompts),
        acting(),
    )
    trained, staleness = [], []
    with collector_for(
        env, puppet, global_batch_size=3, group_size=2, max_steps_off_policy=bound
    ) as collector:
        scheduler = scheduler_of(collector)
        for step in range(1, 5):
            for group in scheduler.batch(step):
                trained.append(group[0].task.prompt)
                staleness += [step - 1 - sample.version for e in group for sample in e.samples]
            puppet.version = step
    assert sorted(trained) == prompts
    assert max(staleness) == bound


def test_flat_groups_are_replaced_up_to_the_cap():
    keys = {"global_batch_size": 2, "group_size": 2, "max_group_replacements": 3, "max_steps": 1}
    with collector_for(doing(str, list("abcdefgh")), acting(), **keys) as collector:
        assert len(scheduler_of(collector).batch(1)) == 5
    rewards = iter(range(100))
    with collector_for(
        doing(str, list("abcdefgh"), reward=lambda _: next(rewards)), acting(), **keys
    ) as collector:
        assert len(scheduler_of(collector).batch(1)) == 2


@pytest.mark.parametrize(
    ("second", "most", "turns"),
    [
        (call_text("add", a="x"), 0, 2),
        (call_text("add", b=2, a=1), 0, 2),
        (call_text("add", a=1, b=2), 1, 3),
        (call_text("add", a=2, b=2), 0, 3),
        (call_text("tick"), 0, 9),
        (call_text("add", a="x"), None, 9),
    ],
    ids=["failed", "repeated", "one allowed", "other arguments", "new results", "off"],
)
def test_wasted_calls_end_only_training_episodes(second, most, turns):
    def tick() -> int:
        return time.monotonic_ns()

    env = Environment(["go"], [add, tick], reward=one)
    puppet = Puppet.saying(call_text("add", a=1, b=2), second)
    keys = {"global_batch_size": 1, "group_size": 1, "max_turns": 9, "max_wasted_calls": most}
    with collector_for(env, puppet, **keys) as collector:
        ((trained,),), (held_out,) = scheduler_of(collector).batch(1), play_all(collector)
    assert (len(trained.turns), len(held_out.turns), trained.reward.total) == (turns, 9, 1)
    assert trained.ending == ("turn_cap" if turns == 9 else "wasted_calls")


def test_more_epochs_after_a_short_batch_skip_no_task():
    first = Schedule(Recipe(), epoch=140)
    assert (first.last_step, first.drawn_by(2)) == (2, 140)
    later = Schedule(Recipe(max_epochs=2), epoch=140, steps_done=2, drawn=140)
    assert (later.last_step, later.drawn_by(3), later.drawn_by(4)) == (4, 268, 280)


def test_an_answer_that_breaks_the_scorer_fails_and_keeps_its_reward():
    (episode,) = play(doing(str, ["a"], score=lambda e: int(e.final_text) == 1), acting())
    assert (episode.reward.total, episode.score.success) == (1, False)
    assert "The scorer failed" in episode.error


def test_an_agent_can_give_its_own_reward_at_the_cap():
    async def agent(rollout):
        try:
            while True:
                await rollout.chat(rollout.messages)
        except EpisodeOver:
            return -1

    (episode,) = play(Environment(["a"]), acting(), agent=agent, max_turns=2)
    assert (episode.ending, episode.reward.total) == ("turn_cap", -1)
