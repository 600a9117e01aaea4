"""How each model family writes a tool call in its reply."""

import json
import re
from collections.abc import Sequence
from typing import Any, Protocol

from mtrl_jax.chat.messages import INVALID_CALL, call_arguments, tool_call

Call = dict[str, Any]
_DECODER = json.JSONDecoder()


class ToolFormat(Protocol):
    def parse(self, text: str) -> tuple[str, list[Call]]:
        """The text for the user, and the calls. A malformed call is kept, as `INVALID_CALL`."""

    def write(self, content: str, calls: Sequence[Call]) -> str: ...

    def settled(self, text: str) -> str:
        """The start of an unfinished reply that cannot turn out to be a call."""


class Hermes:
    """JSON between <tool_call> tags: Qwen, and any model whose template knows no tools."""

    OPEN, CLOSE = "<tool_call>", "</tool_call>"

    def parse(self, text: str) -> tuple[str, list[Call]]:
        content, calls = "", []
        while self.OPEN in text:
            before, _, text = text.partition(self.OPEN)
            content += before
            # Decoding first lets a string argument hold the closing tag.
            value, rest = _leading_json(text)
            if value is not None and rest.lstrip().startswith(self.CLOSE):
                calls.append(_call(value, text[: len(text) - len(rest)]))
                text = rest.lstrip().removeprefix(self.CLOSE)
            else:
                body, _, text = text.partition(self.CLOSE)
                calls.append(_call(None, body))
        return ((content + text).rstrip() if calls else text), calls

    def write(self, content: str, calls: Sequence[Call]) -> str:
        blocks = [f"{self.OPEN}\n{_dump(call, 'arguments')}\n{self.CLOSE}" for call in calls]
        return "\n".join([content, *blocks] if content else blocks)

    def settled(self, text: str) -> str:
        return before_any(text, [self.OPEN])


class LlamaJson:
    """The whole reply is {"name": ..., "parameters": ...}: Llama 3."""

    TAG = "<|python_tag|>"

    def parse(self, text: str) -> tuple[str, list[Call]]:
        body = text.strip().removeprefix(self.TAG)
        looks_like_call = re.match(r'\s*\{.*?"name"\s*:.*?"(parameters|arguments)"', body, re.S)
        if not looks_like_call and not text.lstrip().startswith(self.TAG):
            return text, []
        calls: list[Call] = []
        while body or not calls:
            value, rest = _leading_json(body)
            calls.append(_call(value, body))
            body = rest.lstrip("; \n") if value is not None else ""
        return "", calls

    def write(self, content: str, calls: Sequence[Call]) -> str:
        return "; ".join(_dump(call, "parameters") for call in calls) or content

    def settled(self, text: str) -> str:
        return "" if text.lstrip().startswith(("{", self.TAG)) else text


FORMATS: Sequence[ToolFormat] = (Hermes(), LlamaJson())


def before_any(text: str, markers: Sequence[str]) -> str:
    """`text` up to the first marker, or up to an ending that may yet grow into one."""
    ends = [len(text)]
    for marker in markers:
        ends += [text.index(marker)] if marker in text else []
        ends += [len(text) - n for n in range(1, len(marker)) if text.endswith(marker[:n])]
    return text[: min(ends)]


def _leading_json(text: str) -> tuple[Any, str]:
    try:
        value, end = _DECODER.raw_decode(text, len(text) - len(text.lstrip()))
    except (ValueError, RecursionError):
        return None, text
    return value, text[end:]


def _call(value: Any, written: str) -> Call:
    if isinstance(value, dict) and isinstance(value.get("name"), str) and value["name"]:
        arguments = value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = call_arguments({"function": {"arguments": arguments}})
        if isinstance(arguments, dict):
            return tool_call(value["name"], arguments)
    return tool_call(INVALID_CALL, {"text": written.strip()})


def _dump(call: Call, arguments_key: str) -> str:
    body = {"name": call["function"]["name"], arguments_key: call_arguments(call) or {}}
    return json.dumps(body, ensure_ascii=False)
