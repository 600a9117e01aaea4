"""Code that works in a plain script works as a tool, a world or a reward."""

import asyncio
import contextlib
import contextvars
import decimal
import json
import math
import multiprocessing
import signal
import sqlite3
import threading
import time
from pathlib import Path

import pytest
from helpers import Puppet, call_text, collector_for, play, wait_until

from mtrl_jax import (
    Environment,
    RunError,
    Sandbox,
    Score,
    Task,
    World,
    load_recipe,
    on_main_thread,
    weighted_reward,
)
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.io.user_code import import_object

PROMPTS = ["a", "b", "c", "d"]


def acting():
    return Puppet.saying(call_text("act"), "done")


def one(episode):
    return 1


def outputs(episodes):
    return {result.output for episode in episodes for result in episode.tool_results}


def test_an_async_lock_serves_one_job_after_another():
    limit = asyncio.Semaphore(1)

    async def act():
        async with limit:
            await asyncio.sleep(0.01)
        return "fine"

    env = Environment(PROMPTS, [act], reward=one)
    assert [outputs(play(env, acting())) for _ in range(2)] == [{"fine"}] * 2


def test_a_tools_background_task_outlives_the_job():
    beats, tasks = [], []

    async def beat():
        while True:
            beats.append(await asyncio.sleep(0.01))

    async def act():
        tasks.append(asyncio.create_task(beat()))

    play(Environment(["a"], [act], reward=one), acting())
    count = len(beats)
    wait_until(lambda: len(beats) > count + 2, seconds=20)
    tasks[0].get_loop().call_soon_threadsafe(tasks[0].cancel)


def test_an_episodes_sync_calls_share_a_thread(caplog):
    user = contextvars.ContextVar("user")

    class Shop(Sandbox):
        def set_up(self):
            self.database = sqlite3.connect(":memory:")
            self.resources.callback(self.database.close)
            self.database.execute("create table sales (name)")
            user.set(self.task.prompt)
            decimal.setcontext(decimal.Context(prec=3))

        def tools(self):
            return [self.act]

        def act(self):
            self.database.execute("insert into sales values (?)", [user.get()])
            return str(decimal.Decimal(1) / 3)

    def sold(episode):
        rows = episode.world.database.execute("select name from sales").fetchall()
        return rows == [(episode.task.prompt,)]

    env = Environment(PROMPTS, world=Shop, reward=weighted_reward(sold=(1, sold)), score=sold)
    before = set(threading.enumerate())
    episodes = play(env, acting())
    assert outputs(episodes) == {"0.333"}
    assert [(e.reward.total, e.score.success) for e in episodes] == [(1, True)] * 4
    assert not caplog.records
    new_threads = set(threading.enumerate()) - before
    wait_until(
        lambda: not any(t.is_alive() for t in new_threads if t.name == "mtrl-call"), None, 20
    )


def graded(episode):
    try:
        previous = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.signal(signal.SIGALRM, previous)
    except Exception:
        return 0
    return 1


async def graded_async(episode):
    return graded(episode)


@pytest.mark.parametrize("reward", [graded, graded_async, weighted_reward(part=(1, graded))])
def test_a_grader_with_an_alarm_gives_no_false_zero_and_the_error_names_the_way(reward):
    (episode,) = play(Environment(["a"], reward=reward), Puppet.saying("hi"))
    assert episode.reward is None and "on_main_thread" in episode.error


def test_a_tool_with_an_alarm_is_not_the_policys_mistake():
    def act():
        return graded(None)

    (episode,) = play(Environment(["a"], [act], reward=one), acting())
    assert (episode.ending, episode.blame) == ("failed", "code")


def test_code_on_the_main_thread_has_its_signals_and_its_connections():
    database = sqlite3.connect(":memory:")

    @on_main_thread
    def act(number: int = 2):
        """Count."""
        return database.execute("select ? + 1", [number]).fetchone()[0]

    env = Environment(PROMPTS, [act], reward=on_main_thread(graded))
    assert list(env.tools[0].parameters["properties"]) == ["number"]
    episodes = play(env, acting())
    assert outputs(episodes) == {"3"} and {e.reward.total for e in episodes} == {1}


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_process_can_import_a_users_file(method):
    Path("my.env.py").write_text("def where(number):\n    return number + 1, __file__\n")
    where = import_object("my.env.py:where")
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(where, [1]).get(60) == (2, str(Path("my.env.py").resolve()))


def test_a_tool_that_hangs_for_good_stops_the_job_after_a_few_waves(caplog):
    async def act():
        await asyncio.Event().wait()

    keys = {"rollout_timeout": 0.1, "rollout_max_concurrency": 4, "rollout_max_retries": 3}
    with collector_for(Environment(PROMPTS, [act], reward=one), acting(), **keys) as collector:
        with pytest.raises(RunError, match="may hang"):
            collector.collect(collector.tasks("all"), 100)
        wait_until(lambda: not collector.runner.unfinished, seconds=20)
    assert collector.runner.counts["started"] <= 20
    assert caplog.text.count("timed out") == 1


def test_a_world_is_closed_while_its_tool_hangs():
    released = threading.Event()

    class Stuck(Sandbox):
        def set_up(self):
            self.resources.callback(released.set)

        def tools(self):
            return [self.act]

        def act(self):
            released.wait(60)

    started = time.monotonic()
    (episode,) = play(Environment(["a"], world=Stuck, reward=one), acting(), rollout_timeout=0.3)
    assert episode.ending == "timed_out" and released.is_set() and time.monotonic() < started + 50


def test_a_scripted_policy_is_found_beside_its_recipe():
    Path("study").mkdir()
    Path("study/f.py").write_text("def p(task, rng): return 'hi'")
    Path("study/recipe.yaml").write_text("warm_start_policy: f.py:p")
    assert import_object(load_recipe("study/recipe.yaml").warm_start_policy)(0, 0) == "hi"


def test_a_tasks_messages_are_not_dropped_for_a_worlds_first_message():
    class Game(World):
        def first_message(self):
            return "Move."

    task = Task("go", messages=[{"role": "user", "content": "Play well."}])
    (episode,) = play(Environment([task], world=Game, reward=one), acting())
    assert episode.blame == "code" and "has messages" in episode.error


def test_a_call_that_hangs_on_the_main_thread_ends_with_its_rollout():
    @on_main_thread
    def act():
        while True:
            with contextlib.suppress(Exception):
                time.sleep(60)

    (episode,) = play(Environment(["a"], [act], reward=one), acting(), rollout_timeout=0.5)
    assert episode.ending == "timed_out"


def test_a_tool_sees_the_settings_of_the_script():
    def act():
        return str(decimal.Decimal(1) / 3)

    with decimal.localcontext(prec=4):
        assert outputs(play(Environment(["a"], [act], reward=one), acting())) == {"0.3333"}


def test_a_result_loses_no_column_key_or_infinity():
    def act():
        database = sqlite3.connect(":memory:")
        database.row_factory = sqlite3.Row
        return [*database.execute("select 1 as id, 7 as id"), {1: "a", "1": "b"}, -math.inf]

    (text,) = outputs(play(Environment(["a"], [act], reward=one), acting()))
    assert json.loads(text) == [[["id", 1], ["id", 7]], [[1, "a"], ["1", "b"]], "-Infinity"]


def test_a_share_is_no_success():
    env = Environment(["a"], reward=one, score=lambda episode: Score(0.3))
    (episode,) = play(env, Puppet.saying("hi"))
    assert not episode.score.success and "True or False" in episode.error


def test_a_datasets_system_column_is_not_passed_over_in_silence():
    Path("rows.jsonl").write_text('{"system": "Answer in French.", "prompt": "Say hello"}')
    (finding,) = Mixture.of_prompts(load_recipe({"dataset": "rows.jsonl"})).findings
    assert finding.code == "unread_column" and "'system'" in finding.message
