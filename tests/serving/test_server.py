import json
import threading
from collections import Counter

import httpx
import pytest
from helpers import (
    ROOT,
    Puppet,
    background,
    call_text,
    collector_for,
    free_port,
    http_server,
    is_listening,
    play,
    play_all,
    wait_until,
)

from mtrl_jax import Environment, Task, UserError, format_answer
from mtrl_jax.algorithms.sequences import extend_turns
from mtrl_jax.serving.app import MAX_BODY_BYTES
from mtrl_jax.serving.rollout_server import ID_HEADER

ENV = Environment([Task("go", {"n": 1})])
HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "look"}}]
KOREAN = "환불을 도와드리겠습니다 🙂"
client = httpx.Client(timeout=60, trust_env=False)


def chat(payload, **body):
    return client.post(payload["base_url"] + "/chat/completions", json={"messages": HELLO} | body)


def report(payload, path, **body):
    named = {
        "JobArn": payload["metadata"]["jobArn"],
        "TrajectoryId": payload["metadata"]["rolloutId"],
    }
    return client.post(payload["metadata"]["endpoint"] + path, json=named | body).status_code


def drive(agent, puppet=None, **keys):
    """One episode by `agent(payload)`. Its failed assertions fail the test."""
    problems = []

    def handle(payload, _):
        try:
            return agent(payload)
        except Exception as error:
            problems.append(error)
            return 500, {}

    with http_server(handle) as url:
        (episode,) = play(
            ENV, puppet or Puppet.saying("hi"), agent=url, **{"rollout_timeout": 30} | keys
        )
    if problems:
        raise problems[0]
    return episode


def test_the_sagemaker_protocol():
    def agent(payload):
        metadata = payload["metadata"]
        assert payload["prompt"] == "go"
        assert payload["inferenceParams"] == {"temperature": 0.5, "topP": 1, "maxTokens": 99}
        assert metadata["endpoint"].startswith("http://127.0.0.1:")
        url, body = metadata["endpoint"] + "/v1/chat/completions", {"messages": HELLO, "tools": []}
        assert client.post(url, json=body, headers={ID_HEADER: metadata["rolloutId"]}).is_success
        unknown = client.post(url, json=body, headers={ID_HEADER: "guess"})
        assert (unknown.status_code, "Message" in unknown.json()) == (404, True)
        assert report(payload, "/update-reward", TrajectoryId="guess", Rewards=[5]) == 404
        for reward in (0.25, 0.75):
            assert report(payload, "/complete-rollout", Status="ready") == 200
            assert "not in valid status" in chat(payload).text
            assert report(payload, "/update-reward", Rewards=[reward]) == 200
        return {}

    episode = drive(
        agent, Puppet.saying(format_answer({"n": 1})), temperature=0.5, sampling_max_tokens=99
    )
    assert (episode.reward.total, episode.score.success, len(episode.turns)) == (0.25, True, 1)


def test_an_agent_may_answer_at_once_and_work_on():
    def work(payload):
        chat(payload), chat(payload)
        report(payload, "/update-reward", Rewards=[0.5, 1])

    episode = drive(lambda payload: threading.Timer(0.1, work, [payload]).start())
    assert episode.reward.value == [0.5, 1]


def test_the_zero_after_a_failure_is_no_score():
    def agent(payload):
        chat(payload)
        report(payload, "/complete-rollout", Status="failed")
        report(payload, "/update-reward", Rewards=[0.0])
        return 500, f"broke with Bearer AKIASECRET at {payload['base_url']}"

    episode = drive(agent)
    assert (episode.ending, episode.reward) == ("failed", None)
    assert "broke with Bearer [hidden]" in episode.error
    assert "/rollouts/[id]/v1" in episode.error


@pytest.mark.parametrize(
    ("reply", "reward"), [({"reward": 0}, 0), ({"status": "done"}, -0.1), ({"reward": None}, None)]
)
def test_the_reply_can_end_the_rollout(reply, reward):
    episode = drive(lambda payload: chat(payload).is_success and reply)
    assert (episode.reward and episode.reward.total) == reward


def test_streamed_and_plain_calls_record_the_same():
    def agent(payload):
        plain = chat(payload, tools=TOOLS).json()
        lines = chat(payload, tools=TOOLS, stream=True, stream_options={"include_usage": True}).text
        *events, done = [line.removeprefix("data: ") for line in lines.strip().split("\n\n")]
        *chunks, last = map(json.loads, events)
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
        assert (done, last["usage"]) == ("[DONE]", plain["usage"])
        assert "".join(delta.get("content", "") for delta in deltas) == KOREAN
        assert len(deltas) > len(KOREAN) / 2
        assert plain["choices"][0]["message"]["content"] == KOREAN
        assert deltas[-2]["tool_calls"][0]["function"] == {
            "name": "look",
            "arguments": '{"q": "값"}',
        }
        assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"
        return {"reward": 1}

    first, second = drive(
        agent, Puppet.saying(KOREAN + "\n" + call_text("look", q="값"), delay=0.001)
    ).samples
    assert first == second


def test_a_client_cannot_change_the_distribution():
    puppet = Puppet.saying("one STOP two")

    def agent(payload):
        choice = chat(payload, temperature=0, top_p=0.75, max_tokens=10**6, stop="STOP").json()[
            "choices"
        ][0]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("one ", "stop")
        return {"reward": 1}

    drive(agent, puppet)
    assert (puppet.asked[0].temperature, puppet.asked[0].top_p, puppet.asked[0].max_tokens) == (
        1,
        1,
        4096,
    )


def test_at_the_turn_cap_an_agent_can_still_report():
    def agent(payload):
        messages = list(HELLO)
        while (
            reply := chat(payload, messages=messages, tools=TOOLS).json()["choices"][0]["message"]
        ).get("tool_calls"):
            messages += [
                reply,
                {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "x"},
            ]
        return {"reward": [0, 0, -1]}

    episode = drive(agent, Puppet.saying(call_text("look")), max_turns=2)
    assert (episode.ending, episode.reward.value) == ("turn_cap", [0, -1])
    assert extend_turns(episode.samples) == [[0, 1]]
    assert [result.output for result in episode.tool_results] == ["x", ""]


def test_bad_requests_get_a_4xx_and_leave_the_rollout_usable():
    bodies = {
        b"{": "not valid JSON",
        b"\xff\xfe\xfd": "not valid JSON",
        b"[]": "body",
        b"[" * 100_000: "nested",
        b'{"messages": ' + b"[" * 70 + b"]" * 70 + b"}": "nested",
        b'{"messages": []}': "at least one",
        b'{"messages": [{"role": "king"}]}': "messages[0]",
        b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}': "text",
        b'{"messages": [{"role": "user"}], "tools": [1]}': "tools[0]",
        b'{"messages": [{"role": "user"}], "n": 2}': "n:",
        b" " * (MAX_BODY_BYTES + 1): "larger",
    }

    def agent(payload):
        for body, cause in bodies.items():
            reply = client.post(payload["base_url"] + "/chat/completions", content=body)
            assert (reply.is_client_error, cause in reply.json()["Message"]) == (True, True), (
                reply.text
            )
        return {"reward": float(chat(payload).is_success)}

    episode = drive(agent)
    assert (episode.reward.total, len(episode.turns)) == (1, 1)


def test_several_agents_share_a_dataset_and_a_dead_one_is_passed_over(tmp_path):
    (tmp_path / "prompts.jsonl").write_text("".join(f'{{"prompt": "p{n}"}}\n' for n in range(6)))
    served = Counter()

    def agent(payload, headers):
        served[headers["Host"]] += 1
        chat(payload)
        return {"reward": int(payload["prompt"][1])}

    with http_server(agent) as first, http_server(agent) as second:
        urls = [first, f"http://127.0.0.1:{free_port()}", second]
        episodes = play(
            None, Puppet.saying("hi"), agent=urls, dataset="prompts.jsonl", rollout_max_retries=1
        )
    assert [(episode.reward.total, episode.score) for episode in episodes] == [
        (n, None) for n in range(6)
    ]
    assert len(served) == 2


def test_listening_everywhere_needs_the_public_address():
    with pytest.raises(UserError, match="rollout_server_url"):
        collector_for(
            ENV, Puppet.saying(""), agent="http://127.0.0.1:1", rollout_server_host="0.0.0.0"
        )


def test_a_short_soak_accounts_for_every_rollout():
    port, puppet = free_port(), Puppet.saying("a reply that takes a while to stream", delay=0.002)
    env = Environment([f"p{n}" for n in range(300)])
    with background(ROOT / "experiments/faulty_agent.py", port) as process:
        wait_until(lambda: is_listening(port), process)
        keys = {"agent": f"http://127.0.0.1:{port}/rollout", "rollout_timeout": 12}
        with collector_for(env, puppet, **keys) as collector:
            episodes = play_all(collector)
        played = client.get(f"http://127.0.0.1:{port}/played").json()
    assert +collector.runner.counts == Counter(
        started=300,
        finished=played["none"] + played["report twice"],
        failed=played["crash"] + played["disconnect"],
        timed_out=played["hang"],
    )
    assert {episode.reward.total for episode in episodes if episode.reward} == {0, 1}
    assert not collector.runner.agent._server._open


def test_multibyte_text_survives_the_real_clients_streams():
    openai, strands = pytest.importorskip("openai"), pytest.importorskip("strands")
    from strands.models.openai import OpenAIModel

    def agent(payload):
        settings = {"base_url": payload["base_url"], "api_key": "unused"}
        chunks = openai.OpenAI(**settings).chat.completions.create(
            model="default", messages=HELLO, stream=True
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == KOREAN
        model = OpenAIModel(client_args=settings, model_id="default")
        assert str(strands.Agent(model=model, callback_handler=None)("안녕")).strip() == KOREAN
        return {"reward": 1}

    assert drive(agent, Puppet.saying(KOREAN, delay=0.001)).messages[0]["content"] == "안녕"


def test_a_field_is_honoured_or_refused_by_name():
    refused = {
        "response_format": {"type": "json_object"},
        "logit_bias": {"5": 100},
        "frequency_penalty": 1,
        "top_logprobs": 3,
        "tool_choice": {"type": "function", "function": {"name": "absent"}},
        "made_up": 1,
    }
    defaults = {"response_format": {"type": "text"}, "logit_bias": {}, "presence_penalty": 0.0}
    defaults |= {"user": "me", "n": None, "tool_choice": "auto", "parallel_tool_calls": True}

    def agent(payload):
        for name, value in refused.items():
            reply = chat(payload, tools=TOOLS, **{name: value})
            assert (reply.status_code, name in reply.json()["Message"]) == (400, True)

        def choice(**body):
            return chat(payload, tools=TOOLS, **body).json()["choices"][0]

        assert len(choice(**defaults)["message"]["tool_calls"]) == 2
        assert len(choice(parallel_tool_calls=False)["message"]["tool_calls"]) == 1
        cut = choice(max_tokens=20, logprobs=True)
        assert cut["finish_reason"] == "length"
        assert "".join(t["token"] for t in cut["logprobs"]["content"]) == call_text("look")[:20]
        return {"reward": 1}

    drive(agent, Puppet.saying(call_text("look") + call_text("look", q=1)))


@pytest.mark.parametrize("choice", ["required", TOOLS[0]])
def test_a_call_that_is_demanded_is_made_and_only_its_rest_is_trained(choice):
    def speak(prompt):
        started = prompt.rpartition("assistant\n")[2]
        return call_text("look").removeprefix(started) if started else "I would rather not."

    def agent(payload):
        reply = chat(payload, tools=TOOLS, tool_choice=choice).json()["choices"][0]["message"]
        assert reply["tool_calls"][0]["function"] == {"name": "look", "arguments": "{}"}
        chat(payload, tools=TOOLS, messages=[*HELLO, reply, {"role": "tool", "content": "x"}])
        return {"reward": 1}

    puppet = Puppet(speak)
    episode = drive(agent, puppet)
    assert extend_turns(episode.samples) == [[0, 1]]
    assert "<tool_call>" not in puppet.chat.decode(episode.samples[0].ids)
