"""Stopping in good order, so that worlds are closed and the servers of tools end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mtrl_jax.errors import Terminated


@contextmanager
def terminable() -> Iterator[None]:
    """Let SIGTERM stop a job as Ctrl-C does."""

    def terminate(*_: object) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
