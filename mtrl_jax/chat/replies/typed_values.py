"""Arguments that were written as bare text, given the types that their tool's schema asks for."""

from collections.abc import Mapping, Sequence
from typing import Any

from mtrl_jax.chat.replies.base import DECODER
from mtrl_jax.records import ToolSchema

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def typed_arguments(
    written: Mapping[str, str], name: str, tools: Sequence[ToolSchema]
) -> dict[str, Any]:
    """What fits none of its types is passed on, for the tool to refuse."""
    function = next((tool["function"] for tool in tools if tool["function"]["name"] == name), None)
    root = _at(function, "parameters")
    return {
        key: _value(text, _allowed_types(_at(root, "properties", key), root))
        for key, text in written.items()
    }


def _value(text: str, allowed: set[str]) -> Any:
    try:
        value = DECODER.decode(_PYTHON_WORDS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    is_text = "string" in allowed and not allowed & _TYPES[type(value)]
    # Strings are written without quotes, so quotes are a part of them.
    return text if is_text or isinstance(value, str) else value


def _allowed_types(schema: Any, root: Any) -> set[str]:
    """Through unions and references. A client's schema may be malformed, or circular."""
    allowed: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        if not isinstance(schema := pending.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        allowed.update(map(str, _listed(schema, "type")))
        for value in _listed(schema, "enum") + _listed(schema, "const"):
            allowed |= _TYPES.get(type(value), set())
        pending += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(schema, key)]
        pending += [_at(root, *str(path).split("/")[1:]) for path in _listed(schema, "$ref")]
    return allowed


def _listed(schema: Mapping[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return list(value) if isinstance(value, list | tuple) else [value]


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
