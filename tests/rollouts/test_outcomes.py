"""Whom an attempt's end is blamed on, and what is then retried and counted."""

import asyncio
import json
import re
import socket
import urllib.error
from itertools import count

import httpx
import pytest
from helpers import Puppet, call_text, collector_for, completion, http_server, play

from mtrl_jax import Environment, Task, evaluate, format_answer, judge_reward, read_episodes
from mtrl_jax.diagnostics.metrics import episode_metrics
from mtrl_jax.rollouts import runner
from mtrl_jax.rollouts.collector import require_verdicts

QUIET = {"split": "all", "progress": False, "mlflow_experiment": None}
TASKS = [Task(f"task {n}", {"n": 1}) for n in range(20)]
RIGHT = format_answer({"n": 1})


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(runner, "FIRST_BACKOFF_S", 0.001)


def garbage_at_times():
    """Three replies in ten are garbage."""
    calls = count()
    return lambda *_: completion("garbage" if next(calls) % 10 < 3 else '{"n": 1}')


async def parsing_agent(rollout):
    return json.loads((await rollout.chat(rollout.messages))["content"])["n"]


def is_one(episode):
    return episode.final_text == '{"n": 1}'


@pytest.mark.parametrize("score", [is_one, None])
def test_a_reply_that_breaks_the_agent_is_a_failure(score):
    env = Environment([task.prompt for task in TASKS], score=score)
    with http_server(garbage_at_times()) as url:
        result = evaluate(env, endpoint=url, agent=parsing_agent, **QUIET)
    assert result["pass_at"]["1"] == pytest.approx(0.7)
    assert (result["crashed_rollouts"], result["retried_attempts"]) == (6, 0)
    assert result["success_rate"] == (score and pytest.approx(0.7))


def test_in_training_a_crash_is_judged_as_the_episode_stands():
    (episode,) = play(
        Environment(TASKS[:1]), Puppet.saying("garbage"), agent=parsing_agent, rollout_max_retries=3
    )
    assert (episode.ending, episode.reward.total, episode.retried) == ("crashed", -0.1, ())
    assert "JSONDecodeError" in episode.error


@pytest.mark.parametrize("trains", [True, False])
def test_every_attempt_of_an_agent_behind_a_url_counts(trains):
    attempts = count()

    def agent(payload, _):
        body = {"messages": [{"role": "user", "content": payload["prompt"]}]}
        httpx.post(
            payload["base_url"] + "/chat/completions", json=body, trust_env=False, verify=False
        )
        return {"status": "error" if next(attempts) % 2 == 0 else "done"}

    keys = {"rollout_max_retries": 3, "rollout_max_concurrency": 1}
    with (
        http_server(agent) as url,
        collector_for(Environment(TASKS[:1]), Puppet.saying(RIGHT), agent=url, **keys) as collector,
    ):
        played = collector.runner.groups(
            collector.mixture.tasks("all"), 1, collector.settings.sampling, trains=trains
        )
        measured = episode_metrics(collector.loop.wait(collector.loop.start(played))[0])
    assert (measured["success_rate"], measured["retried_frac"]) == (
        (0.5, 0.5) if trains else (0, 0)
    )


def test_an_endpoints_full_context_ends_the_episode():
    def look() -> str:
        return "more"

    def looping(body, _):
        if body["messages"][1]["content"] in ("task 0", "task 1"):
            return completion(RIGHT)
        too_long = 400, {"error": {"code": "context_length_exceeded"}}
        return too_long if len(body["messages"]) > 5 else completion(calls=[("look", {})])

    with http_server(looping) as url:
        result = evaluate(Environment(TASKS[:4], [look]), endpoint=url, **QUIET)
    assert (result["success_rate"], result["budget_exhausted"]["context_full"]) == (0.5, 0.5)


def status_error(status):
    request = httpx.Request("GET", "http://service")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status))


def caused(error, cause):
    error.__cause__ = cause
    return error


def stopped_mcp_server():
    errors = pytest.importorskip("mcp.shared.exceptions")
    return errors.MCPError(pytest.importorskip("mcp.types").CONNECTION_CLOSED, "Connection closed")


@pytest.mark.parametrize(
    ("make", "is_outage"),
    [
        (lambda: status_error(503), True),
        (lambda: urllib.error.HTTPError("http://service", 429, "", {}, None), True),
        (lambda: urllib.error.URLError(ConnectionRefusedError()), True),
        (lambda: socket.gaierror(-2, "Name or service not known"), True),
        (lambda: ExceptionGroup("", [caused(RuntimeError("lookup failed"), TimeoutError())]), True),
        (stopped_mcp_server, True),
        (lambda: status_error(404), False),
        (lambda: urllib.error.HTTPError("http://service", 400, "", {}, None), False),
        (lambda: caused(ValueError("Your query is too slow."), TimeoutError()), False),
        (lambda: FileNotFoundError(2, "No such file"), False),
    ],
)
def test_a_tools_outage_is_not_the_policys_mistake(make, is_outage):
    error = make()

    def act():
        raise error

    (episode,) = play(Environment(TASKS[:1], [act]), Puppet.saying(call_text("act"), RIGHT))
    assert (episode.blame == "outage", episode.reward is None) == (is_outage, is_outage)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("slow", ["Title", "task"])
@pytest.mark.parametrize("aside", ["Title this chat.", "Title this chat: task 0"])
def test_a_side_call_is_not_scored(labelled, slow, aside):
    def model(body, _):
        asked = body["messages"][-1]["content"]
        asyncio.run(asyncio.sleep(0.2 * asked.startswith(slow)))
        return completion("A chat" if asked.startswith("Title") else RIGHT)

    async def agent(rollout):
        title = [{"role": "user", "content": aside}]
        await asyncio.gather(rollout.chat(rollout.messages), rollout.chat(title))
        return 0

    env = Environment(TASKS[:1] if labelled else ["task 0"], score=lambda e: e.final_text == RIGHT)
    with http_server(model) as url:
        result = evaluate(env, endpoint=url, model="m", agent=agent, out="out", **QUIET)
    assert result["success_rate"] == 1
    assert read_episodes("out/episodes.jsonl")[0][0].final_text == RIGHT


def test_a_scorer_that_raises_stops_nothing():
    env = Environment(TASKS, score=lambda _: 1 / 0)
    with collector_for(env, Puppet.saying(RIGHT)) as collector:
        recipe = collector.settings
        groups = collector.play(collector.mixture.tasks("all"), 1, recipe.sampling)
    require_verdicts(recipe, groups, "step 1")
    measured = episode_metrics([group[0] for group in groups])
    assert (measured["scorer_failed_frac"], measured["success_rate"], measured["reward/mean"]) == (
        1,
        0,
        1,
    )


def test_a_hosted_reasoning_model_plays_and_judges():
    def look() -> str:
        return "seen"

    dropped = iter([True])

    def reasoner(body, _):
        for name in {"max_tokens", "temperature"} & body.keys():
            return 400, {"error": {"message": f"Unsupported parameter: '{name}'", "param": name}}
        if next(dropped, False):
            raise ConnectionResetError
        if "grade" in body["messages"][0]["content"]:
            return completion("<grade>8</grade>")
        assert body["max_completion_tokens"] == 4096
        if body["messages"][-1]["role"] == "tool":
            asked = body["messages"][-2]
            is_whole = asked.get("reasoning_details") and asked["tool_calls"][0].get("signature")
            return (
                completion(RIGHT) if is_whole else (400, {"error": "thought_signature is missing"})
            )
        reply = completion(calls=[("look", {})])
        reply["choices"][0]["message"]["reasoning_details"] = [{"data": "opaque"}]
        reply["choices"][0]["message"]["tool_calls"][0]["signature"] = "opaque"
        return reply

    paths = []
    with http_server(reasoner, paths) as url:
        url += "/v1?api-version=7"
        env = Environment(TASKS[:3], [look], reward=judge_reward(url, "Is it right?", model="m"))
        result = evaluate(env, endpoint=url, model="m", rollout_max_retries=0, **QUIET)
    assert (result["success_rate"], result["reward_mean"]) == (1, pytest.approx(0.8))
    assert set(paths) == {"/v1/chat/completions?api-version=7"}
    assert "its own temperature" in result["verdict"]


def test_a_temperature_that_is_given_is_used():
    temperatures = set()

    def model(body, _):
        temperatures.add(body["temperature"])
        return completion(RIGHT)

    with http_server(model) as url:
        result = evaluate(
            Environment(TASKS), endpoint=url, temperature=1.0, eval_group_size=1, **QUIET
        )
    assert (temperatures, result["decoding"]) == ({1}, "sampled")
    assert "no better than the 100.0% of a constant answer" in result["verdict"]


def test_what_is_left_out_or_repeated_flatters_nothing():
    async def agent(rollout):
        assert rollout.task.labels["n"] == 1
        await rollout.chat(rollout.messages)

    tasks = [*TASKS[:6], Task("other", {"n": 2})]
    with http_server(lambda *_: completion(RIGHT)) as url:
        once, repeated = (
            evaluate(Environment(tasks * times), endpoint=url, agent=agent, **QUIET)
            for times in (1, 3)
        )
    assert once["success_interval"] == pytest.approx(repeated["success_interval"])
    assert re.search("no better than the 100.0%.* 1 of 7 rollouts never", once["verdict"])
    assert "(at test_outcomes.py, line" in once["first_failure"]
