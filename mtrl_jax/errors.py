"""The errors that reach users as one message rather than a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the file, key or row, and the fix."""


class RunError(RuntimeError):
    """A job that started well cannot go on. Its last checkpoint is intact."""


class Terminated(KeyboardInterrupt):
    """SIGTERM arrived."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint to follow an error about an unknown `word`."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if len(names) <= 12 else ""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
