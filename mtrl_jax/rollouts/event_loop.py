"""An event loop in a thread of its own, for callers that block: a learner, or a notebook."""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from mtrl_jax.errors import RunError

T = TypeVar("T")
TICK_S = 0.25


class EventLoop:
    def __init__(self, patience_s: float, on_tick: Callable[[], None]) -> None:
        """`on_tick` is called now and then on the thread that waits."""
        self._patience_s, self._on_tick = patience_s, on_tick
        self._loop = asyncio.new_event_loop()
        self._jobs: set[Future[Any]] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="mtrl", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        job = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job

    def wait(self, job: Future[T]) -> T:
        """Rollouts time themselves out, so only a blocked loop could make this wait for ever."""
        patience = self._patience_s
        alive, last_alive = threading.Event(), time.monotonic()
        while not concurrent.futures.wait([job], TICK_S).done:
            self._on_tick()
            if alive.is_set():
                last_alive = time.monotonic()
                alive.clear()
            elif time.monotonic() - last_alive > patience:
                raise RunError(
                    f"An async tool, reward or agent blocked the event loop for {patience:g} s. "
                    "Write code that blocks as a plain function, which gets its own thread."
                )
            self._loop.call_soon_threadsafe(alive.set)
        return job.result()

    def close(self, last_job: Coroutine[Any, Any, None], seconds: float) -> None:
        """Cancel the jobs, give `last_job` some `seconds`, and stop."""

        async def finish() -> None:
            await last_job
            if rest := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in rest:
                    task.cancel()
                await asyncio.wait(rest, timeout=1)

        for job in list(self._jobs):
            job.cancel()
        with suppress(TimeoutError):
            self.start(finish()).result(seconds)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(1)
        if not self._thread.is_alive():
            self._loop.close()
