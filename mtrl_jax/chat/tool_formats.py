"""How each model family writes a tool call in its reply."""

import json
import re
from collections.abc import Sequence
from typing import Any, Protocol

from mtrl_jax.chat.messages import INVALID_CALL, call_arguments, tool_call

Call = dict[str, Any]
_DECODER = json.JSONDecoder(strict=False)  # models write line breaks in strings as they are
_BETWEEN_CALLS = re.compile(r"(\s|[,;]|```(json)?)*")


class ToolFormat(Protocol):
    marker: str
    """What a template that only describes its calls mentions."""
    ends: Sequence[str]
    """What closes a call, where anything does."""

    def parse(self, text: str) -> tuple[str, list[Call]]:
        """The text for the user, and the calls. A malformed call is kept, as `INVALID_CALL`."""

    def write(self, content: str, calls: Sequence[Call]) -> str: ...

    def settled(self, text: str) -> str:
        """The start of an unfinished reply that cannot turn out to be a call."""


class Hermes:
    """JSON between <tool_call> tags: Qwen, Granite 4, and models whose template knows no tools."""

    marker = "<tool_call>"
    ends: Sequence[str] = ("</tool_call>",)

    def parse(self, text: str) -> tuple[str, list[Call]]:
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

    def settled(self, text: str) -> str:
        return before_any(text, [self.marker])


class GraniteList:
    """A JSON list after <|tool_call|>: Granite 3."""

    marker = "<|tool_call|>"
    ends: Sequence[str] = ()

    def parse(self, text: str) -> tuple[str, list[Call]]:
        content, *bodies = text.split(self.marker)
        calls = [call for body in bodies for call in _leading_calls(body)[0] or [_call(None, body)]]
        return (content.rstrip() if calls else text), calls

    def write(self, content: str, calls: Sequence[Call]) -> str:
        listed = ", ".join(_dump(call, "arguments") for call in calls)
        return f"{content}{self.marker}[{listed}]" if calls else content

    def settled(self, text: str) -> str:
        return before_any(text, [self.marker])


class LlamaJson:
    """The reply is {"name": ..., "parameters": ...}: Llama 3."""

    marker = "<|python_tag|>"
    ends: Sequence[str] = ()
    _START = re.compile(r"<\|python_tag\|>|^[ \t]*(```(json)?\s*)?\[?\s*\{", re.M)
    _KEYS = re.compile(r'"(name|function)"\s*:'), re.compile(r'"(parameters|arguments)"')

    def parse(self, text: str) -> tuple[str, list[Call]]:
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
        return "; ".join(_dump(call, "parameters") for call in calls) or content

    def settled(self, text: str) -> str:
        line = re.search(r"^[ \t]*[`\[{]", text, re.M)
        return before_any(text[: line.start()] if line else text, [self.marker])


FORMATS: Sequence[ToolFormat] = (Hermes(), LlamaJson(), GraniteList())


def before_any(text: str, markers: Sequence[str]) -> str:
    """`text` up to the first marker, or up to an ending that may yet grow into one."""
    ends = [len(text)]
    for marker in markers:
        ends += [text.index(marker)] if marker in text else []
        ends += [len(text) - n for n in range(1, len(marker)) if text.endswith(marker[:n])]
    return text[: min(ends)]


def _leading_calls(text: str) -> tuple[list[Call], str]:
    """The calls that `text` begins with, fenced or not, listed or in a row; and what follows."""
    calls: list[Call] = []
    at = 0
    while True:
        at = _BETWEEN_CALLS.match(text, at).end()  # type: ignore[union-attr]
        if not text.startswith(("{", "["), at):
            return calls, text[at:]
        try:
            value, end = _DECODER.raw_decode(text, at)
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
    return tool_call(INVALID_CALL, {"text": written.strip()})


def _dump(call: Call, arguments_key: str) -> str:
    body = {"name": call["function"]["name"], arguments_key: call_arguments(call) or {}}
    return json.dumps(body, ensure_ascii=False)
