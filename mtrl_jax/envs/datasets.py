"""A file of prompts as tasks."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mtrl_jax.algorithms.seeds import derive_seed
from mtrl_jax.chat.messages import clean_messages
from mtrl_jax.envs.tables import Table, cell_text, column_key, read_table
from mtrl_jax.envs.values import parse_cell
from mtrl_jax.errors import UserError
from mtrl_jax.io.files import read_text
from mtrl_jax.records import Finding, Message, Task

OWN_NAMES = ("prompt", "messages")
USUAL_NAMES = {"question", "problem", "instruction", "query", "input", "text", "task", "prompts"}
CONTEXT_NAMES = {"system", "systemprompt", "context", "passage", "choices", "options"}
PROMPT_PARTS = {"system", "systemprompt", "tools"}
ANSWER_NAMES = {"answer", "solution", "response", "output", "completion", "label", "target"}


def read_prompts(path: Path) -> list[Task]:
    """A row's columns are its task's `data`."""
    table = _read_lines(path) or read_table(path, OWN_NAMES)
    column, tasks = _prompt_column(path, table), []
    for number, row in table.items():
        try:
            tasks.append(_task(row, column))
        except UserError as error:
            raise UserError(f"{path}, row {number}: '{column}' {error}") from error
    return tasks


def unread_column_findings(path: Path, tasks: Sequence[Task]) -> list[Finding]:
    """Such a column may be meant for the policy, or may be data for the reward."""
    filled = {name for task in tasks for name, cell in task.data.items() if cell}
    if not (unread := sorted(name for name in filled if column_key(name) in PROMPT_PARTS)):
        return []
    message = (
        f"The policy does not read the column '{unread[0]}' of {path}, which is only the task's "
        "`data`. Put a system message in the prompt's messages, and have an agent offer the tools."
    )
    return [Finding("warning", "unread_column", message)]


def _task(row: dict[str, Any], column: str) -> Task:
    prompt = cell_text(row.get(column))
    if not prompt.strip():
        raise UserError("is empty. Fill it in or delete the row.")
    messages = _as_messages(prompt)
    if not messages:
        if column == "messages":
            raise UserError("should be a list of messages, each with a role and content.")
        return Task(prompt, data=row)

    if messages[-1]["role"] == "assistant":
        # The reply that the row holds is the answer, which the policy must not see.
        messages = _without_trailing(messages, "assistant")
        prompt = json.dumps(messages, ensure_ascii=False)
    request = _without_trailing(messages, "assistant", "tool")
    if not request:
        raise UserError("has no user's message.")
    task_id = ""
    if request != messages:
        # Later steps of one request show the earlier steps' answers, so all share a split.
        task_id = f"{derive_seed(json.dumps(request, ensure_ascii=False)):x}"
    return Task(prompt, data=row, id=task_id, messages=tuple(messages))


def _without_trailing(messages: list[Message], *roles: str) -> list[Message]:
    kept = list(messages)
    while kept and kept[-1]["role"] in roles:
        kept.pop()
    return kept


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
    if named := [name for name in OWN_NAMES if name in columns]:
        return named[0]
    first, usual = columns[0], [name for name in columns if column_key(name) in USUAL_NAMES]
    if not re.fullmatch(r"[\w.()-]+( [\w.()-]+){0,2}(?<!\.)", first):
        raise UserError(
            f"{path} seems to have no header: it begins with {first[:60]!r}. "
            "Add a first line that names the column of prompts 'prompt'."
        )
    texts = [
        name
        for name in columns
        if any(" " in cell_text(row.get(name)).strip() for row in table.values())
    ]
    others = [name for name in texts if column_key(name) not in ANSWER_NAMES]
    if CONTEXT_NAMES.intersection(map(column_key, columns)):
        usual = columns  # the prompt would be asked without it
    if len(usual) == 1 and (usual == [first] or first not in others):
        return usual[0]
    is_alone = len(columns) == 1 and column_key(first) not in ANSWER_NAMES
    if not usual and (is_alone or others == [first]):
        return first
    raise UserError(
        f"{path} has the columns {', '.join(columns)}. Put all that the policy should read in "
        "one that is named 'prompt'."
    )


def _as_messages(cell: str) -> list[Message]:
    """Empty for a prompt that is text, or JSON for the user's own agent."""
    if not re.match(r"""[\s\[]*\{.*["'](role|from)["']""", cell, re.S):
        return []
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        value = parse_cell(cell)  # as pandas writes a list into a CSV file
    if isinstance(value, str):
        if re.fullmatch(r"""\s*\[[\s\[]*\{\s*["'](role|content)["'].*\]\s*""", cell, re.S):
            raise UserError("looks like a list of messages, but is not valid JSON.")
        return []
    if isinstance(value, dict):
        is_message = value.get("role") == "user" and "content" in value
        return clean_messages([value]) if is_message else []

    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if not isinstance(first, dict):
        return []
    is_sharegpt = "value" in first and first.get("from") in ("system", "human", "user")
    if is_sharegpt or first.keys() >= {"role", "parts"}:
        raise UserError("holds messages in another format. Give each a 'role' and a 'content'.")
    if not first.keys() >= {"role", "content"}:
        return []
    while isinstance(value[0], list):
        if len(value) > 1:
            raise UserError(
                f"holds {len(value)} lists of messages. Join them into one conversation, or give "
                "each its own row."
            )
        value = value[0]
    return clean_messages(value)
