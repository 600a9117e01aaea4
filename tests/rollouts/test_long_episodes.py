"""A turn renders and holds only what it adds, and its prompt is still the template's own."""

import asyncio
import pickle
import random

import pytest
from chat_families import QUESTION, TOOLS, real_chat
from helpers import QWEN3_LIKE, Puppet, call_text, play
from hypothesis import given, settings
from hypothesis import strategies as st

from mtrl_jax import Environment
from mtrl_jax.chat.messages import tool_call
from mtrl_jax.records import Continuation, Sample, Sampling, Task
from mtrl_jax.rollouts.prompts import sampled_ids
from mtrl_jax.rollouts.responders import ModelResponder
from mtrl_jax.rollouts.rollout import Rollout

ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}
TEMPLATES = [
    ("gptoss", {}),
    ("gemma3", {}),
    ("gemma4_v10", {}),
    ("gemma4_v10", ON),
    ("qwen3", {}),
    ("qwen3", OFF),
    ("qwen3_6", {}),
    ("qwen3_6", OFF),
    ("qwen3_coder", {}),
]


async def converse(chat, puppet, rng, turns):
    """Runs of calls and of plain replies, with and without reasoning, and now and then an edit."""
    rollout = Rollout(Task("?"), ModelResponder(chat, puppet, 10**6), Sampling(999), turns, 0)
    messages, tools = [{"role": "system", "content": "Be brief."}, *QUESTION], TOOLS
    call_chance, thought_chance = rng.choice([0, 0.5, 0.9]), rng.choice([0, 0.5, 1])
    for number in range(turns):
        reply = {"role": "assistant", "content": f"Reply {number % 2}."}
        if rng.random() < call_chance:
            reply |= {"content": "", "tool_calls": [tool_call("find", {"text": "x"}, "c")]}
        if rng.random() < thought_chance:
            reply["reasoning_content"] = "Hm."
        ids = chat.encode_reply(reply, messages)
        puppet.speak = lambda _, ids=ids: ids
        messages.append(reply := await rollout.chat(messages, tools))
        turn = rollout.turns[-1]
        sampled = sampled_ids(turn.messages, rollout.turns[:-1])
        assert turn.sample.prompt_ids == chat.encode_prompt(turn.messages, tools, sampled)
        for call in reply.get("tool_calls", ()):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "found"})
        if "tool_calls" not in reply or (chat.knows_tools and rng.random() < 0.1):
            messages.append({"role": "user", "content": "Go on."})
        if rng.random() < 0.05:
            rng.choice([m for m in messages if m["role"] != "assistant"])["content"] += " Edited."
        if rng.random() < 0.05:
            tools = tools[::-1]


@pytest.mark.parametrize(("name", "kwargs"), TEMPLATES)
@settings(max_examples=12)
@given(st.integers(0, 10**6))
def test_each_prompt_is_that_of_the_whole_conversation(name, kwargs, seed):
    asyncio.run(converse(real_chat(name, **kwargs), Puppet(None), random.Random(seed), 14))


def act() -> str:
    """Act."""
    return "done"


@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"])
def test_work_and_memory_do_not_grow_with_the_turn(thought, monkeypatch):
    puppet, rendered = Puppet.saying(thought + call_text("act"), template=QWEN3_LIKE), []
    encode = puppet.chat.encode_prompt
    monkeypatch.setattr(
        puppet.chat, "encode_prompt", lambda *a: (rendered.append(len(a[0])), encode(*a))[1]
    )
    (episode,) = play(Environment(["a"], [act], reward=lambda _: 1), puppet, max_turns=40)
    assert len(episode.turns) == 40 and max(rendered) < 10
    held = sum(len(sample.continuation.added) + len(sample.ids) for sample in episode.samples)
    assert held == len(episode.samples[-1].prompt_ids) + len(episode.samples[-1].ids)
    assert episode.turns[-1].messages[3] is episode.turns[2].messages[3]
    assert pickle.loads(pickle.dumps(episode.samples)) == episode.samples


@given(st.lists(st.tuples(st.integers(0, 30), st.lists(st.integers(0, 9), max_size=4)), max_size=9))
def test_a_continued_prompt_reads_as_the_whole_list(edits):
    sample = Sample([1], [2], [0.0])
    for kept, added in edits:
        history = [*sample.prompt_ids, *sample.ids]
        kept = min(kept, len(history))
        sample = Sample(Continuation(sample, kept, added), [7, 8], [0.0, 0.0])
        assert sample.prompt_ids == history[:kept] + added
        assert sample.prompt_length == kept + len(added)


def test_waiting_for_the_sampler_does_not_count_toward_the_timeout():
    puppet = Puppet.saying(call_text("act"), "x" * 30, delay=0.02)
    (episode,) = play(Environment(["a"], [act], reward=lambda _: 1), puppet, rollout_timeout=0.8)
    assert episode.ending == "finished"
    assert episode.turns[-1].ended - episode.turns[0].started > 1.6


@pytest.mark.parametrize("stop", ["é nd", ["é nd", "never"]])
def test_a_stop_string_ends_the_reply_at_its_last_token(stop):
    async def agent(rollout):
        await rollout.chat(rollout.messages, stop=stop)

    env = Environment(["a"], reward=lambda _: 1)
    (episode,) = play(env, Puppet.saying("no end, " * 9 + "é nd and more"), agent=agent)
    assert episode.final_text == "no end, " * 9 and len(episode.samples[0].ids) == 72 + 5
