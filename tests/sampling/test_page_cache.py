import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mtrl_jax.sampling.page_cache import PageCache


def read_back(cache, memory, prefix):
    """The tokens that attention would see, from what was written to the slots."""
    path = prefix.page.path
    counts = [*np.diff(cache.starts[path]), prefix.used]
    return [
        memory[4 * page + n] for page, count in zip(path, counts, strict=True) for n in range(count)
    ]


@settings(max_examples=200)
@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=20), st.integers(0, 5))))
def test_a_cached_prefix_always_holds_its_tokens(sequences):
    cache, memory, known = PageCache(12, 4), {}, []
    for tokens, unused in sequences:
        cache.tick()
        cached = cache.match(cache.root, tokens)
        cache.touch(cached)
        new = tokens[cached.length :]
        pages = cache.pages_needed(cached, len(new) + unused)
        if not cache.has_free(pages) and not cache.evict(pages, 1, []):
            continue
        spans = cache.reserve(cached, len(new) + unused)
        memory |= zip(cache.slots(spans), new + ["a rejected draft"] * unused, strict=True)
        known.append((cache.fill(cached, spans, new), tokens))
        assert cache.match(cache.root, tokens) == known[-1][0]
        for prefix, earlier in known:
            assert prefix.page.is_evicted or read_back(cache, memory, prefix) == earlier
    cache.clear()
    assert cache.has_free(12) and not cache.root.page.children


def test_a_waiting_requests_pages_are_evicted_last():
    cache, ends = PageCache(3, 4), []
    for token in range(3):
        cache.tick()
        ends.append(cache.fill(cache.root, cache.reserve(cache.root, 4), [token] * 4))
    assert not cache.evict(3, 1, [])
    assert cache.evict(1, 1, waiting=ends[:1])
    assert [end.page.is_evicted for end in ends] == [False, True, False]
