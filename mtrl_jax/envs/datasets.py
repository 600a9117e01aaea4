"""A file of prompts as tasks."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from mtrl_jax.chat.messages import clean_messages
from mtrl_jax.envs.tables import Table, column_key, read_table
from mtrl_jax.envs.values import parse_cell
from mtrl_jax.errors import UserError
from mtrl_jax.io.files import read_text
from mtrl_jax.records import Message, Task

OWN_NAMES = ("prompt", "messages")
USUAL_NAMES = {"question", "problem", "instruction", "query", "input", "text", "task", "prompts"}
CONTEXT_NAMES = {"system", "systemprompt", "context", "passage", "choices", "options"}
ANSWER_NAMES = {"answer", "solution", "response", "output", "completion", "label", "target"}


def read_prompts(path: Path) -> list[Task]:
    """A row's columns are its task's `data`."""
    table = _read_lines(path) or read_table(path, OWN_NAMES)
    column, tasks = _prompt_column(path, table), []
    for number, row in table.items():
        try:
            if not (prompt := row.get(column, "")).strip():
                raise UserError("is empty. Fill it in or delete the row.")
            messages = _as_messages(prompt)
            if column == "messages" and not messages:
                raise UserError("should be a list of messages, each with a role and content.")
            while messages and messages[-1]["role"] not in ("user", "system"):
                # The reply that the row holds is the answer, which the policy must not see.
                messages.pop()
                prompt = json.dumps(messages, ensure_ascii=False)
                if not messages:
                    raise UserError("has no user's message.")
        except UserError as error:
            raise UserError(f"{path}, row {number}: '{column}' {error}") from error
        tasks.append(Task(prompt, data=row, messages=tuple(messages)))
    return tasks


def _read_lines(path: Path) -> Table:
    """A .txt file has a prompt on each line, unless a spreadsheet saved it with a header."""
    lines = read_text(path).split("\n") if path.suffix.lower() == ".txt" else []
    rows = {number: {"prompt": line} for number, line in enumerate(lines, 1) if line.strip()}
    first = rows[min(rows)]["prompt"] if rows else ""
    names = [column_key(name) for name in re.split(r"[\t,;|]", first.replace('"', ""))]
    is_header = bool({*OWN_NAMES, *USUAL_NAMES}.intersection(names))
    if is_header and len(names) == 1:
        del rows[min(rows)]
    return {} if "\t" in first or (is_header and len(names) > 1) else rows


def _prompt_column(path: Path, table: Table) -> str:
    """Another column than `prompt` or `messages` is taken only where no other could be meant."""
    columns = list(dict.fromkeys(name for row in table.values() for name in row))
    if own := [name for name in OWN_NAMES if name in columns]:
        return own[0]
    first, usual = columns[0], [name for name in columns if column_key(name) in USUAL_NAMES]
    if not re.fullmatch(r"[\w.()-]+( [\w.()-]+){0,2}(?<!\.)", first):
        raise UserError(
            f"{path} seems to have no header: it begins with {first[:60]!r}. "
            "Add a first line that names the column of prompts 'prompt'."
        )
    texts = [
        name for name in columns if any(" " in r.get(name, "").strip() for r in table.values())
    ]
    others = [name for name in texts if column_key(name) not in ANSWER_NAMES]
    if CONTEXT_NAMES.intersection(map(column_key, columns)):
        usual = columns  # the prompt would be asked without it
    if len(usual) == 1 and (usual == [first] or first not in others):
        return usual[0]
    if not usual and (len(columns) == 1 or others == [first]):
        return first
    raise UserError(
        f"{path} has the columns {', '.join(columns)}. Put all that the policy should read in "
        "one that is named 'prompt'."
    )


def _as_messages(cell: str) -> list[Message]:
    """None for a prompt that is text, or JSON for the user's own agent."""
    if not re.match(r"""\s*\[\s*\{.*["']role["']""", cell, re.S):
        return []
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        value = parse_cell(cell)
    is_chat = isinstance(value, Sequence) and all(
        isinstance(item, dict) and {"role", "content"} <= item.keys() for item in value[:1]
    )
    return clean_messages(value) if is_chat else []
