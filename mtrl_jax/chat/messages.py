"""OpenAI-format messages in one canonical shape, whatever a client or a file wrote."""

import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from mtrl_jax.errors import UserError
from mtrl_jax.records import Message, ToolSchema, shared_length

INVALID_CALL = "invalid_tool_call"
"""The name given to a call that did not parse. Its arguments hold the text that was written."""
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool"}

_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")
_REASONING_LISTS = ("reasoning_details", "thinking_blocks")
"""OpenRouter and LiteLLM repeat the reasoning in these, in parts that may be encrypted."""
_REPLY_FIELDS = {"tool_calls", "function_call", "refusal", *_REASONING_FIELDS, *_REASONING_LISTS}
_COMMON_FIELDS = {"role", "content", "name", "tool_call_id"}
_METADATA = {"id", "index", "type", "status", "weight", "annotations", "parsed", "cache_control"}
_METADATA |= {"metadata", "provider_specific_fields", "extra_content"}
"""What clients and providers note about a message. None of it is text for the model."""

# The types of content parts, and the keys that hold their text.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_TEXT_PARTS |= {"summary_text": "text"}
_REASONING_PARTS = (
    "thinking",
    "reasoning",
    "reasoning_text",
    "reasoning.text",
    "reasoning.summary",
)
_KEYS_OF_REASONING = ("thinking", "reasoning", "text", "summary")
_ENCRYPTED_PARTS = ("redacted_thinking", "reasoning.encrypted")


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

    A field's other usual names become ours, and a field that would be lost is refused.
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


def clean_reply(reply: Mapping[str, Any]) -> Message:
    """An endpoint's reply. Its provider may add any field, which the user cannot take out."""
    known = {key: value for key, value in reply.items() if key in _REPLY_FIELDS | {"content"}}
    return _clean_message(known | {"role": "assistant"})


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
    role = _ROLES[message["role"]]
    given = {key: value for key, value in message.items() if not _is_empty(value)}
    allowed = _COMMON_FIELDS | _METADATA | (_REPLY_FIELDS if role == "assistant" else set())
    if unknown := [key for key in given if key not in allowed]:
        raise UserError(
            f"the model cannot be shown the field '{str(unknown[0])[:80]}' of this {role} message. "
            "Put its text in content, or leave it out."
        )
    content, reasoning = _texts(given.get("content", ""), "content")
    if reasoning and role != "assistant":
        raise UserError(f"a {role} message cannot hold a content part with reasoning.")
    refusal, _ = _texts(given.get("refusal", ""), "refusal")
    optional = {
        "reasoning_content": _joined([reasoning, *_reasonings(given)]),
        "tool_call_id": str(given.get("tool_call_id", "")),
        "tool_calls": _calls(given),
        # A result's name repeats that of its call.
        "name": "" if role == "tool" else str(given.get("name", "")),
    }
    cleaned: Message = {"role": role, "content": _joined([content, refusal])}
    return cleaned | {key: value for key, value in optional.items() if value}


def _is_empty(value: Any) -> bool:
    """Clients write out the fields that they do not use, as does Mistral with `prefix: false`."""
    return isinstance(value, str | list | tuple | dict | bool | None) and not value


def _reasonings(message: Mapping[str, Any]) -> list[str]:
    if fields := [key for key in _REASONING_FIELDS if key in message]:
        return ["".join(_texts(message[key], key)) for key in fields]
    reasonings = []
    for key in _REASONING_LISTS:
        parts = message.get(key, [])
        if isinstance(parts, list):  # the rest are signatures, which only their provider can read
            parts = [
                p for p in parts if not isinstance(p, Mapping) or p.keys() & _KEYS_OF_REASONING
            ]
        reasonings.append("".join(_texts(parts, key)))
    return reasonings


def _joined(texts: Sequence[str]) -> str:
    """Some servers send one text under two names."""
    return "\n".join(dict.fromkeys(filter(None, texts)))


def _calls(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list | tuple) or not all(map(_has_named_function, calls)):
        raise UserError("each of tool_calls needs a function with a name.")
    if "function_call" in message:
        call = {"function": message["function_call"]}
        if not _has_named_function(call):
            raise UserError("function_call needs a name.")
        if all(call["function"] != listed["function"] for listed in calls):
            calls = [*calls, call]
    return [_clean_call(call) for call in calls]


def _clean_call(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or call["function"].get("parameters") or {}
    cleaned = tool_call(call["function"]["name"], arguments, str(call.get("id") or ""))
    if isinstance(arguments, str):
        cleaned["function"]["arguments"] = arguments
    return cleaned


def _has_named_function(value: Any) -> bool:
    function = value.get("function") if isinstance(value, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _texts(value: Any, field: str) -> tuple[str, str]:
    """The text and the reasoning in a string, or in a list of content parts."""
    if isinstance(value, str):
        return value, ""
    if not isinstance(value, list | tuple):
        raise UserError(f"{field} should be text, or a list of text parts.")
    text = reasoning = ""
    for part in value:
        part = part if isinstance(part, Mapping) else {"text": part}
        kind = str(part.get("type") or "text")
        if kind in _TEXT_PARTS and isinstance(part.get(_TEXT_PARTS[kind]), str):
            text += part[_TEXT_PARTS[kind]]
        elif kind in _REASONING_PARTS:
            for key in _KEYS_OF_REASONING:  # each may hold a list of text parts again
                reasoning += "".join(_texts(part.get(key) or "", field))
        elif kind not in _ENCRYPTED_PARTS:
            raise UserError(
                f"{field} should be text, or a list of text parts, but a part of type "
                f"'{kind[:80]}' holds no text."
            )
    return text, reasoning
