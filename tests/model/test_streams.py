import threading

import numpy as np
import pytest
from random_models import as_batch, random_episodes

from mtrl_jax.algorithms.packing import pack, walk
from mtrl_jax.model.streams import Streams, share_by_cost
from mtrl_jax.training.passes import _in_two


def test_shares_cost_about_the_same():
    assert share_by_cost("abcde", [1, 5, 2, 3, 1], 2) == [["b", "a"], ["d", "c", "e"]]


def test_series_run_at_once_and_each_in_order():
    both = threading.Barrier(2, timeout=10)

    def step(state, item):
        both.wait()
        return state + item

    assert Streams().fold(step, ["ab", "cd"], ["1", "2"]) == ["1ab", "2cd"]


def test_an_interrupt_ends_the_other_series_too():
    done, interrupted, streams = [], threading.Event(), Streams()

    def step(state, item):
        if item is None:
            raise KeyboardInterrupt
        interrupted.wait(10)
        done.append(item)

    with pytest.raises(KeyboardInterrupt):
        streams.fold(step, [[None], [1, 2, 3]], [None, None])
    interrupted.set()
    streams.fold(step, [[], []], [None, None])
    assert done in ([], [1])


def test_two_streams_make_each_move_once_and_share_most_batches():
    is_shared = []
    for seed in range(20):
        rows = pack(as_batch(random_episodes(seed)).sequences, 32)
        phases = [list(map(list, walks)) for walks in _in_two(rows)]
        made = [(id(row), entering) for walks in phases for own in walks for row, entering in own]
        assert sorted(made) == sorted((id(row), entering) for row, entering in walk(rows))
        is_shared.append(any(len(walks) == 2 for walks in phases))
    assert np.mean(is_shared) > 0.5
