"""A warm-start file: conversations in OpenAI's fine-tuning format."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mtrl_jax.chat.messages import clean_messages, clean_tools
from mtrl_jax.errors import UserError
from mtrl_jax.io.files import read_json_lines, read_text
from mtrl_jax.records import Message, ToolSchema


class Conversation(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[ToolSchema]


def is_imitated(message: Message) -> bool:
    """A reply of weight 0 is context only."""
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def read_conversations(path: Path, default_tools: Sequence[ToolSchema]) -> list[Conversation]:
    conversations = []
    for place, entry in _entries(path):
        try:
            conversations.append(_conversation(entry, default_tools))
        except UserError as error:
            raise UserError(f"{path}, {place}: {error}") from error
    if not conversations:
        raise UserError(f"{path} holds no conversation.")
    return conversations


def _entries(path: Path) -> list[tuple[str, Any]]:
    """JSON Lines, or one JSON list."""
    try:
        whole = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError):
        return [(f"line {line}", entry) for line, entry in read_json_lines(path)]
    is_one = not isinstance(whole, list) or any(isinstance(m, dict) and "role" in m for m in whole)
    if is_one:
        return [("line 1", whole)]
    return [(f"conversation {number}", entry) for number, entry in enumerate(whole, 1)]


def _conversation(entry: Any, default_tools: Sequence[ToolSchema]) -> Conversation:
    entry = entry if isinstance(entry, dict) else {"messages": entry}
    if "messages" not in entry:
        raise UserError(f"expected the key 'messages', but found {', '.join(entry) or 'none'}.")
    given = _unpacked(entry["messages"])
    messages = clean_messages(given)
    for index, (message, original) in enumerate(zip(messages, given, strict=True)):
        if (weight := original.get("weight")) not in (None, 0, 1):
            raise UserError(f"messages[{index}]: weight should be 0 or 1.")
        message |= {"weight": 0} if weight == 0 else {}
    if not any(map(is_imitated, messages)) or messages[0]["role"] == "assistant":
        raise UserError("a conversation needs an assistant message to learn, after its opening.")
    listed = [_unpacked(entry[key]) for key in ("tools", "functions") if entry.get(key) is not None]
    tools = listed[0] if listed else default_tools
    return Conversation(
        messages, clean_tools(list(map(_as_tool, tools)) if isinstance(tools, list) else tools)
    )


def _unpacked(value: Any) -> Any:
    """Dataset libraries store nested fields as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _as_tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or "function" in tool:
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
