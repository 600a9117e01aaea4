"""Tables of tasks or prompts: CSV as spreadsheets save it, JSON, JSON Lines and Parquet."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from mtrl_jax.envs.values import to_json
from mtrl_jax.errors import UserError
from mtrl_jax.io.files import (
    MAX_FILE_BYTES,
    MEGABYTE,
    read_bytes,
    read_json,
    read_json_lines,
    read_text,
    read_text_and_doubt,
)
from mtrl_jax.records import Finding

MAX_ROWS = 1_000_000
MAX_CELL_CHARACTERS = 4 * MEGABYTE
SEPARATORS = "\t;|,"
"""The comma is last, since it alone is common in columns' names."""
_PREVIEW_ROWS, _PREVIEW_CHARACTERS, _TITLE_ROWS = 50, 4096, 3
_PARQUET_BATCH_ROWS = 64
_PLAIN_HEADER = re.compile(rf'"?[\w -]{{0,40}}("?[{SEPARATORS}]"?\w[\w -]{{0,39}})+"?\n?')

Table = dict[int, dict[str, Any]]
"""Rows by the line on which each starts (by position in JSON and Parquet).

The cells of a CSV file are text. Those of the other formats have the file's types.
"""


def column_key(name: str) -> str:
    """What two spellings of one column have in common: `Order ID` is `order_id`."""
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def read_table(path: Path, known: Collection[str] = ()) -> Table:
    """A header that differs from one of `known` in case or spacing takes that name."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".txt"):
        rows = _csv_rows(path, known)
    elif suffix in (".parquet", ".json", ".jsonl", ".ndjson"):
        rows = _object_rows(path, known)
    else:
        raise UserError(f"{path}: use a .csv, .tsv, .json, .jsonl or .parquet file.")
    table = dict(islice(rows, MAX_ROWS + 1))
    if len(table) > MAX_ROWS:
        raise UserError(f"{path} has more than the limit of {MAX_ROWS:,} rows.")
    if not table:
        raise UserError(f"{path} has no rows.")
    return table


def read_header(path: Path, known: Collection[str]) -> list[str]:
    """A CSV file's column names, even when its rows are malformed."""
    return [name for name in _open_csv(path, known)[0] if name]


def cell_text(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(to_json(value), ensure_ascii=False)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


def encoding_findings(path: Path) -> list[Finding]:
    doubt = "" if path.suffix.lower() == ".parquet" else read_text_and_doubt(path)[1]
    return [Finding("warning", "encoding_guessed", doubt)] if doubt else []


def _csv_rows(path: Path, known: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    header, records = _open_csv(path, known)
    named = max(index for index, name in enumerate(header, 1) if name)
    for line, cells in records:
        if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}. "
                "Complete the row, or quote any cell that holds the separator."
            )
        if [column_key(cell) for cell in cells] == [column_key(name) for name in header]:
            continue  # two files joined together
        yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _open_csv(
    path: Path, known: Collection[str]
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    text, keys = read_text(path), {column_key(name) for name in known}
    if declared := re.match(r"sep=(.)\n", text):
        separator, text = declared[1], text[declared.end() - 1 :]
    else:
        separator = _separator(text, keys)
    titles = _count_titles(path, text, separator, keys)
    records = islice(_records(path, text, separator), titles, None)
    if not (first := next(records, None)):
        raise UserError(f"{path} is empty.")
    if first[1][1:] and all(name.startswith(" ") for name in first[1][1:]):  # typed as "a, b, c"
        records = islice(_records(path, text, separator, padded=True), titles, None)
        first = next(records)
    return _name_columns(first[1], known, f"{path}, line {first[0]}"), records


def _separator(text: str, keys: set[str]) -> str:
    """That of the line which holds most of the expected names: cells and titles would mislead."""
    lines = islice((line for line in io.StringIO(text) if line.strip()), _PREVIEW_ROWS)

    def expected_names(line: str) -> int:
        return len(keys.intersection(map(column_key, re.split(f'["{SEPARATORS}]', line))))

    preview = [line[:_PREVIEW_CHARACTERS] for line in lines]
    named = [line for line in preview if expected_names(line)]
    plain = [line for line in preview[: _TITLE_ROWS + 1] if _PLAIN_HEADER.fullmatch(line)]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        header = max(named or plain or preview[:1], key=expected_names, default="")
        return sniffer.sniff(header, SEPARATORS).delimiter
    except csv.Error:
        return "\0"  # one column, and no text holds this


def _count_titles(path: Path, text: str, separator: str, keys: set[str]) -> int:
    """How many rows stand above the header."""
    records = list(islice(_records(path, text, separator, False), _PREVIEW_ROWS))
    if not (rows := [cells for _, cells in records]):
        return 0
    matches = [len(keys.intersection(map(column_key, cells))) for cells in rows]
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    index = matches.index(max(matches))
    if max(matches) == 1 and max(filled[:index], default=0) >= filled[index] > 1:
        raise UserError(
            f"{path}: line {records[0][0]} and line {records[index][0]} could each be the header. "
            "Delete what stands above the header, and name the columns in it."
        )
    if not max(matches):
        # With no name to go by, a title is a lone cell above a row of plain names.
        index = next((i for i, count in enumerate(filled[: _TITLE_ROWS + 1]) if count > 1), 0)
        if not all(re.fullmatch(r"(\w[\w -]{0,39})?", cell) for cell in rows[index]):
            index = 0
    return index


def _records(
    path: Path, text: str, separator: str, strict: bool = True, padded: bool = False
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, strict=strict, skipinitialspace=padded
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UserError(f"{path}, line {line}: {error}. Check the row's quotes.") from error


def _name_columns(header: Sequence[str], known: Collection[str], where: str) -> list[str]:
    spellings = {column_key(name): name for name in reversed(list(known))}
    names = [spellings.get(column_key(name), name.strip()) for name in header]
    # Columns that differ only in spelling keep their own.
    names = [
        n if names.count(n) == 1 or own not in known else own
        for n, own in zip(names, header, strict=True)
    ]
    if repeated := [name for index, name in enumerate(names) if name and name in names[:index]]:
        raise UserError(f"{where}: two columns are named '{repeated[0]}'. Rename one.")
    return names


def _object_rows(path: Path, known: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, row in _objects(path):
        row = {next(iter(known), "text"): row} if isinstance(row, str) else row
        if not isinstance(row, dict):
            raise UserError(f"{path}, row {number}: expected an object, with a key per column.")
        if any(cell_text(cell).strip() for cell in row.values()):
            names = _name_columns(list(row), known, f"{path}, row {number}")
            yield number, dict(zip(names, row.values(), strict=True))


def _objects(path: Path) -> Iterator[tuple[int, Any]]:
    if path.suffix.lower() == ".parquet":
        return enumerate(_read_parquet(path), 1)
    if path.suffix.lower() != ".json":
        return read_json_lines(path)
    if not isinstance(rows := read_json(path), list):
        raise UserError(
            f"{path} should hold a list of objects, as pandas writes with orient='records'."
        )
    return enumerate(rows, 1)


def _read_parquet(path: Path) -> list[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    too_large = UserError(
        f"{path} unpacks to more than the limit of {MAX_ROWS:,} rows or "
        f"{MAX_FILE_BYTES // MEGABYTE} MB."
    )
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(read_bytes(path)))
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        stored_size = sum(group.total_byte_size for group in groups)
        if file.metadata.num_rows > MAX_ROWS or stored_size > MAX_FILE_BYTES:
            raise too_large
        # Parquet stores a repeated value once, so only unpacking shows the true size.
        size = 0
        for batch in file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
            for column in batch.columns:
                is_categorical = pyarrow.types.is_dictionary(column.type)
                size += (column.dictionary_decode() if is_categorical else column).nbytes
            if size > MAX_FILE_BYTES:
                raise too_large
        return file.read().to_pylist()
    except (pyarrow.ArrowException, OSError, OverflowError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from error
