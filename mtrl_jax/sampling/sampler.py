"""Continuous batching: requests join and leave between passes, from one asyncio loop."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from mtrl_jax.model.config import ModelConfig
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import Weights
from mtrl_jax.records import Sample, Sampling
from mtrl_jax.sampling.decoder import Decoder
from mtrl_jax.sampling.drafter import Drafter
from mtrl_jax.sampling.protocol import Watcher
from mtrl_jax.sampling.request import Request

PATIENCE_S = 1.0
PATIENCE_PER_TURN_S = 0.005
LONG_PREFILL = 1024


class OpenRequest(NamedTuple):
    priority: tuple[Any, ...]
    lane: int
    future: asyncio.Future[Sample]


class Published(NamedTuple):
    weights_by_lane: list[Weights]
    version: int


class BatchingSampler:
    """Call `publish` and `draft_from` from any thread, and all else from the episodes' loop."""

    def __init__(
        self,
        config: ModelConfig,
        stop_ids: Collection[int],
        capacity: int,
        placement: Placement,
        draft_tokens: int = 0,
        shares_time: bool = False,
    ) -> None:
        """Each lane gets a decoder with a cache of `capacity` tokens. Call `start` next.

        With `shares_time`, long prompts get half of the time while others wait, as a server's must.
        """
        self._placement, self._stop_ids, self._draft_tokens = placement, stop_ids, draft_tokens
        lanes = map(placement.lane, range(placement.lanes))
        self.decoders = [Decoder(config, capacity, lane, draft_tokens) for lane in lanes]
        self._loaded: list[Published | None] = [None] * placement.lanes
        self._params: tuple[Weights | None, list[Weights]] = None, []
        """The latest "params" collection, and each lane's copy of it."""
        self._open: dict[Request, OpenRequest] = {}
        self._changed = asyncio.Event()
        self._worker = ThreadPoolExecutor(placement.lanes, "mtrl-sampler")
        self._serving: asyncio.Task[None] | None = None
        self._passes = self._expected = 0
        self._patience = PATIENCE_S
        self._shares_time = shares_time
        self._long_prompts_resume = 0.0

    @property
    def counts(self) -> Counter[str]:
        """The sum of the decoders' `counts`."""
        return sum((decoder.counts for decoder in self.decoders), Counter[str]())

    def start(self, weights: Weights, version: int = 0) -> None:
        """Load the first weights, and compile."""

        def start_lane(lane: int) -> None:
            self._step(lane, [])
            self.decoders[lane].compile()

        self.publish(weights, version)
        list(self._worker.map(start_lane, range(len(self.decoders))))

    def publish(self, weights: Weights, version: int) -> None:
        """Use these weights, and an empty cache, from the next pass on. Episodes carry on."""
        if weights["params"] is not self._params[0]:
            self._params = weights["params"], self._placement.put_in_lanes(weights["params"])
        others = self._placement.put_in_lanes({k: v for k, v in weights.items() if k != "params"})
        by_lane = [rest | {"params": p} for p, rest in zip(self._params[1], others, strict=True)]
        self._published = Published(by_lane, version)
        self._patience = PATIENCE_S

    def draft_from(self, samples: Sequence[Sample]) -> None:
        """Forget all earlier replies but these, so that a resumed run drafts as the first did."""
        for decoder in self.decoders if self._draft_tokens else []:
            drafter = Drafter()
            for sample in samples:
                drafter.learn(sample.prompt_ids, sample.ids)
            decoder.drafter = drafter

    def expect(self, requests: int) -> None:
        """Hold each pass until this many requests are open.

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
        length = len(prompt_ids)
        if not 0 < length < length + sampling.max_tokens <= self.decoders[0].capacity:
            raise ValueError("A request needs a prompt and a reply that fit in the KV cache.")
        request = Request(prompt_ids, sampling, seed, self._stop_ids, watch)
        future = asyncio.get_running_loop().create_future()
        priority = -turn, self._passes, request.sort_key, seed
        self._open[request] = OpenRequest(priority, episode % len(self.decoders), future)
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
        loop = asyncio.get_running_loop()
        while await self._gather():
            # Kept in order, since sorting is quick for what is nearly sorted.
            self._open = dict(sorted(self._open.items(), key=lambda item: item[1].priority))
            requests, has_long_prompts = self._take_turns(list(self._open))
            self._passes += 1
            started = time.monotonic()
            shares: list[list[Request]] = [[] for _ in self.decoders]
            for request in requests:
                shares[self._open[request].lane].append(request)
            steps = [
                loop.run_in_executor(self._worker, self._step, *work) for work in enumerate(shares)
            ]
            failures = await asyncio.gather(*steps, return_exceptions=True)
            if has_long_prompts:
                self._long_prompts_resume = 2 * time.monotonic() - started
            for share, failure in zip(shares, failures, strict=True):
                for request in share:
                    if (failure or request.done) and request in self._open:
                        self._finish(request, failure)

    def _take_turns(self, requests: list[Request]) -> tuple[list[Request], bool]:
        """The requests of the next pass, and whether long prompts are among them."""
        if not self._shares_time:
            return requests, False
        long = [request for request in requests if request.pending > LONG_PREFILL]
        short = [request for request in requests if request.pending <= LONG_PREFILL]
        if short and time.monotonic() < self._long_prompts_resume:
            return short, False
        return short + long, bool(long)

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
        decoder = self.decoders[lane]
        if published is not loaded:
            decoder.load(published.weights_by_lane[lane], published.version)
        if requests:
            decoder.step(requests)
        if self._shares_time:
            decoder.wait()  # since its passes are timed
        self._loaded[lane] = published  # a failure may have spoilt the cache

    def _finish(self, request: Request, failure: BaseException | None) -> None:
        future = self._open.pop(request).future
        self._patience += PATIENCE_PER_TURN_S
        if future.done():
            return
        if failure:
            future.set_exception(failure)
        else:
            future.set_result(request.sample())
