"""Conversations as text for a console."""

from collections.abc import Sequence

from mtrl_jax.records import Message
from mtrl_jax.redaction import printable

SHOWN_MESSAGES = 8
SHOWN_CHARACTERS = 240


def message_text(message: Message) -> str:
    """Its content, and then a line for each tool call."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    parts = [message.get("content"), *(f"{f['name']}({f['arguments']})" for f in functions)]
    return "\n".join(filter(None, parts))


def brief_transcript(messages: Sequence[Message]) -> list[str]:
    """A short line for each message after the instructions, with the middle left out."""
    lines = [_line(message) for message in messages if message["role"] != "system"]
    if len(lines) > SHOWN_MESSAGES:
        lines[SHOWN_MESSAGES // 2 : -SHOWN_MESSAGES // 2] = ["..."]
    return lines


def _line(message: Message) -> str:
    text = printable(" ".join(message_text(message).split()))
    ellipsis = "..." * (len(text) > SHOWN_CHARACTERS)
    return f"{message['role']}: {text[:SHOWN_CHARACTERS]}{ellipsis}"
