"""Sampling on inference servers: adapters by version, and episodes spread over the servers."""

import asyncio
import contextlib
import logging
import secrets
import shutil
import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from dataclasses import replace
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from mtrl_jax.errors import RunError, UserError
from mtrl_jax.records import Sample, Sampling
from mtrl_jax.sampling.inference_server import InferenceServer, Version
from mtrl_jax.sampling.protocol import Watcher

OUTAGE_S = 300.0
"""How long all servers may be away, which is enough for one to restart."""
RETRY_S = 10.0
UNLOAD_TIMEOUT_S = 5.0
Result = TypeVar("Result")


class RemoteSampler:
    """A turn is sampled whole from the version that was current when it began."""

    def __init__(
        self,
        urls: Sequence[str],
        token_count: int,
        stop_ids: Collection[int],
        folder: Path,
        write_adapter: Callable[[Any, Path], bool],
        check: Callable[["RemoteSampler", Any], object],
    ) -> None:
        """`write_adapter` says whether the weights had one. `check` follows each publication."""
        self.servers = [InferenceServer(url, token_count) for url in urls]
        self._stop_ids, self._folder = stop_ids, folder
        self._write_adapter, self._check = write_adapter, check
        self._name = f"mtrl-{secrets.token_hex(6)}"
        self._weights: Any = None
        self._published = 0
        self.counts: dict[str, int] = {}
        self._versions: list[Version] = []
        self._away_until: dict[InferenceServer, float] = {}
        # Not the shared loop: a user's async code can block that, and `publish` would hang with it.
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="mtrl-sampler", daemon=True)
        self._thread.start()

    def publish(self, weights: Any, version: int) -> None:
        if weights is self._weights and version == self._versions[-1].number:
            return
        self.load(weights, version)
        self._check(self, weights)

    def load(self, weights: Any, version: int) -> None:
        """`publish` without the check."""
        # A server may keep what it cached under a name, so none is used twice.
        self._published += 1
        folder = self._folder / f"{self._name}-{self._published}"
        has_adapter = self._write_adapter(weights, folder)
        self._wait(self._switch(Version(version, folder if has_adapter else None)))
        self._weights = weights

    def draft_from(self, samples: Sequence[Sample]) -> None:
        """A server makes its own drafts."""

    def expect(self, requests: int) -> None:
        """A server makes its own batches."""

    async def generate(
        self,
        prompt_ids: Sequence[int],
        sampling: Sampling,
        seed: int,
        watch: Watcher | None = None,
        episode: int = 0,
        turn: int = 0,
    ) -> Sample:
        """The turns of one `episode` go to one server, which has their keys and values."""
        work = self._generate(prompt_ids, sampling, seed, episode)
        sample = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
        lengths = range(1, len(sample.ids) + 1)
        kept = next((n for n in lengths if watch and watch(sample.ids[:n])), lengths[-1])
        ids, logprobs = sample.ids[:kept], sample.logprobs[:kept]
        # Servers give no entropy. A sampled token's surprise has it as its mean.
        return replace(sample, ids=ids, logprobs=logprobs, entropy=-sum(logprobs))

    def require_servers(self, window: int) -> None:
        """At the start all must answer, and hold episodes of this length."""
        for server in self.servers:
            try:
                self._wait(server.require_window(window))
            except (ConnectionError, TimeoutError) as error:
                problem = str(error) or f"No reply from {server.name}."
                raise UserError(f"sampler_url: {problem}") from error

    def probe(
        self, prompt_ids: Sequence[int], sampling: Sampling, needs_all: bool
    ) -> dict[str, Sample]:
        """A reply from each server that is there."""
        return self._wait(self._probe(prompt_ids, sampling, needs_all))

    def close(self) -> None:
        try:
            self._wait(self._release())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _generate(
        self, prompt_ids: Sequence[int], sampling: Sampling, seed: int, episode: int
    ) -> Sample:
        first, deadline = episode % len(self.servers), None
        by_preference, version = self.servers[first:] + self.servers[:first], self._versions[-1]
        version.open_requests += 1
        try:
            while True:
                now = time.monotonic()
                server = min(by_preference, key=lambda s: max(self._away_until.get(s, 0), now))
                await asyncio.sleep(self._away_until.get(server, 0) - now)
                try:
                    return await server.complete(
                        version, prompt_ids, sampling, seed, self._stop_ids
                    )
                except ConnectionError as error:
                    self._note_absence(server, error)
                    deadline = deadline or time.monotonic() + OUTAGE_S
                    if time.monotonic() > deadline:
                        raise RunError(f"No server answered for {OUTAGE_S:g} s. {error}") from error
        finally:
            version.open_requests -= 1

    async def _probe(
        self, prompt_ids: Sequence[int], sampling: Sampling, needs_all: bool
    ) -> dict[str, Sample]:
        async def ask(server: InferenceServer) -> Sample | None:
            try:
                return await server.complete(self._versions[-1], prompt_ids, sampling, 0, ())
            except ConnectionError as error:
                if needs_all:
                    raise RunError(f"sampler_url: {error}") from error
                self._note_absence(server, error)
                return None

        replies = zip(self.servers, await asyncio.gather(*map(ask, self.servers)), strict=True)
        return {server.name: sample for server, sample in replies if sample}

    def _note_absence(self, server: InferenceServer, error: Exception) -> None:
        if self._away_until.get(server, -OUTAGE_S) < time.monotonic() - OUTAGE_S:
            logging.getLogger(__name__).warning("Waiting for %s to return. %s", server.name, error)
        self._away_until[server] = time.monotonic() + RETRY_S

    async def _switch(self, version: Version) -> None:
        idle = [old for old in self._versions if not old.open_requests]
        self._versions = [*(old for old in self._versions if old not in idle), version]
        await self._retire(idle)

    async def _release(self) -> None:
        for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._retire(self._versions)

    async def _retire(self, versions: Sequence[Version]) -> None:
        async def unload(server: InferenceServer, version: Version) -> None:
            with contextlib.suppress(ConnectionError, TimeoutError):  # a restart unloads it too
                await asyncio.wait_for(server.unload(version), UNLOAD_TIMEOUT_S)

        await asyncio.gather(*(unload(server, old) for server in self.servers for old in versions))
        for old in versions:
            if old.folder:
                shutil.rmtree(old.folder, ignore_errors=True)
