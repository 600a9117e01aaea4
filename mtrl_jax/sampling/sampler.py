"""Continuous batching: requests join and leave between steps, from one asyncio loop."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import Weights
from mtrl_jax.records import Sample, Sampling
from mtrl_jax.sampling.decoder import Decoder
from mtrl_jax.sampling.protocol import Watcher
from mtrl_jax.sampling.request import Request

PATIENCE_S = 1.0
PATIENCE_PER_TURN_S = 0.005
LONG_PREFILL = 1024


class BatchingSampler:
    """Call `publish` from any thread, and everything else from the loop that runs the episodes."""

    def __init__(
        self,
        config: ModelConfig,
        stop_ids: Collection[int],
        capacity: int,
        placement: Placement,
        shares_time: bool = False,
    ) -> None:
        """Each lane gets a decoder with a cache of `capacity` tokens. Call `start` next.

        With `shares_time`, long prompts get half of the time while others wait, as a server's must.
        """
        self._placement = placement
        lanes = map(placement.lane, range(placement.lanes))
        self.decoders = [Decoder(config, stop_ids, capacity, lane) for lane in lanes]
        self._loaded: list[tuple[list[Weights], int] | None] = [None] * placement.lanes
        self._open: dict[Request, tuple[tuple[int, int], asyncio.Future[Sample]]] = {}
        self._changed = asyncio.Event()
        self._worker = ThreadPoolExecutor(placement.lanes, "mtrl-sampler")
        self._serving: asyncio.Task[None] | None = None
        self._steps = self._expected = 0
        self._patience = PATIENCE_S
        self._shares_time = shares_time
        self._long_prompts_resume = 0.0

    def start(self, weights: Weights, version: int = 0) -> None:
        """Load the first weights, and compile."""
        self.publish(weights, version)
        list(self._worker.map(lambda lane: self._step(lane, []), range(len(self.decoders))))

    def publish(self, weights: Weights, version: int) -> None:
        """Use these weights, and an empty cache, from the next step on. Episodes carry on."""
        self._published = (self._placement.put_in_lanes(weights), version)
        self._patience = PATIENCE_S

    def expect(self, requests: int) -> None:
        """Hold each step until this many requests are open.

        Batch shapes change rounding, so a run repeats exactly only if batches do not depend on
        which tool answered first. The waiting has a small budget, which slow tools soon use up.
        """
        self._expected = requests
        self._changed.set()

    async def generate(
        self,
        prompt_ids: Sequence[int],
        sampling: Sampling,
        seed: int,
        watch: Watcher | None = None,
        episode: int = 0,
        turn: int = 0,
    ) -> Sample:
        """The turns of one `episode` go to one device, which has their keys and values.

        Later turns go first, so that when the cache is short some episodes finish and others wait.
        """
        if (
            not 0
            < len(prompt_ids)
            < len(prompt_ids) + sampling.max_tokens
            <= self.decoders[0].capacity
        ):
            raise ValueError("A request needs a prompt and a reply that fit in the KV cache.")
        request = Request(prompt_ids, sampling, seed, watch, episode % len(self.decoders))
        future = asyncio.get_running_loop().create_future()
        self._open[request] = (-turn, self._steps), future
        self._changed.set()
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        try:
            return await future
        finally:
            self._open.pop(request, None)

    def close(self) -> None:
        self._worker.shutdown()

    async def _serve(self) -> None:
        while await self._gather():
            requests = sorted(self._open, key=lambda r: (self._open[r][0], r.sort_key, r.seed))
            long = [r for r in requests if self._shares_time and r.pending > LONG_PREFILL]
            if long and (short := [request for request in requests if request not in long]):
                long = long if time.monotonic() >= self._long_prompts_resume else []
                requests = short + long
            self._steps += 1
            started = time.monotonic()
            loop, lanes = asyncio.get_running_loop(), range(len(self.decoders))
            shares = [[request for request in requests if request.lane == lane] for lane in lanes]
            steps = [
                loop.run_in_executor(self._worker, self._step, *work) for work in enumerate(shares)
            ]
            failures = await asyncio.gather(*steps, return_exceptions=True)
            if long:
                self._long_prompts_resume = 2 * time.monotonic() - started
            for request in requests:
                failure = failures[request.lane]
                if (failure or request.done) and request in self._open:
                    self._finish(request, failure)

    async def _gather(self) -> bool:
        """Wait for the expected requests while patience lasts. Is there any to serve?"""
        while 0 < len(self._open) < self._expected and self._patience > 0:
            self._changed.clear()
            started = time.monotonic()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._patience):
                    await self._changed.wait()
            self._patience -= time.monotonic() - started
        return bool(self._open)

    def _step(self, lane: int, requests: list[Request]) -> None:
        published, loaded, self._loaded[lane] = self._published, self._loaded[lane], None
        if published is not loaded:
            self.decoders[lane].load(published[0][lane], published[1])
        if requests:
            self.decoders[lane].step(requests)
        self._loaded[lane] = published  # a failure may have spoilt the cache

    def _finish(self, request: Request, failure: BaseException | None) -> None:
        _, future = self._open.pop(request)
        self._patience += PATIENCE_PER_TURN_S
        if future.done():
            return
        if failure:
            future.set_exception(failure)
        else:
            future.set_result(request.sample())
