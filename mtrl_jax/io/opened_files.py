"""Which data files the user's code reads, as Python's audit events tell."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

_NOT_DATA = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", f"{Path(__file__).parents[1]}/")
_LIBRARIES = tuple(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib"))
_opened: ContextVar[set[str] | None] = ContextVar("opened", default=None)


@contextmanager
def files_read() -> Iterator[set[str]]:
    """The absolute paths of the files that this thread opens only to read, other than code."""
    _listen()
    token = _opened.set(paths := set[str]())
    try:
        yield paths
    finally:
        _opened.reset(token)


@cache
def _listen() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (paths := _opened.get()) is None:
        return
    name, _, flags = arguments
    if isinstance(name, str | os.PathLike) and not flags & (os.O_WRONLY | os.O_RDWR):
        path = os.path.abspath(name)
        is_ours = path.startswith(_NOT_DATA + _LIBRARIES) or path.endswith((".py", ".pyc"))
        if not is_ours and os.path.isfile(path):
            paths.add(path)
