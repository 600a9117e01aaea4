"""Read-only tools that answer from stored data: a task table, or a recording of live tools."""

import json
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mtrl_jax.envs.calling import call
from mtrl_jax.envs.outages import is_outage
from mtrl_jax.envs.tables import column_key
from mtrl_jax.envs.tools import Tool, as_tool
from mtrl_jax.envs.values import canonical, parse_cell, spelling, to_json
from mtrl_jax.errors import UserError, message_of
from mtrl_jax.io.files import read_json_lines, read_json_object
from mtrl_jax.redaction import hide_credentials

RECORDING_VERSION = 1
Row = Mapping[str, str]
_recording_lock = threading.Lock()


@dataclass(frozen=True)
class Lookup:
    """One entry of `replay.json`: the columns to match, and the columns to return."""

    key: Sequence[str]
    returns: Sequence[str]

    def key_of(self, values: Mapping[str, Any]) -> Hashable:
        """None when any part is blank: a blank key matches nothing."""
        by_key = {column_key(name): value for name, value in values.items()}
        cells = (values.get(column, by_key.get(column_key(column))) for column in self.key)
        parts = tuple(canonical(cell, fold_case=False) for cell in cells)
        return None if None in parts else parts


def read_lookups(path: Path) -> dict[str, Lookup]:
    entries = read_json_object(path).get("tools")
    shape = '{"tools": {NAME: {"key": [columns], "returns": [columns]}}}'
    if not isinstance(entries, dict):
        raise UserError(f"{path} should hold {shape}.")
    for name, entry in entries.items():
        for part in ("key", "returns"):
            columns = entry.get(part) if isinstance(entry, dict) else None
            if not isinstance(columns, list) or not all(isinstance(c, str) for c in columns):
                raise UserError(f"{path}: '{name}' has no list of columns under '{part}'.")
    return {name: Lookup(entry["key"], entry["returns"]) for name, entry in entries.items()}


class TableReplay:
    def __init__(self, lookups: Mapping[str, Lookup], rows: Sequence[Row]) -> None:
        self.lookups = lookups
        self._index: dict[str, dict[Hashable, Row]] = defaultdict(dict)
        # Parsed, the versions 3.1 and 3.10 would be one number.
        self._text_columns = {
            column
            for column in {column for lookup in lookups.values() for column in lookup.returns}
            if len({canonical(row[column], False) for row in rows})
            < len({spelling(row[column]) for row in rows})
        }
        for name, lookup in lookups.items():
            for row in rows:
                self._index[name].setdefault(lookup.key_of(row), row)

    def answer(self, own_row: Row, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        lookup = self.lookups[name]
        if (key := lookup.key_of(arguments)) is None:
            raise ValueError(f"{name} needs a value for: {', '.join(lookup.key)}.")
        # Where keys repeat, the episode's own task is the one that was meant.
        row = own_row if lookup.key_of(own_row) == key else self._index[name].get(key)
        if row is None:
            raise ValueError("No record matches these arguments.")
        return {
            column: row[column].strip() if column in self._text_columns else parse_cell(row[column])
            for column in lookup.returns
        }


def record_tools(tools: Sequence[Tool | Callable[..., Any]], path: str | Path) -> list[Tool]:
    """The same live tools, adding each call and its outcome to a JSON Lines file."""

    path = Path(path).expanduser().absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error

    def write(tool: Tool, arguments: dict[str, Any], outcome: dict[str, Any]) -> None:
        entry = {"format_version": RECORDING_VERSION, "tool": tool.name, "arguments": arguments}
        with _recording_lock, Path(path).open("a", encoding="utf-8") as file:
            file.write(hide_credentials(json.dumps(entry | outcome)) + "\n")

    async def run(tool: Tool, arguments: dict[str, Any]) -> Any:
        try:
            output = await call(tool.run, arguments)
        except Exception as error:
            if not is_outage(error):
                write(tool, arguments, {"error": message_of(error)})
            raise
        output = to_json(output)  # an iterator can be read only once
        write(tool, arguments, {"output": output})
        return output

    return [replace(tool, run=partial(run, tool)) for tool in map(as_tool, tools)]


def replay_tools(tools: Sequence[Tool | Callable[..., Any]], path: str | Path) -> list[Tool]:
    """Tools with the same schemas that answer from `record_tools`' file, and never run live."""
    recorded: dict[Hashable, dict[str, Any]] = {}
    for line, entry in read_json_lines(Path(path).expanduser()):
        if not isinstance(entry, dict) or not entry.keys() >= {"tool", "arguments"}:
            raise UserError(f"{path}, line {line}: not a recorded tool call.")
        if entry.get("format_version") != RECORDING_VERSION:
            raise UserError(f"{path}, line {line}: this format_version needs a newer mtrl_jax.")
        recorded.setdefault(canonical([entry["tool"], entry["arguments"]], False), entry)

    def run(name: str, arguments: dict[str, Any]) -> Any:
        as_recorded = json.loads(hide_credentials(json.dumps(arguments)))
        entry = recorded.get(canonical([name, as_recorded], False))
        if entry is None or "error" in entry:
            raise ValueError(entry["error"] if entry else "No record matches these arguments.")
        return entry.get("output")

    return [
        replace(tool, run=partial(run, tool.name), is_destructive=False)
        for tool in map(as_tool, tools)
    ]
