"""Which tokens the next pass computes, and where in the cache they go."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mtrl_jax.sampling.page_cache import PageCache, Prefix, Span
from mtrl_jax.sampling.request import Request
from mtrl_jax.sampling.shapes import Shapes
from mtrl_jax.sampling.state_cache import StateCache

GRACE_PASSES = 16
"""How long a prompt waits rather than evict a context whose episode may be calling a tool."""


@dataclass(eq=False, slots=True)
class Chunk:
    """Consecutive tokens that a pass computes once, for all the requests that have them."""

    start: Prefix
    end: Prefix
    tokens: list[int]
    spans: list[Span]
    """The slots of its last tokens. Any before those are cached, and only computed again."""
    requests: list[Request] = field(default_factory=list)
    """Those whose context ends here, and which draw a token from one distribution."""
    draft: list[int] = field(default_factory=list)
    reserved: list[Span] = field(default_factory=list)
    """The slots after `end`: for the draft, or for the further steps of a launch."""


class Scheduler:
    def __init__(self, cache: PageCache, states: StateCache | None, shapes: Shapes) -> None:
        """`states` is for models with recurrent layers."""
        self.cache, self.states, self._shapes = cache, states, shapes

    def schedule(self, requests: Sequence[Request]) -> list[Chunk]:
        """Running replies go first, then waiting prompts, each in the order given."""
        running = [request for request in requests if request.pending == 1]
        waiting = [request for request in requests if request.pending != 1]
        queue = (running + waiting)[: self._shapes.draw_counts[-1]]
        if chunks := self._fill_pass(queue):
            return chunks
        # The first request's own path has too many half-empty pages. Computed anew, it fits.
        self.cache.clear()
        return self._fill_pass(queue)

    def reserve(self, counts: Mapping[Chunk, int], requests: Sequence[Request]) -> bool:
        """Finds slots for so many more tokens after each chunk, if there is room for all."""
        pages = sum(self.cache.pages_needed(chunk.end, count) for chunk, count in counts.items())
        # Of two chunks with one end, only the first can go on in the same page.
        pages += len(counts) - len({chunk.end for chunk in counts})
        if not self._make_room(pages, requests, GRACE_PASSES):
            return False
        for chunk, count in counts.items():
            chunk.reserved = self.cache.reserve(chunk.end, count)
        return True

    def _make_room(self, pages: int, later: Sequence[Request], idle: int) -> bool:
        """Evicts if it must. A running request that loses its pages becomes a waiting one."""
        cache = self.cache
        if cache.has_free(pages):
            return True
        waiting = [cache.match(request.cached or cache.root, request.tokens) for request in later]
        return cache.evict(pages, idle, waiting)

    def _fill_pass(self, queue: Sequence[Request]) -> list[Chunk]:
        cache, states = self.cache, self.states
        cache.tick()
        chunks: dict[tuple[Prefix, float, float], Chunk] = {}
        budget = self._shapes.token_counts[-1]
        for index, request in enumerate(queue):
            tokens, setting = request.tokens, (request.sampling.temperature, request.sampling.top_p)
            start = cached = cache.match(request.cached or cache.root, tokens)
            if cached.length == len(tokens):
                if twin := chunks.get((cached, *setting)):
                    twin.requests.append(request)
                    request.cached = cached
                    continue
                start = cached.cut_to(len(tokens) - 1)  # computed again, for its hidden state
            if not budget:
                break
            stop = min(len(tokens), start.length + budget)
            if states:
                start, stop = states.next_run(request, start, queue[index + 1 :], budget)
                if stop == start.length:
                    continue
            cache.touch(cached)
            # All or nothing, since part of a prompt would be evicted again by the requests ahead.
            missing = len(tokens) - cached.length
            if pages := cache.pages_needed(cached, missing):
                idle = GRACE_PASSES if chunks and missing > 1 else 1
                if not self._make_room(pages, queue[index + 1 :], idle):
                    break
            chunk = self._add_chunk(request, start, cached, stop)
            chunks[chunk.end, *setting] = chunk
            budget -= states.add_run(start, chunk.end, request) if states else len(chunk.tokens)
        return list(chunks.values())

    def _add_chunk(self, request: Request, start: Prefix, cached: Prefix, stop: int) -> Chunk:
        new_tokens = request.tokens[cached.length : stop]
        spans = self.cache.reserve(cached, len(new_tokens))
        end = self.cache.fill(cached, spans, new_tokens) if spans else cached.cut_to(stop)
        chunk = Chunk(start, end, request.tokens[start.length : stop], spans)
        request.cached = end
        if stop == len(request.tokens):
            chunk.requests.append(request)
        if not request.ids:
            request.prefilled += len(chunk.tokens)
        return chunk
