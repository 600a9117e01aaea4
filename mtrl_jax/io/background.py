"""Writing that the caller does not wait for."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Background:
    """Runs jobs one after another in a thread. After one has failed, the later ones are dropped."""

    def __init__(self, name: str, is_inline: bool = False) -> None:
        """With `is_inline`, each job is waited for at once."""
        self._thread, self._is_inline = ThreadPoolExecutor(1, name), is_inline
        self._has_failed = False
        self._unreported: Exception | None = None

    def submit(self, job: Callable[..., None], *arguments: Any) -> Future[None]:
        future = self._thread.submit(self._run, job, arguments)
        if self._is_inline:
            self.wait(future)
        return future

    def wait(self, future: Future[None]) -> None:
        """Raises the failure of this job or of any before it, once."""
        future.result()
        self._report()

    def close(self) -> None:
        self._thread.shutdown()
        self._report()

    def _run(self, job: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        try:
            if not self._has_failed:
                job(*arguments)
        except Exception as error:
            self._has_failed, self._unreported = True, error

    def _report(self) -> None:
        error, self._unreported = self._unreported, None
        if error:
            raise error
