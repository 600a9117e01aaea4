"""Python's values and a table's text as JSON, and comparing them by value."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from decimal import Context, Decimal
from typing import Any

from pydantic_core import to_jsonable_python

DIGITS = 12
"""Numbers that agree to this many are equal, so that 3 * 1.1 is 3.3. Four decimals always count."""
# A leading zero marks an identifier: the ZIP code 02134 is not the number 2134.
_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]{0,99})(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,3})?", re.I)
_GROUPED = {
    point: re.compile(
        rf"([+-]?(?:0|[1-9]\d{{0,29}}|[1-9]\d?\d?(?:[{mark} '\xa0\u202f]\d\d\d){{1,9}}))"
        rf"(?:[{point}](\d{{1,30}}))?",
        re.ASCII,
    )
    for point, mark in (".,", ",.")
}
_MIDNIGHT = re.compile(r"(?<=^\d{4}-\d\d-\d\d)[ T]00:00(:00)?$")
_MAX_LITERAL = 100_000


def to_json(value: Any) -> Any:
    """`value` in JSON's own types, whole. NaN becomes null, and infinity a word."""
    return to_jsonable_python(_ordered(value), inf_nan_mode="null", fallback=_unwrapped)


def read_number(text: str, point: str) -> str | None:
    """A spreadsheet's number, such as 1.234,5, spelled as in JSON. `point` is "." or ","."""
    if not (found := _GROUPED[point].fullmatch(text.strip())):
        return None
    return ".".join(filter(None, (re.sub(r"[^0-9-]", "", found[1]), found[2])))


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
        if number := _spelled_number(value.strip()):
            return "number", _rounded(Decimal(number))
        value = parse_cell(value)
    if isinstance(value, str):
        # Spreadsheets and pandas add a time to a date, and no-break spaces look like any other.
        text = _MIDNIGHT.sub("", value.replace("\xa0", " ").strip())
        return text.casefold() if fold_case else text
    if isinstance(value, Mapping):
        return frozenset((str(key), canonical(item, fold_case)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return "list", tuple(canonical(item, fold_case) for item in value)
    if isinstance(value := to_json(value), bool):
        return "boolean", value
    if isinstance(value, int | float):
        return "number", _rounded(Decimal(str(value)))
    return None if value is None else canonical(value, fold_case)


def spelling(value: Any) -> Hashable:
    """Like `canonical`, but text is only trimmed: "3.10" is not "3.1", and "CO" is not "Co"."""
    if isinstance(value, str):
        parsed = parse_cell(value)
        if isinstance(parsed, str) or type(parsed) in (int, float):
            return value.replace("\xa0", " ").strip()
        return spelling(parsed)
    if isinstance(value, Mapping):
        return frozenset((str(key), spelling(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(spelling, value))
    if not isinstance(value, Decimal):
        value = to_json(value)
    if isinstance(value, float | Decimal):
        return f"{_rounded(Decimal(str(value))).normalize():f}"
    if isinstance(value, bool | int):
        return json.dumps(value)
    return None if value is None else spelling(value)


def matches(answer: Any, label: Any, key: Callable[[Any], Hashable] = canonical) -> bool:
    """A label that is a set takes its items in any order."""
    if isinstance(label, set | frozenset) and isinstance(answer, list):
        return set(map(key, answer)) == set(map(key, label))
    return key(answer) == key(label)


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


def _spelled_number(text: str) -> str | None:
    """None for 1,234 too, which is two numbers in two countries."""
    if _NUMBER.fullmatch(text):
        return text
    readings = {read_number(text, point) for point in _GROUPED} - {None}
    return readings.pop() if len(readings) == 1 else None


def _rounded(number: Decimal) -> Decimal:
    return Context(prec=max(DIGITS, number.adjusted() + 5)).plus(number)


def _ordered(value: Any) -> Any:
    """What pydantic would write differently in each process, or refuse, or strip of its names."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, float) and math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict) and len(set(map(str, value))) < len(value):  # as 1 and "1"
        value = list(value.items())
    if isinstance(value, dict):
        return {key: _ordered(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(_ordered, value))
        return items if isinstance(value, list | tuple) else sorted(items, key=str)
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    return None if type(value).__name__ in ("NaTType", "NAType") else value


def _unwrapped(value: Any) -> Any:
    """The types that pydantic does not know, by what they can do, so that none is imported."""
    if hasattr(value, "reset_index") and hasattr(value, "columns"):  # a pandas DataFrame
        is_row_number = value.index.names == [None] and value.index.dtype.kind == "i"
        value = value.reset_index(drop=is_row_number, allow_duplicates=True)
        is_unique = value.columns.is_unique
        value = value.to_dict("records") if is_unique else [list(value), *value.to_numpy().tolist()]
    elif hasattr(value, "reset_index") and not value.index.is_unique:  # a Series
        value = list(value.items())
    elif hasattr(value, "keys") and hasattr(value, "__getitem__"):
        names = list(value.keys())
        # An SQL join's row may have two columns of one name.
        value = (
            dict(value) if len(set(names)) == len(names) else list(zip(names, value, strict=True))
        )
    elif getattr(value, "dtype", None) in ("float32", "float16") and hasattr(value, "astype"):
        value = value.astype(str).astype(float).tolist()  # 3.3, not 3.299999952316284
    elif method := next((m for m in ("tolist", "to_dicts", "to_pylist") if hasattr(value, m)), ""):
        value = getattr(value, method)()
    elif isinstance(value, Iterable):
        value = list(value)
    elif " at 0x" in str(value) and hasattr(value, "__dict__"):
        value = {name: item for name, item in vars(value).items() if not name.startswith("_")}
    else:
        value = str(value)
    return _ordered(value)


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)
