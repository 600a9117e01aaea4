"""Models behind other people's servers: as the policy, and as a judge."""

import asyncio
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient
from helpers import Puppet, completion, http_server, play

from mtrl_jax import Environment, Task, format_answer, judge_reward
from mtrl_jax.chat.endpoint_reply import read_reply
from mtrl_jax.io.http_client import Endpoint, PromptTooLong, Refused
from mtrl_jax.records import Sampling
from mtrl_jax.redaction import hide_credentials
from mtrl_jax.rollouts.responders import EndpointResponder
from mtrl_jax.serving.adapter_shelf import AdapterShelf
from mtrl_jax.serving.policy_server import policy_app

TASK = Task("Which floor?", {"floor": 3})
RIGHT = format_answer({"floor": 3})
HELLO = [{"role": "user", "content": "Hello."}]


def play_endpoint(handle, tools=(), **keys):
    with http_server(handle) as url:
        policy = SimpleNamespace(responder=EndpointResponder(Endpoint(url, "m", None), {}))
        (episode,) = play(Environment([TASK], tools), policy, answer_format="tags", **keys)
    return episode


def ending_with(reason, content):
    reply = completion(content)
    reply["choices"][0]["finish_reason"] = reason
    return reply


@pytest.mark.parametrize(
    "text",
    [
        f"<think>\nPerhaps {RIGHT}, or not",
        f"<think>\nPerhaps {RIGHT}.\n</think>\n\nI cannot tell.",
        f"\n<think></think>{RIGHT}",
        f"Models write <think> and </think>. {RIGHT}",
    ],
)
def test_an_endpoint_and_a_local_model_are_read_alike(text):
    (local,) = play(Environment([TASK]), Puppet.saying(text), answer_format="tags")
    remote = play_endpoint(lambda *_: completion(text))
    assert (remote.turns[0].reply, remote.score) == (local.turns[0].reply, local.score)
    assert remote.score.success == text.endswith(RIGHT)


@pytest.mark.parametrize(
    ("message", "content"),
    [
        ({"content": "Hm.\n</think>\n\nNo."}, "No."),
        ({"content": "<|channel>thought\nHm.\n<channel|>No."}, "No."),
        ({"content": "<|channel|>analysis<|message|>Hm."}, ""),
        ({"content": [{"type": "text", "text": "<think>Hm.</think>No."}]}, "No."),
        ({"content": "Write </think>.", "reasoning": "Hm."}, "Write </think>."),
        ({"content": None, "reasoning_content": "Hm."}, ""),
    ],
)
def test_reasoning_is_found_wherever_a_server_leaves_it(message, content):
    reply = read_reply(message)
    assert (reply["content"], reply["reasoning_content"]) == (content, "Hm.")


def test_equal_replies_go_back_with_their_own_thoughts_and_ids():
    def look() -> str:
        return "Nothing yet."

    asked = []

    def model(body, _):
        asked[:] = body["messages"]
        turn = len(asked) // 2
        reply = completion(f"<think>Try {turn}.</think>", calls=[("look", {})])
        reply["choices"][0]["message"]["tool_calls"][0]["id"] = f"call{turn}"
        return reply

    play_endpoint(model, [look], max_turns=3)
    assert [(m["content"], m["tool_calls"][0]["id"]) for m in asked if "tool_calls" in m] == [
        ("<think>Try 1.</think>", "call1"),
        ("<think>Try 2.</think>", "call2"),
    ]


@pytest.mark.parametrize(
    ("verdict", "reward"),
    [
        ("<think>Maybe <grade>9</grade>, but", None),
        ("<think>Maybe <grade>9</grade>.</think> I cannot tell.", None),
        ("<think>Maybe <grade>9</grade>.</think> <grade>5</grade>", 0.5),
    ],
)
def test_a_grade_in_a_judges_thought_is_no_grade(verdict, reward):
    with http_server(lambda *_: completion(verdict)) as url:
        env = Environment(["Hello."], reward=judge_reward(url, "Is it kind?", model="m"))
        (episode,) = play(env, Puppet.saying("Hi."))
    assert (episode.reward and episode.reward.total) == reward


@pytest.mark.parametrize("reason", ["abort", "error"])
def test_a_reply_that_the_server_cut_off_is_an_outage(reason):
    episode = play_endpoint(lambda *_: ending_with(reason, "The floor is"))
    assert (episode.blame, episode.counts) == ("outage", False)


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (400, {"code": "context_length_exceeded", "param": "messages"}, PromptTooLong),
        (400, {"code": 400, "param": "input_tokens"}, PromptTooLong),
        (400, {"code": 400, "param": "input_text"}, PromptTooLong),
        (413, "Too much.", PromptTooLong),
        (400, {"message": "The tool set_context_window has a bad schema."}, Refused),
        (400, {"message": "Unknown tool 'temperature'.", "param": "tools"}, Refused),
        (400, {"code": 400, "param": "temperature"}, Refused),
        (400, ["not", "an", "object"], Refused),
    ],
)
def test_a_refusal_is_known_by_its_fields_and_not_by_its_words(status, error, kind):
    with (
        http_server(lambda *_: (status, {"error": error})) as url,
        pytest.raises(Refused) as raised,
    ):
        endpoint = Endpoint(url, "m", None)
        asyncio.run(endpoint.chat(messages=HELLO, temperature=1))
    assert type(raised.value) is kind and not endpoint.refused_fields


def test_a_field_that_the_model_does_not_take_is_left_out():
    def model(body, _):
        if "top_p" in body:
            return 400, {"error": {"param": "top_p", "code": "unsupported_parameter"}}
        if "reasoning_content" in body["messages"][0]:
            return 400, {"error": {"param": "messages[0].reasoning_content"}}
        return completion("Hi.")

    with http_server(model) as url:
        endpoint = Endpoint(url, "m", None)
        asyncio.run(endpoint.chat(messages=[HELLO[0] | {"reasoning_content": "Hm."}], top_p=0.9))
    assert endpoint.refused_fields == {"top_p", "reasoning_content"}


def test_a_key_that_was_sent_is_hidden_whatever_its_variable_is_called(monkeypatch):
    monkeypatch.setenv("JUDGE_LOGIN", key := "a-long-enough-value")
    with http_server(lambda *_: completion("Hi.")) as url:
        asyncio.run(Endpoint(url, "m", "JUDGE_LOGIN").chat(messages=HELLO))
    assert hide_credentials(f"Sent {key}.") == "Sent [hidden]."


def test_our_server_types_its_errors_as_openai_and_vllm_do(tmp_path):
    puppet = Puppet.saying("Hi.", window=16)
    adapters = AdapterShelf(puppet, None, tmp_path, None)
    client = TestClient(policy_app(puppet.responder, adapters, 99, Sampling(4), "base", None))
    too_long = client.post("/v1/chat/completions", json={"messages": HELLO})
    assert too_long.json()["error"]["code"] == "context_length_exceeded"
    for path in (tmp_path / "missing", tmp_path.parent):
        reply = client.post(
            "/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": str(path)}
        )
        assert (reply.status_code, reply.json()["error"]["type"]) == (404, "NotFoundError")
