"""The labels of an SOP table, as a spreadsheet leaves them: what is refused, and what is read."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mtrl_jax.envs.tables import Table
from mtrl_jax.envs.values import canonical, read_number
from mtrl_jax.errors import UserError
from mtrl_jax.records import Finding

_TOTALS = re.compile(r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt|average|mean)\b\W*(\W.{0,20})?")
_SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!"}


def refuse_stray_rows(
    path: Path, table: Table, inputs: Sequence[str], outputs: Sequence[str], required: Sequence[str]
) -> None:
    """Rows that are not labelled yet, or hold units or totals. `required` may not be blank."""
    unlabelled = [n for n, row in table.items() if not any(row[c].strip() for c in outputs)]
    if unlabelled and required:
        raise UserError(
            f"{path}, {_lines(unlabelled)}: no label. Label these rows, or delete them if they "
            "hold units or totals. If a blank is the right answer, add "
            f'"may_be_blank": ["{required[0]}"] to metadata.json.'
        )
    asks_nothing = [n for n, row in table.items() if not any(row[c].strip() for c in inputs)]
    first_cells = [
        next(cell.strip() for cell in r.values() if cell.strip()) for r in table.values()
    ]
    if _TOTALS.fullmatch(first_cells[-1]) and not any(map(_TOTALS.fullmatch, first_cells[:-1])):
        asks_nothing.append(max(table))
    if asks_nothing and inputs:
        raise UserError(
            f"{path}, {_lines(sorted(set(asks_nothing)))}: this looks like totals or a note, "
            "not a task. Delete it, or fill in its inputs."
        )
    for line, row in table.items():
        if broken := [c for c in outputs if row[c].strip() in _SPREADSHEET_ERRORS]:
            raise UserError(f"{path}, line {line}: {broken[0]} holds {row[broken[0]]}. Fix it.")


def read_labels(path: Path, table: Table, column: str) -> list[str]:
    """The column's labels. Numbers such as 12,5 are read as the whole column spells them."""
    cells = {line: row[column].strip() for line, row in table.items()}
    readings = [[cell and read_number(cell, p) for cell in cells.values()] for p in ".,"]
    whole = [[str(number) for number in reading] for reading in readings if None not in reading]
    if not whole or readings[0] == [cell.removeprefix("+") for cell in cells.values()]:
        return list(cells.values())
    for (line, cell), one, other in zip(cells.items(), whole[0], whole[-1], strict=True):
        if canonical(one) != canonical(other):
            raise UserError(
                f"{path}, line {line}: the {column} '{cell}' could be {one} or {other}. "
                "Save numbers without thousands separators, and with a point before decimals."
            )
    return whole[0]


def blank_findings(path: Path, table: Table, required: Sequence[str]) -> Iterator[Finding]:
    """Rows that lack some of their labels. They load, since published benchmarks have them."""
    for column in required:
        if lines := [line for line, row in table.items() if not row[column].strip()]:
            yield Finding(
                "error",
                "blank_label",
                f"{path}, {_lines(lines)}: the {column} is blank. Fill it in. If a blank is the "
                f'right answer, list "{column}" under "may_be_blank" in metadata.json.',
            )


def _lines(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 8} more" if len(numbers) > 8 else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:8]))}{more}"
