"""OpenAI-format messages in one canonical shape, whatever a client or a file wrote."""

import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from mtrl_jax.errors import UserError
from mtrl_jax.records import Message, ToolSchema, shared_length

INVALID_CALL = "invalid_tool_call"
"""The name given to a call that did not parse. Its arguments hold the text that was written."""
_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}


def tool_call(name: str, arguments: Mapping[str, Any], call_id: str = "") -> dict[str, Any]:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}


def invalid_call(written: str, advice: str = "") -> dict[str, Any]:
    """`advice` tells the policy its own syntax, where that is not JSON."""
    return tool_call(
        INVALID_CALL, {"text": written.strip()} | ({"advice": advice} if advice else {})
    )


def call_arguments(call: Mapping[str, Any]) -> dict[str, Any] | None:
    """A call's arguments, or None when they are not a JSON object."""
    try:
        arguments = json.loads(call["function"]["arguments"] or "{}")
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def reply_key(message: Message) -> Hashable:
    """What stays of a reply after a client has re-serialised it and dropped its reasoning."""
    calls = tuple(
        (call["function"]["name"], json.dumps(call_arguments(call), sort_keys=True))
        for call in message.get("tool_calls", ())
    )
    return message["content"].strip(), calls


def clean_messages(messages: Any, known: Sequence[Message] = ()) -> list[Message]:
    """Copies in which `content` is a string, and so are a tool call's `arguments`.

    Where `messages` start as the clean ones in `known` do, those stand for them.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError("messages should be a list with at least one message.")
    cleaned = list(known[: shared_length(known, messages)])
    for index, message in enumerate(messages[len(cleaned) :], len(cleaned)):
        try:
            cleaned.append(_clean_message(message))
        except UserError as error:
            raise UserError(f"messages[{index}]: {error}") from error
    return cleaned


def clean_tools(tools: Any) -> list[ToolSchema]:
    if not isinstance(tools, list | tuple | None):
        raise UserError("tools should be a list.")
    for index, tool in enumerate(tools or ()):
        if not _has_named_function(tool):
            raise UserError(
                f'tools[{index}] should be {{"type": "function", "function": {{...}}}}.'
            )
    return list(tools or ())


def _clean_message(message: Any) -> Message:
    if hasattr(message, "model_dump"):  # the OpenAI client's own objects
        message = message.model_dump()
    if not isinstance(message, Mapping) or str(message.get("role")) not in _ROLES:
        raise UserError("a message needs a role: system, user, assistant or tool.")
    cleaned: Message = {"role": _ROLES[message["role"]], "content": _text(message.get("content"))}
    for key in ("reasoning_content", "tool_call_id"):
        if message.get(key):
            cleaned[key] = str(message[key])
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple) or not all(map(_has_named_function, calls)):
            raise UserError("each of tool_calls needs a function with a name.")
        cleaned["tool_calls"] = [_clean_call(call) for call in calls]
    return cleaned


def _clean_call(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    cleaned = tool_call(call["function"]["name"], arguments, str(call.get("id") or ""))
    if isinstance(arguments, str):
        cleaned["function"]["arguments"] = arguments
    return cleaned


def _has_named_function(value: Any) -> bool:
    function = value.get("function") if isinstance(value, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _text(content: Any) -> str:
    if isinstance(content, str | None):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise UserError("content should be text, or a list of text parts.")
