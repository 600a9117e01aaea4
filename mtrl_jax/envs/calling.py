"""Calling users' functions, sync or async, so that one that hangs holds up no other episode."""

import asyncio
import contextlib
import inspect
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextvars import ContextVar, copy_context
from typing import Any

from mtrl_jax.envs.main_thread import WrongThread, as_plain_error
from mtrl_jax.io import event_loop

_current: ContextVar["EpisodeThread | None"] = ContextVar("episode_thread", default=None)


class EpisodeThread:
    """All of an episode's sync calls run in one thread, which objects such as SQLite's need.

    It is a daemon, and starts with the first call. A pool would fill with calls that hang.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] | None = None

    async def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        if_abandoned: Callable[[Any], Any] | None = None,
    ) -> Any:
        """`if_abandoned` receives a result that arrives after the caller has stopped waiting."""
        token = _current.set(self)
        try:
            if inspect.iscoroutinefunction(function):
                return await function(*arguments)
            result = await self._in_thread(lambda: function(*arguments), if_abandoned)
            return await result if inspect.isawaitable(result) else result
        except WrongThread as error:
            raise as_plain_error(error) from error
        finally:
            _current.reset(token)

    def close(self) -> None:
        """The thread ends after the calls that it has. A later call starts another."""
        if self._calls:
            self._calls = None
            self._end_thread()

    async def _in_thread(
        self, function: Callable[[], Any], if_abandoned: Callable[[Any], Any] | None
    ) -> Any:
        outcome: Future[Any] = Future()

        def work() -> None:
            if outcome.cancelled():
                return
            try:
                result = function()
            except BaseException as error:
                with contextlib.suppress(InvalidStateError):
                    outcome.set_exception(as_plain_error(error))
            else:
                try:
                    outcome.set_result(result)
                except InvalidStateError:
                    abandon(result)

        def abandon(result: Any) -> None:
            if if_abandoned and inspect.iscoroutine(pending := if_abandoned(result)):
                event_loop.start(pending)

        self._submit(work)
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            if outcome.cancel():
                self.close()  # this call may hang, and `World.close` must not wait behind it
            elif not outcome.exception():
                self._submit(lambda: abandon(outcome.result()))
            raise

    def _submit(self, work: Callable[[], None]) -> None:
        if not (calls := self._calls):
            calls = self._calls = queue.SimpleQueue()
            self._end_thread = weakref.finalize(self, calls.put, None)
            # The thread sees what the user's script has set, such as the precision of decimals.
            context = copy_context()
            context.run(_current.set, None)
            threading.Thread(None, context.run, "mtrl-call", [_serve, calls], daemon=True).start()
        calls.put(work)


async def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Await `function`. A sync one runs in the thread of the episode whose call this is within."""
    return await (_current.get() or EpisodeThread()).call(function, *arguments)


def _serve(calls: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while work := calls.get():
        work()
        del work  # which would keep the episode, and so this thread, alive
