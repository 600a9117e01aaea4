"""What is stored of a task's `data`, which may hold clients, keys and tables that tasks share."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from pydantic import BaseModel

from mtrl_jax.envs.values import to_json
from mtrl_jax.redaction import hide_secret_fields

MAX_CHARACTERS = 20_000
"""Of one value, as JSON."""
_DATA_MODULES = {
    *("builtins", "collections", "datetime", "decimal", "fractions", "pathlib", "uuid"),
    *("numpy", "pandas", "polars", "pyarrow", "jaxlib", "torch"),
}


class StoredData:
    """It converts each value once, however many tasks of one file share it."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Any, Any]] = {}

    def of(self, data: Mapping[str, Any]) -> dict[str, Any]:
        for value in data.values():
            if id(value) not in self._by_id:
                self._by_id[id(value)] = value, _bounded(value)  # which keeps the id in use
        return hide_secret_fields({str(name): self._by_id[id(v)][1] for name, v in data.items()})


def _bounded(value: Any) -> Any:
    plain = to_json(without_live_objects(value))
    if (size := len(json.dumps(plain))) > MAX_CHARACTERS:
        return f"<{type(value).__name__} of {size:,} characters, not stored>"
    return plain


def without_live_objects(value: Any) -> Any:
    """A client's attributes hold its key, and reading an iterator or a file would use it up."""
    if isinstance(value, Mapping):
        return {name: without_live_objects(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return list(map(without_live_objects, value))
    if is_dataclass(value) and not isinstance(value, type):
        return without_live_objects({f.name: getattr(value, f.name) for f in fields(value)})
    is_plain = type(value).__module__.partition(".")[0] in _DATA_MODULES
    is_plain = is_plain and not isinstance(value, Iterator) and not callable(value)
    if is_plain or isinstance(value, str | tuple | Enum | BaseModel):
        return value
    return f"<{type(value).__name__}, not stored>"
