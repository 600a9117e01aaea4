"""Reading text and JSON as people save them, and writing files whole or not at all."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import chardet

from mtrl_jax.errors import UserError
from mtrl_jax.io.display import warn_once
from mtrl_jax.redaction import hide_credentials

MEGABYTE = 1 << 20
MAX_FILE_BYTES = 256 * MEGABYTE
# Unicode, and the code pages in which Windows saves text. More candidates mean more wrong guesses.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp874", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp932", "gb18030", "cp949", "big5hkscs"),
)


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
    """The file's text, with line ends as "\\n"."""
    text, doubt = read_text_and_doubt(path, limit)
    if doubt:
        warn_once(doubt)
    return text


def read_text_and_doubt(path: Path, limit: int = MAX_FILE_BYTES) -> tuple[str, str]:
    """A file that is not Unicode does not say what it is, so the user should see the guess."""
    data = read_bytes(path, limit)
    detected = chardet.detect(
        data, max_bytes=limit, include_encodings=_ENCODINGS, compat_names=False
    )
    encoding = detected["encoding"] or "utf-8"
    if not encoding.startswith("utf") and _is_mostly_utf8(data):
        encoding = "utf-8"  # which names the stray byte's line, where a code page would garble all
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not text. Save the file as UTF-8.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: a NUL character is not text. Remove it.")
    text = re.sub(r"\r*\n|\r", "\n", text)
    if encoding.startswith("utf") or not (sample := re.search(r"[^\0-\x7f].{0,40}", text)):
        return text, ""
    line = text.count("\n", 0, sample.start()) + 1
    return text, (
        f"{path} is not UTF-8, and was read as {encoding}, so that line {line} has "
        f"{sample[0]!r}. If that is garbled, save the file as UTF-8."
    )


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


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """A reader sees the old file or the new one, even if this process is killed.

    Credentials are left out.
    """
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(map(hide_credentials, [text] if isinstance(text, str) else text))
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def local_path(written: str | Path) -> Path:
    """Where a job is to write. `Path` would take gs://bucket for a folder named `gs:`."""
    if re.match(r"[a-zA-Z][\w+.-]+:/", str(written)):
        raise UserError(f"{written} is a URL. Name a local folder, or mount the bucket as one.")
    return Path(written).expanduser().absolute()


def unused_folder(written: str | Path) -> Path:
    """A local path at which a job would overwrite nothing."""
    path = local_path(written)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} is not an empty folder. Choose a new or empty one.")
    return path


def _is_mostly_utf8(data: bytes) -> bool:
    text = data.decode(errors="replace")
    foreign = len(text) - len(text.encode("ascii", errors="ignore"))
    return 4 * text.count("\ufffd") <= foreign


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        hint = ""
        if error.msg == "Extra data" and error.lineno > 1:
            hint = " Name a file with an object on each line .jsonl."
        elif text.strip() == "[":
            hint = " Name a file that holds one list .json."
        raise UserError(f"{path}, line {line}: not valid JSON: {error.msg}.{hint}") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {first_line}: JSON too deep or too large.") from error
