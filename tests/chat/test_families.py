"""Conversations and replies in each family's real chat template."""

import asyncio
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from chat_families import (
    QUESTION,
    TOOLS,
    added_tokens,
    own_ids,
    puppet_of,
    real_chat,
    real_tokenizer,
)
from helpers import byte_tokenizer, play
from huggingface_hub import try_to_load_from_cache
from hypothesis import given, settings
from hypothesis import strategies as st

from mtrl_jax import Environment, Task, UserError, format_answer
from mtrl_jax.algorithms.sequences import extend_turns
from mtrl_jax.chat.format import ChatFormat
from mtrl_jax.chat.messages import INVALID_CALL, call_arguments, reply_key, tool_call
from mtrl_jax.chat.replies.typed_values import typed_arguments
from mtrl_jax.chat.tokens import MARK
from mtrl_jax.records import Sampling, ToolChoice
from mtrl_jax.rollouts.responders import ChatCall
from mtrl_jax.training.batches import trajectory_of
from mtrl_jax.training.warm_start import tokenize

ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}
ARGUMENTS = {"text": "12", "count": 12, "Exact": True, "tags": ["é", "b"], "where": {"x": 1.5}}
REASONERS = {"gptoss": {}, "gemma4_v10": ON, "qwen3_6": {}, "qwen3": {}}
each_reasoner = pytest.mark.parametrize("name", REASONERS)
quick = settings(max_examples=40)


def reasoner(name):
    return real_chat(name, **REASONERS[name])


def reply(content="", calls=(), reasoning=""):
    given = {"reasoning_content": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant", "content": content} | {k: v for k, v in given.items() if v}


def results(calls):
    return [{"role": "tool", "tool_call_id": c["id"], "content": f'"{c["id"]}"'} for c in calls]


def conversation(thinks, parallel):
    """Two rounds of calls and an answer, and then another question."""
    first = [tool_call("find", ARGUMENTS, "c1"), tool_call("note", {}, "c2")][: 1 + parallel]
    second = [tool_call("note", {"text": "two\nlines"}, "c3")]
    return [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        reply("", first, "Look first." * thinks),
        *results(first),
        reply("", second, "Note it." * thinks),
        *results(second),
        reply("Here.", (), "Now I know." * thinks),
        {"role": "user", "content": "Sure?"},
        reply("Yes.", (), "I am." * thinks),
    ]


def check_conversation(chat, messages):
    """Returns the turns that are trained as one sequence."""
    (samples,) = tokenize(SimpleNamespace(chat=chat, window=10**6), [(messages, TOOLS)])
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for index, sample in zip(indices, samples, strict=True):
        asked, written = messages[:index], messages[index]
        assert sample.prompt_ids == own_ids(chat, asked, TOOLS) == chat.encode_prompt(asked, TOOLS)
        read = chat.reader(asked, TOOLS).message(sample.ids)
        assert reply_key(read) == reply_key(written) and sample.ids[-1] in chat.stop_ids
        assert read.get("reasoning_content") == written.get("reasoning_content")
    return extend_turns(samples)


@pytest.mark.parametrize(
    ("name", "kwargs", "thinks", "sequences"),
    [
        ("gptoss", {"reasoning_effort": "low"}, True, [[0, 1, 2], [3]]),
        ("gptoss", {}, False, [[0, 1, 2], [3]]),  # <|return|> becomes <|end|>
        ("gemma3", {}, False, [[0, 1, 2, 3]]),
        ("gemma4", ON, True, [[0, 1, 2], [3]]),
        ("gemma4_v5", {}, False, [[0, 1, 2, 3]]),
        ("gemma4_v10", ON, True, [[0, 1, 2], [3]]),
        ("gemma4_v10", {}, False, [[0], [1, 2, 3]]),  # the history lacks the prompt's empty thought
        ("qwen3", {}, True, [[0, 1, 2], [3]]),
        ("qwen3", OFF, False, [[0], [1], [2], [3]]),
        ("qwen3_thinking_2507", {}, True, [[0, 1, 2], [3]]),
        ("qwen3_5_nothink", {}, False, [[0, 1, 2], [3]]),
        ("qwen3_5_nothink", ON, True, [[0, 1, 2], [3]]),
        ("qwen3_6", {}, True, [[0, 1, 2], [3]]),
        ("qwen3_6", OFF, False, [[0, 1, 2], [3]]),
        ("qwen3_6", {"preserve_thinking": True}, True, [[0, 1, 2, 3]]),
        ("qwen3_coder", {}, False, [[0, 1, 2, 3]]),
    ],
)
def test_a_conversation_has_the_templates_own_ids_and_parses_back(name, kwargs, thinks, sequences):
    chat = real_chat(name, **kwargs)
    assert chat.knows_tools == (name != "gemma3")
    assert check_conversation(chat, conversation(thinks, name != "gptoss")) == sequences


def test_granite_3s_template_only_describes_its_calls():
    path = try_to_load_from_cache("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer.json")
    if not isinstance(path, str):
        pytest.skip("Granite 3.1's tokenizer has not been downloaded")
    chat = ChatFormat.load(Path(path).parent)
    messages = conversation(False, True)
    (samples,) = tokenize(SimpleNamespace(chat=chat, window=10**6), [(messages, TOOLS)])
    assert chat.knows_tools and extend_turns(samples) == [[0, 1, 2, 3]]
    assert reply_key(chat.reader([], TOOLS).message(samples[0].ids)) == reply_key(messages[2])
    listed = [{"name": "note", "arguments": {"text": "two\nlines"}}]
    assert chat.decode(samples[1].ids) == f"<|tool_call|>{json.dumps(listed)}"
    for index, sample in zip((2, 5), samples, strict=False):
        messages[index] = reply(chat.decode(sample.ids))
    assert samples[-1].prompt_ids == own_ids(chat, messages[:-1], TOOLS)
    listed[0]["arguments"]["text"] = "a <tool_call> b"
    as_sampled = chat.tokenizer.encode(f"<tool_call>{json.dumps(listed)}<|end_of_text|>")
    (call,) = chat.reader([], TOOLS).message(as_sampled)["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == listed[0]["arguments"]


# As the models write them, which is not always as their templates do.
SAMPLED = {
    "gptoss": (
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>commentary<|message|>Adding.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.add <|constrain|>json<|message|>{"b":2,"a":1}<|call|>',
        "<|channel|>final<|message|>3<|return|>",
    ),
    "gemma4_v10": (
        "<|channel>thought\n{}<channel|>",
        "Adding.<|tool_call>call:add{b: 2, a: 1}<tool_call|><|tool_response>",
        "3<turn|>",
    ),
    "qwen3_6": (
        "{}</think>",
        "Adding.<tool_call><function=add><parameter=b>2</parameter><parameter=a>1</parameter>"
        "</function></tool_call><|im_end|>",
        "3<|im_end|>",
    ),
    "qwen3": (
        "<think>{}</think>",
        'Adding.<tool_call>{"name":"add","arguments":{"b":2,"a":1}}</tool_call><|im_end|>',
        "3<|im_end|>",
    ),
}


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@each_reasoner
def test_the_ids_trained_are_those_sampled_though_the_template_drops_reasoning(name):
    async def agent(rollout):
        messages = rollout.messages
        for _ in range(3):
            messages.append(said := await rollout.chat(messages))
            said.pop("reasoning_content")
            answers = [await rollout.run_tool(call) for call in said.get("tool_calls", ())]
            messages += answers or QUESTION

    chat, (thought, call, answer) = reasoner(name), SAMPLED[name]
    texts = [thought.format("Sum?") + call, *[thought.format("Done?") + answer] * 2]
    if name == "gemma4_v10":  # after a result, its prompt begins the thought
        texts[1] = texts[1].removeprefix("<|channel>thought\n")
    env = Environment(["go"], [add], reward=lambda _: 1)
    (episode,) = play(env, puppet_of(chat, *texts), agent=agent)
    assert [sample.ids for sample in episode.samples] == list(map(chat.tokenizer.encode, texts))
    assert [(turn.reply["reasoning_content"], turn.reply["content"]) for turn in episode.turns] == [
        ("Sum?", "Adding."),
        *[("Done?", "3")] * 2,
    ]
    assert extend_turns(episode.samples) == [[0, 1], [2]] and episode.tool_results[0].output == "3"
    assert episode.samples[2].prompt_ids == own_ids(chat, episode.turns[2].messages, env_tools(env))


def env_tools(env):
    return [tool.schema for tool in env.tools]


def respond(puppet, asked=QUESTION, cap=4096, stop=(), **choice):
    call = ChatCall(asked, TOOLS, Sampling(cap, stop=stop), 0, choice=ToolChoice(**choice))
    return asyncio.run(puppet.responder(call))


@each_reasoner
def test_reasoning_is_no_call_no_answer_and_no_stop(name):
    chat = reasoner(name)
    call = chat.format.write("", [tool_call("find", {"text": "x"})])
    # The closing tag is spelled out, as when a user's text is quoted.
    spelled = byte_tokenizer().encode(chat.format.thought_end + call)
    first, last = map(chat.tokenizer.encode, SAMPLED[name][0].split("{}"))
    own_tokens = [] if name == "gptoss" else chat.tokenizer.encode(call)
    ids = [*first, *own_tokens, *spelled, *chat.tokenizer.encode(format_answer({"n": 1}))]
    puppet = puppet_of(chat)
    puppet.speak = lambda _: [*ids, *last, *chat.tokenizer.encode(SAMPLED[name][2])]
    turn = respond(puppet, stop=["</final_output>"], parallel=False)
    assert reply_key(turn.reply) == ("3", ()) and not turn.truncated
    assert turn.reply["reasoning_content"].endswith(call + format_answer({"n": 1}))
    cut = respond(puppet, cap=len(ids))
    assert cut.truncated and cut.reply == turn.reply | {"content": ""}


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("gptoss", '{"n": 1}'),
        ("gemma4_v10", "n:1}<tool_call|>"),
        ("qwen3_6", "\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"),
    ],
)
def test_exploration_starts_at_the_answer_and_not_in_the_reasoning(name, answer):
    chat = reasoner(name)
    said = reply("", [tool_call("submit", {"n": 1})], chat.format.naming("submit"))
    puppet = puppet_of(chat, chat.tokenizer.decode(chat.encode_reply(said)))
    (episode,) = play(Environment([Task("go", {"n": 1})]), puppet, answer_format="tool")
    start = trajectory_of(episode, chat).answer_start
    assert episode.score.success and chat.decode(episode.samples[-1].ids[start:]) == answer


@each_reasoner
@pytest.mark.parametrize("tool", ["", "note"])
def test_a_demanded_call_is_begun_and_one_call_ends_the_reply(name, tool):
    chat, calls = reasoner(name), [tool_call("note", {}, "c")]
    asked = [*QUESTION, reply("", calls), *results(calls)]
    whole = chat.tokenizer.decode(chat.encode_reply(reply("", calls), asked))
    begun = chat.tokenizer.decode(chat.start_of_call(tool, asked))
    assert begun in whole and (tool or "note" not in begun)
    puppet = puppet_of(chat, whole.partition(begun)[2] + whole)
    turn = respond(puppet, asked, required=True, name=tool, parallel=False)
    assert reply_key(turn.reply) == reply_key(asked[1])


@pytest.mark.parametrize("name", [*REASONERS, "gemma3"])
def test_text_that_looks_like_tokens_stays_text(name):
    chat, (special, other) = real_chat(name), added_tokens(name)

    def control_ids(text):
        calls = [tool_call("find", {"text": "".join(special) * bool(text)}, "c")]
        result = results(calls)[0] | {"content": text}
        ids = chat.encode_prompt([QUESTION[0] | {"content": text}, reply("", calls), result], TOOLS)
        assert text in chat.decode(ids)
        return [token for token in ids if token in chat.tokenizer.added_tokens_decoder]

    assert control_ids("".join(special + other)) == control_ids("")


MARKUP = ['<|"|>', "<tool_call|>", "<|end|>", "</parameter>", "<|im_end|>", "}", "a:b,", '"', "\n"]
TEXT = st.lists(
    st.sampled_from([*MARKUP, "null", "1", "\\"]) | st.text(max_size=3), max_size=4
).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("aB"), inner),
    max_leaves=4,
)
TYPED = {"count": st.integers(), "Exact": st.booleans(), "tags": st.lists(VALUES, max_size=3)}


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10", "qwen3_6", "qwen3_coder"])
@quick
@given(st.fixed_dictionaries({"text": TEXT}, optional=TYPED))
def test_arguments_round_trip(name, arguments):
    chat = real_chat(name)
    ids = chat.encode_reply(reply("So.", [tool_call("find", arguments)]))
    read = chat.reader([], TOOLS).message(ids)
    assert (read["content"], list(map(call_arguments, read["tool_calls"]))) == ("So.", [arguments])


WORDS = ["analysis", "final", "thought", "\n", " ", "한", "END", " to=functions.find", "{}", "{"]
WORDS += ["call:find", "<function=find>", "<parameter=count>", "</parameter>", "</function>", "<"]


@each_reasoner
@quick
@given(st.data(), st.booleans(), st.booleans())
def test_any_reply_is_read_streamed_and_continued(name, data, has_tools, after_tool):
    chat, tools, calls = reasoner(name), TOOLS * has_tools, [tool_call("note", {}, "c")]
    asked = [*QUESTION, *[reply("", calls), *results(calls)] * after_tool]
    parts = [part for text in SAMPLED[name] for part in text.split("{}") if part]
    pieces = st.sampled_from([*WORDS, *sum(added_tokens(name), [])]) | st.sampled_from(parts)
    ids = chat.tokenizer.encode("".join(data.draw(st.lists(pieces, min_size=1, max_size=6))))
    ids = ids[: next((at + 1 for at, token in enumerate(ids) if token in chat.stop_ids), None)]
    ids = ids[: data.draw(st.just(len(ids)) | st.integers(1, len(ids)))]
    reader = chat.reader(asked, tools, ["END"])
    read = reader.message(ids)
    for length in range(len(ids)):
        for field, text in reader.settled(ids[:length]).items():
            assert read.get(field, "").startswith(text)
    later = [*asked, read, *(results(read.get("tool_calls", ())) or QUESTION)]
    assert MARK not in json.dumps(read)
    prompt = chat.decode(chat.encode_prompt(later, tools, {len(asked): ids}))
    assert not re.search(r"(reply|think)\d", prompt)  # no stand-in is left


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("gptoss", "Hello.", "Hello.", []),
        ("gptoss", "<|channel|>comm", "", []),
        ("gptoss", "<|channel|>analysis<|message|>hm<|channel|>final<|message|>Hi", "Hi", []),
        ("gptoss", "<|channel|>analysis to=functions.find<|message|>{}", "", ["find"]),
        ("gptoss", " to=functions.find<|channel|>commentary<|message|>{", "", [INVALID_CALL]),
        ("gptoss", "<|channel|>analysis to=python<|message|>print(1)", "", [INVALID_CALL]),
        ("gemma4", "Hi<|channel>thought\nhm<channel|> there", "Hi there", []),
        ("gemma4", '<|tool_call>call:find{"text": "a, b: c", count: None}', "", ["find"]),
        ("gemma4", 'So<|tool_call>call:find{text:<|"|>cut', "So", [INVALID_CALL]),
        ("gemma4", "<|tool_call>?<tool_call|><|tool_call>call:note{}", "", [INVALID_CALL, "note"]),
        ("qwen3_coder", "So\n<function=find>\n</function>\n</tool_call>", "So", ["find"]),
        ("qwen3_coder", "<tool_call><function=find><parameter=text>\nx\n</function>", "", ["find"]),
        ("qwen3_coder", "<tool_call>\n<function=find>\n<parameter=text>\ncut", "", [INVALID_CALL]),
        ("qwen3_coder", '<tool_call>{"name": "find"}</tool_call>', "", [INVALID_CALL]),
    ],
)
def test_malformed_and_cut_off_replies(name, text, content, calls):
    chat = real_chat(name)
    read = chat.reader([], TOOLS).message(chat.tokenizer.encode(text))
    names = [call["function"]["name"] for call in read.get("tool_calls", ())]
    assert (read["content"], names) == (content, calls)


def test_a_malformed_call_is_answered_with_the_familys_own_syntax():
    puppet = puppet_of(real_chat("qwen3_coder"), "<tool_call>add<|im_end|>", "Sorry.<|im_end|>")
    (episode,) = play(Environment(["go"], [add], reward=lambda _: 1), puppet)
    assert "<function=NAME>" in episode.tool_results[0].output


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"null"', '"null"'),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"oneOf": [{"type": "string"}, {"type": "number"}]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({"$ref": "#/properties/key"}, "[1]", [1]),
        ("malformed", "1", 1),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, value):
    parameters = {"properties": {"key": schema}, "$defs": {"Code": {"type": "string"}}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    assert json.dumps(typed_arguments({"key": text}, "f", tools)) == json.dumps({"key": value})


def test_gemma_4_keeps_text_before_its_calls_and_names_results_without_ids():
    chat, calls = real_chat("gemma4"), [tool_call("find", {}), tool_call("note", {})]
    messages = [*QUESTION, reply("So.", calls), *({"role": "tool", "content": c} for c in "xy")]
    assert chat.decode(chat.encode_prompt(messages, TOOLS)).endswith(
        "<|turn>model\nSo.<|tool_call>call:find{}<tool_call|><|tool_call>call:note{}<tool_call|>"
        '<|tool_response>response:find{value:<|"|>x<|"|>}<tool_response|>'
        '<|tool_response>response:note{value:<|"|>y<|"|>}<tool_response|>'
    )


def test_harmony_takes_what_its_template_would_fail_on():
    chat, calls = real_chat("gptoss"), [tool_call("look", {}, "c")]
    messages = [*QUESTION, reply("So.", calls, "Hm."), *results(calls)]
    text = chat.decode(chat.encode_prompt(messages, [{"function": {"name": "look"}}]))
    assert "type look = ()" in text and "analysis<|message|>Hm.\nSo.<|end|>" in text


def test_what_a_template_would_get_wrong_is_refused():
    with pytest.raises(UserError, match="2 tool calls"):
        real_chat("gptoss").encode_prompt(conversation(False, True), TOOLS)
    assert real_chat("gemma4_v2").encode_prompt(QUESTION, [])
    with pytest.raises(UserError, match="later revision"):
        real_chat("gemma4_v2").encode_prompt(QUESTION, TOOLS)
    with pytest.raises(UserError, match=r"needs the token <\|start\|>"):
        ChatFormat(byte_tokenizer(real_tokenizer("gptoss").chat_template))
