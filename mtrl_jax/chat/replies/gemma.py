"""Gemma 4: a thought channel, and calls with bare keys and a token of their own for quotes."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from mtrl_jax.chat.messages import call_arguments, invalid_call, tool_call
from mtrl_jax.chat.replies.base import DECODER, Call, ReplyFormat, Stops
from mtrl_jax.chat.schemas import Place, Schema, printable_tool
from mtrl_jax.errors import UserError
from mtrl_jax.records import Message, ToolSchema

CHANNEL, LABEL, QUOTE = "<|channel>", "thought", '<|"|>'
_ADVICE = "A tool call is call:NAME{KEY:VALUE,...}, with each string in quotes."
_CALL = re.compile(r"\s*call:([^\s{]+)\s*(\{.*)", re.S)
_PIECE = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>'
    r'|"(?:\\.|[^"\\])*"'  # a JSON string, which may hold what looks like a key
    r'|(?P<bare>(?:(?!<\|"\|>)[^{}\[\],:"])+)(?P<colon>:?)',
    re.S,
)


class Gemma4(ReplyFormat):
    marker = "<|tool_call>"
    ends = ("<tool_call|>",)
    thought_start, thought_end = CHANNEL + LABEL, "<channel|>"
    stops = Stops("<turn|>", "<|tool_response>")
    tokens = (CHANNEL, thought_end, marker, *ends, QUOTE, *stops)

    def parse(self, text: str, tools: Sequence[ToolSchema] = ()) -> tuple[str, list[Call]]:
        content, *blocks = text.split(self.marker)
        calls = []
        for block in blocks:
            written, _, after = block.partition(self.ends[0])
            calls.append(_read_call(written))
            content += after
        return (content.rstrip() if calls else text), calls

    def write(self, content: str, calls: Sequence[Call]) -> str:
        return content.strip() + "".join(
            f"{self.marker}call:{call['function']['name']}"
            f"{_write_value(call_arguments(call) or {})}{self.ends[0]}"
            for call in calls
        )

    def start_of_call(self, name: str) -> str:
        return self.marker + (self.naming(name) if name else "call:")

    def naming(self, name: str) -> str:
        return f"call:{name}{{"

    def split(self, text: str, in_thought: bool, has_tools: bool) -> tuple[str, str]:
        """A thought can open anywhere in a reply."""
        body, *blocks = (self.thought_start * in_thought + text).split(CHANNEL)
        thoughts = []
        for block in blocks:
            thought, _, after = block.partition(self.thought_end)
            thoughts.append(
                "" if LABEL.startswith(thought) else thought.removeprefix(LABEL).strip()
            )
            body += after
        return "\n".join(filter(None, thoughts)), body.replace(self.thought_end, "").lstrip()

    def write_thought(self, reasoning: str, in_thought: bool = False) -> str:
        start = "" if in_thought else f"{self.thought_start}\n"
        return start + (reasoning and f"{reasoning}\n") + self.thought_end

    def is_misplaced(self, message: Message) -> bool:
        """The template puts text after the results of its calls, and then ends the turn."""
        return "tool_calls" in message and bool(message["content"].strip())

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema]
    ) -> tuple[Sequence[Message], Sequence[ToolSchema]]:
        """A result names its tool. Where no id tells the template which, the order does."""
        named = []
        calls: Sequence[Call] = ()
        names: Iterator[str] = iter(())
        for message in messages:
            if message["role"] != "tool":
                calls = message.get("tool_calls", ())
                names = (call["function"]["name"] for call in calls)
            elif calls:
                message = message | {"name": next(names, "unknown")}
            else:
                raise UserError(
                    "A tool message follows no tool call, and this model's chat template would "
                    "drop it."
                )
            named.append(message)
        return named, [printable_tool(tool, _printed_keywords) for tool in tools]


def _printed_keywords(schema: Schema, place: Place) -> set[str]:
    """Those that the template's declarations show."""
    if place == "item":
        return set(schema)
    by_type = {"string": {"enum"}, "array": {"items"}, "object": {"properties", "required"}}
    return {"type", "description", "nullable"} | by_type.get(str(schema.get("type")), set())


def _read_call(written: str) -> Call:
    if call := _CALL.match(written):
        with suppress(ValueError, RecursionError):
            return tool_call(call[1], DECODER.decode(_PIECE.sub(_as_json, call[2])))
    return invalid_call(written, _ADVICE)


def _as_json(piece: re.Match[str]) -> str:
    if piece["string"] is not None:
        return json.dumps(piece["string"])
    if not (bare := (piece["bare"] or "").strip()):
        return piece[0]
    if piece["colon"]:
        return f"{json.dumps(bare)}:"
    return "null" if bare == "None" else bare  # as the earlier templates write it


def _write_value(value: Any) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{_write_value(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write_value, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)
