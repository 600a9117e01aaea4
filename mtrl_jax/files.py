"""Reading text and JSON as people save them, and writing files whole or not at all."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mtrl_jax.errors import UserError

MEGABYTE = 1 << 20
MAX_FILE_BYTES = 256 * MEGABYTE

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        if path.stat().st_size <= limit:
            with path.open("rb") as file:
                # A pipe or a device has no size to check beforehand.
                if len(data := file.read(limit + 1)) <= limit:
                    return data
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    raise UserError(f"{path} is larger than the limit of {limit // MEGABYTE} MB.")


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252 text, with line ends as "\\n"."""
    data = read_bytes(path, limit)
    encoding = _guess_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: not valid {encoding.removesuffix('-sig')} text. "
            "Save the file as UTF-8."
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: a NUL byte, so this is not a text file.")
    return re.sub(r"\r*\n|\r", "\n", text)


def read_json(path: Path) -> Any:
    return _parse_json(read_text(path), path, first_line=1)


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_json(path), dict):
        raise UserError(f"{path} should hold one JSON object, not a {type(value).__name__}.")
    return value


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """The value on each line that is not blank, with the line's number."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield number, _parse_json(line, path, number)


def write_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, even if this process is killed."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _guess_encoding(data: bytes) -> str:
    for bom, encoding in _BOMS.items():
        if data.startswith(bom):
            return encoding
    head = data[:1024]
    if head.count(0) > len(head) / 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    lenient = data.decode("utf-8", "surrogateescape")
    valid_in_utf8 = re.search("[\x80-\ud7ff\ue000-\U0010ffff]", lenient)
    # A file with both kinds of byte is damaged UTF-8, which Windows-1252 would garble.
    return "utf-8" if valid_in_utf8 or data.isascii() else "cp1252"


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}: not valid JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {first_line}: JSON too deep or too large.") from error
