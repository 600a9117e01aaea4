"""Calls as <function=...> and <parameter=...> elements: Qwen3.5, Qwen3.6 and Qwen3-Coder."""

import json
import re
from collections.abc import Sequence
from typing import Any

from mtrl_jax.chat.messages import call_arguments, invalid_call, tool_call
from mtrl_jax.chat.replies.base import Call, ReplyFormat, before_any
from mtrl_jax.chat.replies.typed_values import typed_arguments
from mtrl_jax.records import ToolSchema

_ADVICE = "A tool call is <function=NAME>, <parameter=KEY>VALUE</parameter> for each, </function>."
_START = re.compile(r"<tool_call>|(?=<function=)")  # Qwen3-Coder at times leaves the first out
_FUNCTION = re.compile(r"\s*<function=([^<>\s]+)>")
# A value may hold tags, so only a closing tag that the next element follows ends it.
_PARAMETER = re.compile(
    r"\s*<parameter=([^<>\n]+)>\n?(.*?)"
    r"(?:\n?</parameter>\s*|\n)(?=<parameter=|</function>)",
    re.S,
)
_END = re.compile(r"\s*</function>(\s*</tool_call>)?")


class XmlCalls(ReplyFormat):
    marker = "<tool_call>"
    ends = ("</tool_call>",)

    def __init__(self, writes_python: bool) -> None:
        """Some of the templates write `True` and `None`, and others `true` and `null`."""
        self._writes_python = writes_python

    def parse(self, text: str, tools: Sequence[ToolSchema] = ()) -> tuple[str, list[Call]]:
        content, calls = "", []
        while start := _START.search(text):
            content += text[: start.start()]
            call, text = self._leading_call(text[start.end() :], tools)
            calls.append(call)
        return ((content + text).rstrip() if calls else text), calls

    def write(self, content: str, calls: Sequence[Call]) -> str:
        blocks = "\n".join(map(self._write_call, calls))
        return "\n\n".join(filter(None, (content.strip(), blocks)))

    def start_of_call(self, name: str) -> str:
        # The equals sign is left to the model, whose next token may hold it.
        return f"{self.marker}\n" + (f"{self.naming(name)}\n" if name else "<function")

    def naming(self, name: str) -> str:
        return f"<function={name}>"

    def settled(self, text: str) -> str:
        return before_any(text, [self.marker, "<function="])

    def _leading_call(self, text: str, tools: Sequence[ToolSchema]) -> tuple[Call, str]:
        if function := _FUNCTION.match(text):
            written, at = {}, function.end()
            while parameter := _PARAMETER.match(text, at):
                written[parameter[1]], at = parameter[2], parameter.end()
            if end := _END.match(text, at):
                arguments = typed_arguments(written, function[1], tools)
                return tool_call(function[1], arguments), text[end.end() :]
        malformed, _, rest = text.partition(self.ends[0])
        return invalid_call(malformed, _ADVICE), rest

    def _write_call(self, call: Call) -> str:
        parameters = "".join(
            f"<parameter={key}>\n{self._write_value(value)}\n</parameter>\n"
            for key, value in (call_arguments(call) or {}).items()
        )
        start = self.start_of_call(call["function"]["name"])
        return f"{start}{parameters}</function>\n{self.ends[0]}"

    def _write_value(self, value: Any) -> str:
        if isinstance(value, str) or (self._writes_python and not isinstance(value, dict | list)):
            return str(value)
        return json.dumps(value, ensure_ascii=False)
