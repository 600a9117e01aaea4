"""Calling users' functions, sync or async, so that one that hangs holds up nothing else."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any


async def call(
    function: Callable[..., Any], *arguments: Any, if_abandoned: Callable[[Any], Any] | None = None
) -> Any:
    """Await `function`. A blocking one gets a daemon thread: a pool would fill with hung calls.

    `if_abandoned` receives a result that arrives after the caller has stopped waiting.
    """
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            result = function(*arguments)
        except BaseException as error:
            # SystemExit would end the event loop, and no future can carry StopIteration.
            plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
            with contextlib.suppress(InvalidStateError):
                outcome.set_exception(error if plain else RuntimeError(repr(error)))
        else:
            try:
                outcome.set_result(result)
            except InvalidStateError:
                abandon(result)

    def abandon(result: Any) -> None:
        if if_abandoned and inspect.iscoroutine(pending := if_abandoned(result)):
            asyncio.run(pending)

    threading.Thread(target=work, name="mtrl-call", daemon=True).start()
    try:
        result = await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        if not outcome.cancel() and not outcome.exception():
            threading.Thread(target=abandon, args=[outcome.result()], daemon=True).start()
        raise
    return await result if inspect.isawaitable(result) else result
