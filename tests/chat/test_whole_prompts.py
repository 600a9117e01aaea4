"""What a user gives reaches the prompt whole and with transformers' ids, or is refused by name."""

import enum
from typing import Annotated, Literal

import pytest
from chat_families import QUESTION, TOOLS, own_ids, real_chat, real_tokenizer
from helpers import ROOT
from packaging.requirements import Requirement
from pydantic import BaseModel, Field
from tokenizers import AddedToken, normalizers
from transformers import LlamaTokenizer

from mtrl_jax import UserError
from mtrl_jax.chat.endpoint_reply import read_reply
from mtrl_jax.chat.format import ChatFormat
from mtrl_jax.chat.messages import clean_messages, tool_call
from mtrl_jax.envs.tools import as_tool
from mtrl_jax.training.scratch import TEMPLATE

TEMPLATES = ["gptoss", "gemma3", "gemma4_v5", "gemma4_v10", "llama3_1", "qwen2_5", "qwen3"]
TEMPLATES += ["qwen3_6", "qwen3_6_v2", "qwen3_coder", "qwen3_coder_v2", "qwen3_coder_next"]
each_template = pytest.mark.parametrize("name", TEMPLATES)
CALL = tool_call("find", {"text": "x"})


def prompt(name, messages, tools=()):
    chat = real_chat(name)
    return chat.decode(chat.encode_prompt(clean_messages(messages), tools))


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def tool_with(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


class Speed(enum.Enum):
    FAST = "overnight"
    SLOW = "by_barge"


class Floor(enum.IntEnum):
    LOW = 7001
    HIGH = 7002


class Address(BaseModel):
    street_line: str = Field(description="With the house number")
    title: Literal["baroness"]
    floor: Floor | None = None


class Parcel(BaseModel):
    weight_in_grams: int
    contents_declared: list[Literal["books", "glassware"]]
    inner_parcels: list["Parcel"] = []


class Card(BaseModel):
    card_digits: str


class Invoice(BaseModel):
    due_days: int


def ship(
    to: Address,
    parcels: list[Parcel],
    payment: Card | Invoice,
    extras: dict[str, Literal["insured"]],
    copies: Annotated[int, Field(le=4321)] = 1234,
    speed: Speed = Speed.FAST,
    wrap: Literal["giftpaper", "bubblefoil"] | None = None,
) -> str:
    """Ships the order."""
    return "done"


@each_template
def test_every_choice_and_field_of_a_schema_is_shown(name):
    text = prompt(name, QUESTION, [as_tool(ship).schema])
    words = "overnight by_barge 7002 street_line house title baroness weight_in_grams glassware"
    words += " inner_parcels card_digits due_days insured 4321 1234 giftpaper"
    assert [word for word in words.split() if word not in text] == []


@each_template
def test_a_schema_that_the_template_shows_is_left_to_it(name):
    chat = real_chat(name)
    shows_all = name not in ("gptoss", "gemma4_v5", "gemma4_v10", "qwen3_coder_v2")
    tools = [as_tool(ship).schema] if shows_all else TOOLS
    kwargs = {"date_string": "26 Jul 2024"} if name == "llama3_1" else {}
    assert chat.encode_prompt(QUESTION, tools) == own_ids(chat.with_kwargs(kwargs), QUESTION, tools)


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10"])
def test_schemas_as_other_libraries_write_them(name):
    properties = {
        "strict": {"type": ["string", "null"], "enum": ["north", None]},
        "old": {"allOf": [{"$ref": "#/definitions/Old"}], "description": "Outer text"},
        "again": {"$ref": "#"},
        "anything": True,
    }
    definitions = {"Old": {"type": "string", "enum": ["south"], "description": "Inner text"}}
    parameters = {"type": "object", "properties": properties, "definitions": definitions}
    text = prompt(name, QUESTION, [tool_with(parameters | {"minProperties": 2})])
    words = ["north", "south", "Outer text", "Inner text", "again", "anything", "minProperties"]
    assert [word for word in words if word not in text] == []


def test_an_argument_that_an_early_template_drops_is_refused():
    tools = [tool_with({"type": "object", "properties": {"type": {"enum": ["refund"]}}})]
    assert "refund" in prompt("gemma4_v10", QUESTION, tools)
    assert "find" in prompt("gemma4_v3", QUESTION, TOOLS)
    with pytest.raises(UserError, match="argument that is named 'type'"):
        prompt("gemma4_v3", QUESTION, tools)


def test_references_that_expand_without_end_are_refused():
    definitions = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    parameters = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": definitions}
    with pytest.raises(UserError, match="more than 1000 references"):
        prompt("gptoss", QUESTION, [tool_with(parameters)])


@each_template
@pytest.mark.parametrize("tools", [[], TOOLS], ids=["plain", "tools"])
def test_every_system_message_is_shown(name, tools):
    messages = [said("system", "Rule one."), said("developer", "Rule two."), *QUESTION]
    messages += [said("assistant", "Here."), said("system", "Rule three."), *QUESTION]
    text = prompt(name, messages, tools)
    assert [text.count(f"Rule {number}.") for number in ("one", "two", "three")] == [1, 1, 1]


def test_a_template_that_shows_later_system_messages_keeps_them_in_place():
    chat, messages = real_chat("qwen3"), [said("system", "A"), *QUESTION, said("system", "B")]
    assert chat.encode_prompt(messages, []) == own_ids(chat, messages, None)


@each_template
def test_a_speakers_name_and_text_beside_a_call_are_shown(name):
    messages = [said("user", "Hi", name="alice"), said("assistant", "Wait.", tool_calls=[CALL])]
    text = prompt(name, [*messages, said("tool", "found", name="find")], TOOLS)
    assert "alice: Hi" in text and "Wait." in text and "find: found" not in text


@pytest.mark.parametrize("name", ["qwen3", "gemma4_v10"])
def test_results_follow_the_order_of_their_calls(name):
    calls = [tool_call("find", {}, "1"), tool_call("note", {}, "2")]
    asked = [*QUESTION, said("assistant", "", tool_calls=calls)]
    results = [said("tool", f"result {number}", tool_call_id=number) for number in "12"]
    assert prompt(name, asked + results[::-1], TOOLS) == prompt(name, asked + results, TOOLS)


@pytest.mark.parametrize(
    ("given", "cleaned"),
    [
        ({"reasoning": "Hm."}, {"reasoning_content": "Hm."}),
        ({"thinking": "Hm."}, {"reasoning_content": "Hm."}),
        ({"reasoning": "Hm.", "reasoning_content": "Hm."}, {"reasoning_content": "Hm."}),
        (
            {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
            {"reasoning_content": "Hm."},
        ),
        ({"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]}, {}),
        (
            {"content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}, "So."]},
            {"reasoning_content": "Hm.", "content": "So."},
        ),
        ({"content": None, "refusal": "No."}, {"content": "No."}),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, {"content": "No."}),
        ({"function_call": CALL["function"]}, {"tool_calls": [CALL]}),
        ({"function_call": CALL["function"], "tool_calls": [CALL]}, {"tool_calls": [CALL]}),
        ({"audio": None, "annotations": [], "id": "m1", "tool_calls": None, "prefix": False}, {}),
    ],
)
def test_a_replys_fields_are_read_under_their_usual_names(given, cleaned):
    expected = said("assistant", "") | cleaned
    assert clean_messages([{"role": "assistant"} | given]) == [expected]
    assert read_reply(given | {"field_of_a_provider": 1}) == expected


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "text": "Hi"}, "'text'"),
        (said("user", "Hi", images=["cat.png"]), "'images'"),
        (said("user", "Hi", tool_calls=[CALL]), "'tool_calls'"),
        (said("assistant", "", audio={"id": "a"}), "'audio'"),
        (said("user", [{"type": "image_url", "image_url": {}, "text": ""}]), "'image_url'"),
        (said("assistant", [{"type": "tool_use", "name": "find"}]), "'tool_use'"),
        (said("assistant", "", function_call={"name": "f", "arguments": "{"}), "not a JSON object"),
        (said("tool", "found"), "follows no tool call"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(message, cause):
    with pytest.raises(UserError, match=cause):
        prompt("gemma4_v10", [*QUESTION, message])


def test_added_tokens_without_a_meaning_to_the_template_are_ordinary():
    tokenizer = real_tokenizer("gemma3")
    tokenizer.add_tokens(["<h1>", "</h1>", "\n\n", "<think>", "<|user|>"])
    chat, messages = ChatFormat(tokenizer), [said("user", "<h1>A</h1>\n\nB")]
    assert chat.encode_prompt(messages, []) == own_ids(chat, messages, None)
    forged = chat.encode_prompt([said("user", "<think><|user|>")], [])
    assert not set(forged) & set(tokenizer.convert_tokens_to_ids(["<think>", "<|user|>"]))


def sentencepiece(template=TEMPLATE, legacy=False, **flags):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", *"aeirstu"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocab=vocabulary, merges=[], legacy=legacy)
    control = [AddedToken(name, special=True, **flags) for name in ("<|im_start|>", "<|im_end|>")]
    tokenizer.add_special_tokens({"extra_special_tokens": control})
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(
    "options",
    [{}, {"legacy": True}, {"rstrip": True}, {"lstrip": True}, {"template": "Chat\n" + TEMPLATE}],
)
def test_sentencepiece_prompts_have_transformers_ids(options):
    chat = ChatFormat(sentencepiece(**options))
    messages = [said("user", " a test "), said("assistant", "sure"), said("user", "true")]
    expected = own_ids(chat, messages, None)
    assert chat.encode_prompt(messages, []) == expected
    if not options:
        assert chat.encode_prompt(messages, [], {1: chat.encode_reply(messages[1])}) == expected


def test_a_tokenizer_that_gives_other_ids_piece_by_piece_is_refused():
    tokenizer = sentencepiece(normalized=True)
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("\n<", "<")
    with pytest.raises(UserError, match="where transformers gives"):
        ChatFormat(tokenizer)


def test_transformers_is_new_enough_for_granites_tokenizer():
    lines = (ROOT / "setup.cfg").read_text().split()
    (required,) = [Requirement(line) for line in lines if line.startswith("transformers>")]
    assert "5.8.1" not in required.specifier
