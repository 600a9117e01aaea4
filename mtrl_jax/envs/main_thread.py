"""Users' functions that must run on the thread that started the job, as those with alarms must."""

import asyncio
import functools
import inspect
import queue
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from mtrl_jax.errors import RunError, UserError
from mtrl_jax.io.signals import handling

_current: ContextVar["MainThread"] = ContextVar("main_thread")
_set_handler = signal.signal
STOP_SIGNAL = signal.SIGURG
"""A process ignores it where it has no handler, so one that comes late does no harm."""


class WrongThread(BaseException):
    """It is not an Exception, so that a grader's own `except` cannot turn it into a reward of 0."""


def on_main_thread(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """The same tool, reward or scorer, run on the thread that started the job, one call at a time.

    That is for code which sets a signal's handler, or uses an object that belongs to that thread.
    """
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise UserError("on_main_thread takes a plain function, which is not async.")

    @functools.wraps(function)
    async def handed_over(*arguments: Any, **named: Any) -> Any:
        work = functools.partial(function, *arguments, **named)
        main_thread = _current.get(None)
        return await main_thread.call(work) if main_thread else work()

    return handed_over


class MainThread:
    """The calls that wait for a job's first thread."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._abandoned: Future[Any] | None = None
        if signal.signal is _set_handler:
            signal.signal = _set_handler_or_explain

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Work that is started within this hands its calls to this object."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    async def call(self, work: Callable[[], Any]) -> Any:
        self._calls.put((work, outcome := Future[Any]()))
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            if outcome.running():  # its rollout has timed out, and it holds up the whole job
                self._abandoned = outcome
                signal.pthread_kill(threading.main_thread().ident or 0, STOP_SIGNAL)
            raise

    def wake(self) -> None:
        self._calls.put((lambda: None, Future()))

    def serve(self, seconds: float) -> None:
        """Makes the next call, if one comes within that time."""
        with suppress(queue.Empty):
            work, outcome = self._calls.get(timeout=seconds)

            def stop(*_: object) -> None:
                if self._abandoned is outcome:
                    raise SystemExit("The rollout has ended.")  # which `except Exception` lets pass

            if outcome.set_running_or_notify_cancel():
                try:
                    with handling(STOP_SIGNAL, stop):
                        result = work()
                    outcome.set_result(result)
                except KeyboardInterrupt:
                    raise
                except BaseException as error:
                    outcome.set_exception(as_plain_error(error))


def as_plain_error(error: BaseException) -> Exception:
    """SystemExit would end the event loop, and no future can carry StopIteration."""
    if isinstance(error, WrongThread):
        return RunError(str(error))
    is_plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
    return error if is_plain else RuntimeError(repr(error))  # type: ignore[return-value]


def _set_handler_or_explain(signalnum: Any, handler: Any) -> Any:
    """Outside the main thread Python raises a ValueError, which graders take for a wrong answer."""
    is_ours = threading.current_thread().name.startswith("mtrl-")
    if is_ours and signalnum == signal.SIGALRM:
        raise WrongThread(
            "This code limits its time with SIGALRM, which works only on the main thread. Make it "
            "a plain function, and wrap it in mtrl_jax.on_main_thread."
        )
    return _set_handler(signalnum, handler)
