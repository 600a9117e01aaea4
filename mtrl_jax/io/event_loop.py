"""The process's one event loop, in a thread of its own, for callers that block.

Users' locks, semaphores and async clients belong to the loop that first used them. With one loop
they keep working from one job to the next, as they would in a plain script.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
THREAD_NAME = "mtrl-loop"

_loop: asyncio.AbstractEventLoop | None = None
_starting = threading.Lock()


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Runs `work` on the loop. Cancelling the future cancels it."""
    return asyncio.run_coroutine_threadsafe(work, shared_loop())


def shared_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _starting:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name=THREAD_NAME, daemon=True).start()
        return _loop


def is_current() -> bool:
    """Whether the caller runs on the loop, where waiting for the loop would never end."""
    return threading.current_thread().name == THREAD_NAME


def abandon() -> None:
    """Later work gets a new loop, since this one is blocked or its thread is gone."""
    global _loop
    _loop = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=abandon)
