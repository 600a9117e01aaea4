"""Comparing a table's text with a model's JSON by value."""

import ast
import json
import math
import re
import warnings
from collections.abc import Hashable, Mapping
from decimal import Decimal
from typing import Any

# A leading zero marks an identifier: the ZIP code 02134 is not the number 2134.
_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]{0,99})(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,3})?", re.I)
_MAX_LITERAL = 100_000


def parse_cell(text: str) -> Any:
    """The JSON value that a cell spells. `None` and `NA` stay text; a blank cell is null."""
    trimmed = text.strip()
    if trimmed.casefold() in ("true", "false"):
        return trimmed.casefold() == "true"
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?", trimmed):
        return json.loads(trimmed)
    if trimmed[:1] in ("[", "{") and len(trimmed) < _MAX_LITERAL:
        for parse in (json.loads, _python_literal):
            try:
                return parse(trimmed)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return text if trimmed else None


def canonical(value: Any, fold_case: bool = True) -> Hashable:
    """Equal for equal values: True and "true", 4 and "4.0", null and "", a list and its text."""
    if isinstance(value, str):
        if _NUMBER.fullmatch(value.strip()):
            return "number", Decimal(value.strip())
        value = parse_cell(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, bool):
        return "boolean", value
    if isinstance(value, int | float):
        return "number", Decimal(str(value))
    if isinstance(value, Mapping):
        return frozenset((str(key), canonical(item, fold_case)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return "list", tuple(canonical(item, fold_case) for item in value)
    if hasattr(value, "tolist"):  # NumPy
        return canonical(value.tolist(), fold_case)
    return str(value).strip().casefold() if fold_case else str(value).strip()


def as_schema_type(value: Any, schema: Mapping[str, Any]) -> Any:
    """A cell as the type that a JSON schema asks for, where it can be read as one."""
    kind = schema.get("type")
    if not isinstance(value, str) or kind == "string":
        return value
    if kind in ("integer", "number") and re.fullmatch(r"\s*0+[0-9]{1,18}\s*", value):
        return int(value)
    parsed = parse_cell(value)
    if kind == "integer" and isinstance(parsed, float) and parsed.is_integer():
        return int(parsed)
    if kind == "array" and not isinstance(parsed, list):
        return [item.strip() for item in value.split(",") if item.strip()]
    return parsed


def to_json(value: Any) -> Any:
    """`value` in JSON's own types: NumPy scalars unwrapped, NaN as null, the rest as text."""
    if hasattr(value, "model_dump"):
        value = value.model_dump(mode="json")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    elif hasattr(value, "__dataclass_fields__"):
        value = {name: getattr(value, name) for name in value.__dataclass_fields__}
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)
