"""Stopping in good order, so that worlds are closed and the servers of tools end."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from mtrl_jax.errors import Terminated


def terminable() -> AbstractContextManager[None]:
    """Let SIGTERM stop a job as Ctrl-C does."""

    def terminate(*_: object) -> None:
        raise Terminated

    return handling(signal.SIGTERM, terminate)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For the last save of a job, which a second Ctrl-C would otherwise lose."""

    def ask_to_wait(*_: object) -> None:
        print("Saving the last step. The job ends after that.", file=sys.stderr)

    with handling(signal.SIGINT, ask_to_wait), handling(signal.SIGTERM, ask_to_wait):
        yield


@contextmanager
def handling(number: int, handler: Callable[..., None]) -> Iterator[None]:
    """It does nothing outside the main thread, which alone gets signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
