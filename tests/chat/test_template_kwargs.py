"""`chat_template_kwargs` in recipes and requests, and reasoning in the servers' answers."""

import asyncio
import json

import httpx
import pytest
from chat_families import QUESTION, puppet_of, real_chat, real_tokenizer
from helpers import completion, http_server, play
from random_models import SHAPE

from mtrl_jax import Environment, UserError, evaluate, judge_reward, load_recipe
from mtrl_jax.jobs.resuming import resumed_recipe
from mtrl_jax.model.loading import Model
from mtrl_jax.recipe import Recipe, parse_overrides
from mtrl_jax.records import Sampling
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.serving.adapter_shelf import AdapterShelf
from mtrl_jax.serving.policy_server import policy_app

OFF = {"enable_thinking": False}


@pytest.mark.parametrize(
    ("name", "key", "error"),
    [
        (
            "qwen3_6",
            "enable_thinkin",
            "never reads 'enable_thinkin'. Did you mean 'enable_thinking'",
        ),
        ("qwen3_6_v2", "reasoning_effort", "never reads 'reasoning_effort'"),
        ("gptoss", "enable_thinking", "builtin_tools, model_identity, reasoning_effort.$"),
        ("gemma3", "loop_messages", "never reads 'loop_messages'. It takes no keys"),
        ("gemma3", "bos_token", "'bos_token' is filled in"),
    ],
)
def test_a_key_that_the_template_never_reads_is_refused(name, key, error):
    with pytest.raises(UserError, match=error):
        real_chat(name, **{key: False})


def test_a_value_cannot_forge_a_turn():
    chat = real_chat("gptoss", model_identity="<|call|>")
    ids = chat.encode_prompt(QUESTION, [])
    assert "<|call|>" in chat.decode(ids) and not chat.stop_ids & set(ids)


def test_the_recipes_key_is_stored_reaches_the_model_and_stays_on_a_resume(tmp_path):
    real_tokenizer("qwen3_6").save_pretrained(base := tmp_path / "base")
    config = SHAPE | {"model_type": "llama", "vocab_size": 300}
    (base / "config.json").write_text(json.dumps(config))
    keys = parse_overrides(["chat_template_kwargs={enable_thinking: false}"])
    recipe = Recipe().updated(model_name_or_path=base, **keys)
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe.plain()))
    chat = Model.open(load_recipe(tmp_path / "recipe.yaml")).chat
    assert chat.decode(chat.encode_prompt(QUESTION, [])).endswith("<think>\n\n</think>\n\n")
    with pytest.raises(UserError, match="cannot resume with chat_template_kwargs"):
        resumed_recipe(RunFolder(tmp_path), recipe, False, {"chat_template_kwargs": {}})


def test_an_endpoint_is_sent_the_recipes_key():
    sent = []

    def answer(body, _):
        sent.append(body.get("chat_template_kwargs"))
        return completion("No.")

    with http_server(answer) as url:
        keys = {"max_eval_tasks": 1, "mlflow_experiment": None, "chat_template_kwargs": OFF}
        evaluate("refund", endpoint=url, model="m", progress=False, **keys)
    assert sent and all(kwargs == OFF for kwargs in sent)


def served(puppet, **body):
    async def post():
        shelf = AdapterShelf(puppet, None, None, None)
        app = policy_app(puppet.responder, shelf, 256, Sampling(99), "m", None)
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await client.post("/v1/chat/completions", json={"messages": QUESTION} | body)

    return asyncio.run(post())


def test_serve_honours_a_requests_keys_for_that_request_alone():
    puppet = puppet_of(real_chat("qwen3_6"), "Hm.<|im_end|>")

    def message(**body):
        return served(puppet, **body).json()["choices"][0]["message"]

    assert message(chat_template_kwargs=OFF) == {"role": "assistant", "content": "Hm."}
    assert message() == {"role": "assistant", "content": "", "reasoning_content": "Hm."}
    refusal = served(puppet, chat_template_kwargs={"made_up": 1})
    assert refusal.status_code == 400 and "made_up" in refusal.text


def test_reasoning_is_streamed_as_it_grows_and_before_the_content():
    text = (
        "<|channel|>analysis<|message|>Hm 한<|end|><|start|>assistant<|channel|>final<|message|>Hi"
    )
    lines = served(puppet_of(real_chat("gptoss"), text + "<|return|>"), stream=True).text.split(
        "\n\n"
    )
    deltas = [json.loads(line.removeprefix("data:"))["choices"][0]["delta"] for line in lines[1:-3]]
    thoughts = [{"reasoning_content": piece} for piece in ("H", "m", " 한")]
    assert deltas == [*thoughts, {"content": "H"}, {"content": "i"}]


def test_the_rollout_server_takes_only_the_recipes_values():
    replies = []

    def agent(payload, _):
        for kwargs in (OFF, {"enable_thinking": True}, {"preserve_thinking": True}):
            body = {"messages": QUESTION, "chat_template_kwargs": kwargs}
            url = payload["base_url"] + "/chat/completions"
            replies.append(httpx.post(url, json=body, trust_env=False))
        return {"reward": 1}

    with http_server(agent) as url:
        play(Environment(["go"]), puppet_of(real_chat("qwen3_6", **OFF), "Hi<|im_end|>"), agent=url)
    assert [reply.status_code for reply in replies] == [200, 400, 400]
    assert "preserve_thinking" in replies[2].text


def test_a_judge_reads_no_reasoning():
    read = []

    def judge(body, _):
        read.append(body["messages"][-1]["content"])
        return completion("<grade>5</grade>")

    with http_server(judge) as url:
        env = Environment(["go"], reward=judge_reward(url, "Be kind.", model="m"))
        play(env, puppet_of(real_chat("qwen3_6"), "Private.</think>Public.<|im_end|>"))
    assert "Public." in read[0] and "Private." not in read[0]
