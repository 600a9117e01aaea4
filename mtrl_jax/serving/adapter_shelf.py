"""The adapters that a server holds. Its sampler runs one at a time, so they take turns."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from mtrl_jax.errors import UserError
from mtrl_jax.sampling.protocol import Sampler
from mtrl_jax.serving.app import NotFound

MAX_ADAPTERS = 16


class AdapterShelf:
    def __init__(
        self, sampler: Sampler, base: Any, folder: Path | None, read: Callable[[Path], Any]
    ) -> None:
        """`base` are the server's weights. `read` gives those of an adapter in `folder`."""
        self.folder = folder
        self.adapters: dict[str, Any] = {}
        self._sampler, self._read = sampler, read
        self._base = self._running = base
        self._open = 0
        self._entrance, self._idle = asyncio.Lock(), asyncio.Event()

    async def load(self, name: str, path: str) -> None:
        try:
            source = Path(path).resolve()
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"The adapter's lora_path is not a path: {error}") from error
        if not (self.folder and source.is_relative_to(self.folder)):
            raise NotFound(f"The adapter lies outside {self.folder} (--adapters-from).")
        if not source.is_dir():
            raise NotFound(f"There is no adapter in {source}.")
        weights = await asyncio.to_thread(self._read, source)
        if name in self.adapters:
            raise UserError(f"The adapter '{name}' has already been loaded.")
        if len(self.adapters) == MAX_ADAPTERS:
            raise UserError(f"{MAX_ADAPTERS} adapters are loaded. Unload one first.")
        self.adapters[name] = weights

    def unload(self, name: str) -> None:
        """Its open requests finish."""
        if self.adapters.pop(name, None) is None:
            raise NotFound(f"The adapter '{name}' is not loaded.")

    @asynccontextmanager
    async def running(self, name: str | None) -> AsyncIterator[None]:
        """Keeps the sampler on that adapter, or else on the server's own weights."""
        weights = self.adapters.get(name or "", self._base)
        async with self._entrance:  # first come, first served
            while weights is not self._running and self._open:
                self._idle.clear()
                await self._idle.wait()
            if weights is not self._running:
                self._sampler.publish(weights, 0)
                self._running = weights
            self._open += 1
        try:
            yield
        finally:
            self._open -= 1
            self._idle.set()
