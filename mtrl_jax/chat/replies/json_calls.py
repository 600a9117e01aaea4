"""The families that write a call as one JSON object, with its name and its arguments."""

import json
import re
from collections.abc import Sequence
from typing import Any

from mtrl_jax.chat.messages import call_arguments, invalid_call, tool_call
from mtrl_jax.chat.replies.base import DECODER, Call, ReplyFormat, before_any
from mtrl_jax.records import Message, ToolSchema

_BETWEEN_CALLS = re.compile(r"(\s|[,;]|```(json)?)*")


class JsonCalls(ReplyFormat):
    def start_of_call(self, name: str) -> str:
        whole = self.write("", [tool_call(name, {})])
        # The opening quote or brace is left to the model, whose next token may hold it.
        return whole.rpartition("{}" if name else '""')[0].rstrip()

    def naming(self, name: str) -> str:
        return f'"{name}"'

    def with_thought(self, message: Message, reasoning: str) -> Message:
        # Not all of these templates read `reasoning_content`.
        return message | {"content": self.write_thought(reasoning) + message["content"]}


class Hermes(JsonCalls):
    """JSON between <tool_call> tags: Qwen2 and 3, Granite 4, and templates that know no tools."""

    marker = "<tool_call>"
    ends = ("</tool_call>",)

    def parse(self, text: str, tools: Sequence[ToolSchema] = ()) -> tuple[str, list[Call]]:
        content, calls, (close,) = "", [], self.ends
        while self.marker in text:
            before, _, text = text.partition(self.marker)
            content += before
            # Decoding first lets a string argument hold the closing tag.
            found, rest = _leading_calls(text)
            if found and (rest.startswith((close, self.marker)) or close not in rest):
                calls += found
                text = rest.removeprefix(close)
            else:
                body, _, text = text.partition(close)
                calls.append(_call(None, body))
        return ((content + text).rstrip() if calls else text), calls

    def write(self, content: str, calls: Sequence[Call]) -> str:
        blocks = [f"{self.marker}\n{_dump(call, 'arguments')}\n{self.ends[0]}" for call in calls]
        return "\n".join([content, *blocks] if content else blocks)


class GraniteList(JsonCalls):
    """A JSON list after <|tool_call|>: Granite 3."""

    marker = "<|tool_call|>"
    _AS_TEXT = "<tool_call>"
    """What Granite 3.1 writes, whatever its template says."""
    _START = re.compile(f"{re.escape(marker)}|{_AS_TEXT}")

    def parse(self, text: str, tools: Sequence[ToolSchema] = ()) -> tuple[str, list[Call]]:
        content, *bodies = self._START.split(text, maxsplit=1)
        calls: list[Call] = []
        while bodies:
            # Decoding first lets a string argument hold a marker.
            found, rest = _leading_calls(bodies[0])
            broken, *bodies = self._START.split(rest, maxsplit=1)
            calls += found or [_call(None, broken)]
        return (content.rstrip() if calls else text), calls

    def write(self, content: str, calls: Sequence[Call]) -> str:
        listed = ", ".join(_dump(call, "arguments") for call in calls)
        return f"{content}{self.marker}[{listed}]" if calls else content

    def settled(self, text: str) -> str:
        return before_any(text, [self.marker, self._AS_TEXT])


class LlamaJson(JsonCalls):
    """The reply is {"name": ..., "parameters": ...}: Llama 3."""

    marker = "<|python_tag|>"
    _START = re.compile(r"<\|python_tag\|>|^[ \t]*(```(json)?\s*)?\[?\s*\{", re.M)
    _KEYS = re.compile(r'"(name|function)"\s*:'), re.compile(r'"(parameters|arguments)"')

    def parse(self, text: str, tools: Sequence[ToolSchema] = ()) -> tuple[str, list[Call]]:
        if not (start := self._START.search(text)):
            return text, []
        body = text[start.start() :].removeprefix(self.marker)
        if start[0] != self.marker and not all(key.search(body) for key in self._KEYS):
            return text, []
        calls, rest = _leading_calls(body)
        if not calls or rest.startswith("{"):
            calls.append(_call(None, rest))
        return text[: start.start()].rstrip(), calls

    def write(self, content: str, calls: Sequence[Call]) -> str:
        written = "; ".join(_dump(call, "parameters") for call in calls)
        return f"{content}\n{written}" if content.strip() and calls else written or content

    def is_misplaced(self, message: Message) -> bool:
        """The template drops text beside a call."""
        return "tool_calls" in message and bool(message["content"].strip())

    def settled(self, text: str) -> str:
        line = re.search(r"^[ \t]*[`\[{]", text, re.M)
        return before_any(text[: line.start()] if line else text, [self.marker])


def _leading_calls(text: str) -> tuple[list[Call], str]:
    """The calls that `text` begins with, fenced or not, listed or in a row; and what follows."""
    calls: list[Call] = []
    at = 0
    while True:
        at = _BETWEEN_CALLS.match(text, at).end()  # type: ignore[union-attr]
        if not text.startswith(("{", "["), at):
            return calls, text[at:]
        try:
            value, end = DECODER.raw_decode(text, at)
        except (ValueError, RecursionError):
            return calls, text[at:]
        listed = value if isinstance(value, list) else [value]
        calls += [_call(item, text[at:end]) for item in listed]
        at = end


def _call(value: Any, written: str) -> Call:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):  # as OpenAI nests it
        value = value["function"]
    if isinstance(value, dict) and isinstance(value.get("name"), str) and value["name"]:
        arguments = value.get("arguments", value.get("parameters"))
        arguments = {} if arguments is None else arguments
        if isinstance(arguments, str):
            arguments = call_arguments({"function": {"arguments": arguments}})
        if isinstance(arguments, dict):
            return tool_call(value["name"], arguments)
    return invalid_call(written)


def _dump(call: Call, arguments_key: str) -> str:
    body = {"name": call["function"]["name"], arguments_key: call_arguments(call) or {}}
    return json.dumps(body, ensure_ascii=False)
