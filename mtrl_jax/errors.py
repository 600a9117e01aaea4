"""The errors that reach users as one message rather than a traceback."""

import difflib
from collections.abc import Iterable

from mtrl_jax.redaction import hide_secrets

MAX_ERROR_CHARACTERS = 4000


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
    """The one way in which an exception becomes text that is stored or shown."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return ": ".join(filter(None, (type(error).__name__, message_of(error))))


def message_of(error: BaseException) -> str:
    # Cut last, so that no secret is cut in half and missed.
    return hide_secrets(str(error)[: 10 * MAX_ERROR_CHARACTERS])[:MAX_ERROR_CHARACTERS]
