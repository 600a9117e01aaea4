"""A collector's work on the event loop, and the thread that waits for it."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from mtrl_jax.envs.main_thread import MainThread
from mtrl_jax.errors import RunError, UserError
from mtrl_jax.io import event_loop

T = TypeVar("T")
TICK_S = 0.25


class BackgroundJobs:
    def __init__(self, patience_s: float, on_tick: Callable[[], None]) -> None:
        """`on_tick` is called now and then on the thread that waits."""
        if event_loop.is_current():
            raise UserError("An async tool or reward cannot start a job. Make it a plain function.")
        self._patience_s, self._on_tick = patience_s, on_tick
        self._loop, self._main_thread = event_loop.shared_loop(), MainThread()
        self._jobs: set[Future[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._main_thread.in_use():
            job = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        job.add_done_callback(lambda _: self._main_thread.wake())
        return job

    def wait(self, job: Future[T]) -> T:
        """Rollouts time themselves out, so only a blocked loop could make this wait for ever."""
        alive, last_alive = threading.Event(), time.monotonic()
        while not job.done():
            self._loop.call_soon_threadsafe(alive.set)
            self._main_thread.serve(TICK_S)
            self._on_tick()
            if alive.is_set():
                last_alive = time.monotonic()
                alive.clear()
            elif time.monotonic() - last_alive > self._patience_s:
                event_loop.abandon()
                raise RunError(
                    "An async tool, reward or agent blocked the event loop for "
                    f"{self._patience_s:g} s. Write code that blocks as a plain function, which "
                    "runs in its episode's thread."
                )
        return job.result()

    def close(self, last_job: Coroutine[Any, Any, None], seconds: float) -> None:
        """Cancel the jobs, and give `last_job` some `seconds`."""
        for job in list(self._jobs):
            job.cancel()
        closing = self.start(last_job)
        with suppress(TimeoutError):
            closing.result(seconds)
        closing.cancel()
