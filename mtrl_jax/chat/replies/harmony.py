"""Harmony, of GPT-OSS: a reply is several messages, each with a channel and perhaps a recipient."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from mtrl_jax.chat.messages import call_arguments, invalid_call, tool_call
from mtrl_jax.chat.replies.base import DECODER, Call, ReplyFormat, Stops
from mtrl_jax.chat.schemas import Place, Schema, printable_tool
from mtrl_jax.errors import UserError
from mtrl_jax.records import Message, ToolSchema

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
FUNCTIONS = "functions."
_ADVICE = "A tool call is a message to=functions.NAME that holds one JSON object of arguments."
_BOUNDARY = re.compile(r"<\|(?:start|channel|end|call|return)\|>|\Z")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=(?!(?:assistant|user|all)(?![\w.]))([^\s<]+)")


class Harmony(ReplyFormat):
    """A body is the content, and then for a call: `START`, its recipient, `MESSAGE`, its text."""

    marker = START
    thought_start, thought_end = f"{CHANNEL}analysis{MESSAGE}", f"{END}{START}assistant"
    stops = Stops("<|return|>", "<|call|>")
    tokens = (START, CHANNEL, MESSAGE, END, *stops)

    def parse(self, text: str, tools: Sequence[ToolSchema] = ()) -> tuple[str, list[Call]]:
        content, has_call, call = text.partition(START)
        if not has_call:
            return text, []
        recipient, _, written = call.partition(MESSAGE)
        with suppress(ValueError, RecursionError):
            name, arguments = recipient.removeprefix(FUNCTIONS), DECODER.decode(written)
            if name and isinstance(arguments, dict):
                return content.rstrip(), [tool_call(name, arguments)]
        return content.rstrip(), [invalid_call(f"to={recipient} {written}", _ADVICE)]

    def write(self, content: str, calls: Sequence[Call]) -> str:
        if not calls:
            return f"{CHANNEL}final{MESSAGE}{content}"
        _require_one(calls)
        preamble = content and f"{CHANNEL}commentary{MESSAGE}{content}{self.thought_end}"
        arguments = json.dumps(call_arguments(calls[0]) or {}, ensure_ascii=False)
        return preamble + self.start_of_call(calls[0]["function"]["name"]) + arguments

    def start_of_call(self, name: str) -> str:
        # The dot is left to the model, whose next token may hold it.
        return (
            f" to={self.naming(name)}{CHANNEL}commentary json{MESSAGE}" if name else " to=functions"
        )

    def naming(self, name: str) -> str:
        return FUNCTIONS + name

    def split(self, text: str, in_thought: bool, has_tools: bool) -> tuple[str, str]:
        if MESSAGE not in text:
            is_header = CHANNEL in text or START in text or text.lstrip().startswith("to=")
            return "", "" if is_header else text
        thoughts, said, call = [], [], ""
        for channel, recipient, written in _messages(text):
            if recipient and has_tools:
                call = f"{START}{recipient}{MESSAGE}{written}"
                break
            if channel in ("final", "commentary") and not recipient:
                said.append(written)
            else:
                thoughts.append(written.strip())
        return "\n".join(filter(None, thoughts)), "\n".join(filter(None, said)) + call

    def is_undecided(self, text: str) -> bool:
        return MESSAGE not in text

    def write_thought(self, reasoning: str, in_thought: bool = False) -> str:
        return self.thought_start + reasoning + self.thought_end

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema]
    ) -> tuple[Sequence[Message], Sequence[ToolSchema]]:
        tools = [printable_tool(tool, _printed_keywords) for tool in tools]
        return list(map(_with_thinking, messages)), tools


def _printed_keywords(schema: Schema, place: Place) -> set[str]:
    """Those that the template's TypeScript shows."""
    kind, keywords = schema.get("type"), {"type"}
    if place == "item":  # it writes `any[]` for all but the shortest
        return keywords
    if kind == "string":
        keywords.add("enum" if schema.get("enum") else "nullable")
    elif kind == "array":
        keywords |= {"items", "nullable"}
    elif kind == "object":
        keywords |= {"properties", "required"}
    if place == "argument":
        keywords.add("description")
        if "enum" not in keywords or isinstance(schema.get("default"), str):  # or it fails
            keywords.add("default")
    return keywords


def _messages(text: str) -> Iterator[tuple[str, str, str]]:
    """Each one's channel, recipient and text. One that names no channel stays in the last."""
    header, *pieces = text.split(MESSAGE)
    channel = "final"
    for piece in pieces:
        channel = [channel, *_CHANNEL.findall(header)][-1]
        recipient = _RECIPIENT.search(header)
        end = next(_BOUNDARY.finditer(piece)).start()
        yield channel, recipient[1] if recipient else "", piece[:end]
        header = piece[end:]


def _with_thinking(message: Message) -> Message:
    _require_one(message.get("tool_calls", ()))
    if not (reasoning := message.get("reasoning_content")):
        return message
    if "tool_calls" in message and message["content"]:  # the template refuses to take both
        return message | {"thinking": f"{reasoning}\n{message['content']}", "content": ""}
    return message | {"thinking": reasoning}


def _require_one(calls: Sequence[Call]) -> None:
    if len(calls) > 1:
        raise UserError(
            f"A reply holds {len(calls)} tool calls, and this model's chat template has room for "
            "one. Give each call a reply of its own, followed by its result."
        )
