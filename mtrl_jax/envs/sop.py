"""An SOP folder, in SOP-Bench's layout, as an environment."""

import json
import logging
import random
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mtrl_jax.envs.environment import Environment, World
from mtrl_jax.envs.labels import must_be_spelled
from mtrl_jax.envs.replay import Lookup, Row, TableReplay, read_lookups
from mtrl_jax.envs.sop_labels import blank_findings, read_labels, refuse_stray_rows
from mtrl_jax.envs.tables import column_key, encoding_findings, read_header, read_table
from mtrl_jax.envs.tools import Tool
from mtrl_jax.envs.values import parse_cell
from mtrl_jax.errors import UserError, describe, suggest
from mtrl_jax.io.files import read_json, read_json_object, read_text
from mtrl_jax.io.user_code import import_file
from mtrl_jax.records import Finding, Task, ToolCall

TABLES = ("test_set_with_outputs.csv", "tasks.csv")
UNLABELLED_TABLE = "test_set_without_outputs.csv"
NO_TRAINING_NOTICE = "facilitate training AI models"
MIN_DISTINCT_IDS = 20

Backend = Callable[[Task], Callable[[str, dict[str, Any]], Any]]
"""Gives one episode's `(tool name, arguments) -> output`."""


def load_sop(
    folder: Path, replay_file: str | None = None, tool_order: Sequence[str] = ()
) -> Environment:
    procedure = read_text(folder / "sop.txt")
    declared = _read_toolspecs(folder / "toolspecs.json")
    inputs, outputs, may_be_blank = _read_columns(folder / "metadata.json")
    replay_path = Path(replay_file) if replay_file else folder / "replay.json"
    has_code = not replay_file and (folder / "tools.py").exists()
    replays = bool(replay_file) or (not has_code and replay_path.exists())
    lookups = read_lookups(replay_path) if replays else {}

    table = next((folder / name for name in TABLES if (folder / name).exists()), folder / TABLES[0])
    needed = dict.fromkeys(inputs + outputs, folder / "metadata.json")
    needed |= {
        c: replay_path for lookup in lookups.values() for c in (*lookup.key, *lookup.returns)
    }
    known = [*needed, *(name for tool in declared for name in tool.parameters["properties"])]
    by_line = read_table(table, known)
    rows = [_with_spellings(row, known) for row in by_line.values()]
    if missing := [column for column in needed if column not in rows[0]]:
        raise UserError(
            f"{table} has no column '{missing[0]}', which {needed[missing[0]]} names. "
            + suggest(missing[0], rows[0])
        )
    findings = licence_findings(folder)
    findings += encoding_findings(folder / "sop.txt") + encoding_findings(table)
    if not procedure.strip():
        message = f"{folder / 'sop.txt'} is empty, so the policy is given no procedure. Write one."
        findings.append(Finding("warning", "empty_procedure", message))
    if not inputs:
        inputs, guessed = _guess_inputs(folder, list(by_line[min(by_line)]), outputs, declared)
        findings.append(guessed)
    if both := [column for column in inputs if column in outputs]:
        inputs = [column for column in inputs if column not in both]
        message = (
            f"{folder / 'metadata.json'} lists {', '.join(both)} as both input and output. "
            "Prompts leave them out; remove them from input_columns."
        )
        findings.append(Finding("warning", "label_in_prompt", message))
    required = [column for column in outputs if column not in may_be_blank]
    numbered = dict(zip(by_line, rows, strict=True))
    refuse_stray_rows(table, numbered, inputs, outputs, required)
    findings += blank_findings(table, numbered, required)
    labels = {column: read_labels(table, numbered, column) for column in outputs}

    backend = _code_backend(folder / "tools.py") if has_code else _replay_backend(lookups, rows)
    tools = [tool for tool in declared if has_code or tool.name in lookups]
    if missing := [tool.name for tool in declared if tool not in tools]:
        fix = f"Map them in {replay_path}, or add tools.py."
        message = f"Declared but not implemented, so not offered: {', '.join(missing)}. {fix}"
        findings.append(Finding("warning" if tools else "error", "tool_missing", message))

    findings += _undeclared_keys(tools, lookups, replay_path)

    class SopWorld(World):
        def tools(self) -> list[Tool]:
            answer = backend(self.task)
            return [replace(tool, run=partial(answer, tool.name)) for tool in tools]

    return Environment(
        _tasks(rows, inputs, labels),
        instructions=procedure,
        world=SopWorld,
        policies={"labelled": partial(_follow_row, _in_order(tools, tool_order), lookups)},
        findings=findings,
        input_columns=inputs,
    )


def _undeclared_keys(
    tools: Sequence[Tool], lookups: Mapping[str, Lookup], path: Path
) -> list[Finding]:
    return [
        Finding(
            "warning",
            "tool_failing",
            f"{path} finds the result of {tool.name} by '{column}', which toolspecs.json does not "
            "declare for it. A policy that follows the schema gets only errors. Name them alike.",
        )
        for tool in tools
        for column in (lookups[tool.name].key if lookups else ())
        if column_key(column) not in map(column_key, tool.parameters["properties"])
    ]


def _with_spellings(row: Row, names: Sequence[str]) -> dict[str, str]:
    """Metadata, replay maps and tools may each spell a column their own way."""
    by_key = {column_key(name): cell for name, cell in row.items()}
    return {name: by_key[column_key(name)] for name in names if column_key(name) in by_key} | dict(
        row
    )


def _tasks(
    rows: Sequence[Row], inputs: Sequence[str], labels: Mapping[str, Sequence[str]]
) -> list[Task]:
    # An id names few rows; `region_id` with five values would leave nothing to split.
    ids = [
        column
        for column in inputs
        if re.search(r"(?i:(^|[\s_-])id)$|[a-z]I[dD]$", column)
        and len({row[column] for row in rows}) >= min(len(rows) / 2, MIN_DISTINCT_IDS)
    ]
    return [
        Task(
            prompt="\n".join(f"{column}: {row[column].strip()}" for column in inputs),
            labels={column: cells[index] for column, cells in labels.items()},
            data=row,
            id=row[ids[0]].strip() if ids else "",
        )
        for index, row in enumerate(rows)
    ]


def _follow_row(
    tools: Sequence[Tool], lookups: Mapping[str, Lookup], task: Task, rng: random.Random
) -> Generator[ToolCall, Any, dict[str, Any]]:
    """Demonstrates a labelled row: each tool whose key is not blank, then the labels."""
    for tool in tools:
        arguments, required = tool.arguments_from(task.data), tool.parameters.get("required", ())
        key = lookups[tool.name].key if lookups else [n for n in required if n in task.data]
        if all(task.data[column].strip() for column in key):
            needed = set(map(column_key, (*required, *key)))
            wanted = {name: v for name, v in arguments.items() if column_key(name) in needed}
            declared = set(map(column_key, arguments))
            undeclared = {name: task.data[name] for name in key if column_key(name) not in declared}
            yield ToolCall(tool.name, (wanted or arguments) | undeclared)
    return {
        name: label if must_be_spelled(task, name) else parse_cell(label)
        for name, label in task.labels.items()
    }


def _in_order(tools: Sequence[Tool], order: Sequence[str]) -> Sequence[Tool]:
    by_name = {tool.name: tool for tool in tools}
    if unknown := [name for name in order if name not in by_name]:
        raise UserError(
            f"warm_start_tool_order: no tool is named '{unknown[0]}'. "
            + suggest(unknown[0], by_name)
        )
    return [by_name[name] for name in order] or tools


def _replay_backend(lookups: Mapping[str, Lookup], rows: Sequence[Row]) -> Backend:
    replay = TableReplay(lookups, rows)
    return lambda task: partial(replay.answer, task.data)


def _code_backend(path: Path) -> Backend:
    module = import_file(path)
    # These files print on every call, which would bury the progress display.
    vars(module).setdefault("print", lambda *words, **_: logging.getLogger(__name__).debug(words))
    managers = sorted(
        name
        for name, value in vars(module).items()
        if isinstance(value, type) and name.endswith("Manager") and not name.startswith("_")
    )
    if not managers:
        raise UserError(f"{path} defines no class whose name ends in 'Manager'.")
    manager = getattr(module, managers[0])
    try:
        manager().process_tool_call  # noqa: B018
    except Exception as error:
        raise UserError(f"{path}: cannot use {managers[0]}(): {describe(error)}") from error
    return lambda task: manager().process_tool_call


def _read_toolspecs(path: Path) -> list[Tool]:
    entries = read_json(path)
    entries = entries.get("tools") if isinstance(entries, dict) else entries
    if not isinstance(entries, list):
        raise UserError(f"{path} should hold a list of tools.")
    tools = {}
    for number, entry in enumerate(entries, 1):
        try:
            spec = entry.get("toolSpec") or entry.get("function") or entry
            schema = spec.get("parameters") or spec.get("inputSchema") or {}
            schema = schema.get("json", schema)
            schema = {"type": "object"} | (
                json.loads(schema) if isinstance(schema, str) else schema
            )
            schema["properties"] = {n: dict(p) for n, p in schema.get("properties", {}).items()}
            name = spec["name"].strip()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path}, tool {number}: expected a Bedrock toolSpec or an OpenAI function, "
                "with a name and a JSON schema."
            ) from error
        tools[name] = Tool(name, spec.get("description") or "", schema, run=dict)
    return list(tools.values())


def _read_columns(path: Path) -> tuple[list[str], list[str], list[str]]:
    metadata = read_json_object(path)
    lists = {k: metadata.get(k) or [] for k in ("input_columns", "output_columns", "may_be_blank")}
    inputs, outputs, may_be_blank = lists.values()
    for key, columns in lists.items():
        if not isinstance(columns, list) or not all(isinstance(name, str) for name in columns):
            raise UserError(f"{path}: {key} should be a list of column names.")
    if not outputs:
        raise UserError(f"{path} needs output_columns: the columns that hold the right answer.")
    spellings = {column_key(name): name for name in outputs}
    inputs = [spellings.get(column_key(name), name) for name in inputs]
    may_be_blank = [spellings.get(column_key(name), name) for name in may_be_blank]
    return inputs, outputs, may_be_blank


def _guess_inputs(
    folder: Path, columns: list[str], outputs: list[str], tools: Sequence[Tool]
) -> tuple[list[str], Finding]:
    # Every other column includes what the tools return, and so leaves them nothing to do.
    source, is_leak = "every column but the outputs", bool(tools)
    if (folder / UNLABELLED_TABLE).exists():
        header = read_header(folder / UNLABELLED_TABLE, columns)
        columns, source = [name for name in header if name in columns], UNLABELLED_TABLE
        is_leak = False
    inputs = [name for name in columns if name not in outputs]
    message = (
        f"{folder / 'metadata.json'} has no input_columns, so prompts show {source}: "
        f"{', '.join(inputs)}. List the inputs there, to keep tools' results out of the prompt."
    )
    return inputs, Finding("error" if is_leak else "warning", "inputs_guessed", message)


def licence_findings(folder: Path) -> list[Finding]:
    return [
        Finding(
            "warning",
            "training_restricted",
            f"{path} asks that this data not be used to train AI models. Evaluate on it only, "
            "or set has_training_permission=true if you have the owners' permission.",
        )
        for path in sorted(folder.iterdir())
        if path.is_file() and re.fullmatch(r"(?i)licen[sc]e(\.md|\.txt)?", path.name)
        if NO_TRAINING_NOTICE.casefold() in " ".join(read_text(path).casefold().split())
    ]
