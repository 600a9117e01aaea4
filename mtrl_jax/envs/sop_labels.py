"""The labels of an SOP table, as a spreadsheet leaves them: what is refused, and what is read."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from mtrl_jax.envs.tables import Table, column_key
from mtrl_jax.envs.values import canonical, read_number
from mtrl_jax.errors import UserError
from mtrl_jax.records import Finding

_TOTALS = re.compile(r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt|average|mean)\b\W*(\W.{0,20})?")
_FORMATTED = re.compile(
    r"""-?[$€£¥]\ ?-?\d[\d.,\s]* | -?\d[\d.,\s]*[%$€£¥] | \([$€£¥]?\d+[.,][\d.,]+\)  # amounts
    | \d\d?[/.]\d\d?[/.]\d{4}  # a date, in either order
    | \[('[^']*'|[\d.]+)(\s+('[^']*'|[\d.]+))+\]  # a printed NumPy array
    | WAHR | FALSCH | VRAI | FAUX | VERDADERO | FALSO""",
    re.VERBOSE,
)
_SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!"}


def allows_blank(procedure: str, column: str) -> bool:
    """Whether a sentence of the procedure says that the column can stay blank."""
    sentences = re.split(r"(?<=[.!?])\s|\n", procedure.casefold())
    return any(
        re.search(r"\b(blank|empty|null)\b", sentence)
        and (column_key(column) in column_key(sentence) or re.search(r"\bleave\b", sentence))
        for sentence in sentences
    )


def refuse_stray_rows(
    path: Path, table: Table, inputs: Sequence[str], outputs: Sequence[str], blank: Collection[str]
) -> None:
    """Rows that are not labelled yet, or hold units or totals. `blank` may be left blank."""
    needed = [column for column in outputs if column not in blank]
    unlabelled = [n for n, row in table.items() if not any(row[c].strip() for c in outputs)]
    if unlabelled and needed:
        raise UserError(
            f"{path}, {_lines(unlabelled)}: no label. Label these rows, or delete them if they "
            "hold units or totals. If a blank is the right answer, add "
            f'"may_be_blank": ["{needed[0]}"] to metadata.json.'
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


def format_findings(path: Path, table: Table, outputs: Sequence[str]) -> Iterator[Finding]:
    for column in outputs:
        if lines := [n for n, row in table.items() if _FORMATTED.fullmatch(row[column].strip())]:
            yield Finding(
                "warning",
                "label_format",
                f"{path}, line {lines[0]}: the {column} '{table[lines[0]][column].strip()}' is "
                "compared as text, so only that very spelling is right. If that is not meant, save "
                "plain numbers, true and false, dates as 2024-01-31, and lists as JSON.",
            )


def _lines(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 8} more" if len(numbers) > 8 else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:8]))}{more}"
