from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from random_models import as_batch, random_episodes

from mtrl_jax.algorithms.packing import TARGETS_PER_TOKEN, all_rows, pack, share_out
from mtrl_jax.algorithms.sequences import extend_turns, training_sequences
from mtrl_jax.records import Sample


def sample(prompt, ids):
    return Sample(prompt, ids, [0.0] * len(ids))


def contexts(rows, above=()):
    """Each target as (the tokens that it sees, its label)."""
    for row in rows:
        assert row.depth == len(above)
        nodes = np.arange(len(row))
        for source, label in zip(row.targets.source, row.targets.label, strict=True):
            visible = (nodes <= source) & (source < row.tree.subtree_end)
            assert row.tree.depths[visible].tolist() == list(range(visible.sum()))
            yield (*above, *row.tree.values[visible].tolist()), label
        yield from contexts(row.children, (*above, *row.tree.values.tolist()))


@given(st.integers(0, 10**6), st.sampled_from([8, 16, 64, 512]), st.integers(1, 4))
def test_each_sampled_token_is_a_target_once_in_its_own_context(seed, length, parts):
    episodes = random_episodes(seed)
    rows = [
        row
        for share in share_out(as_batch(episodes).sequences, parts)
        for row in pack(share, length)
    ]
    expected = [
        ((*turn.prompt_ids, *turn.ids[:index]), label)
        for samples, _ in episodes
        for turn in samples
        for index, label in enumerate(turn.ids)
    ]
    assert Counter(contexts(rows)) == Counter(expected)
    assert all(len(row) <= length for row in all_rows(rows))
    assert all(len(row.targets.source) <= TARGETS_PER_TOKEN * length for row in all_rows(rows))


def test_a_prompt_extends_or_branches():
    first = sample([1, 2], [7, 8, 3])
    assert extend_turns([first, sample([1, 2, 7, 8, 3, 4], [5])]) == [[0, 1]]
    assert extend_turns([first, sample([1, 2, 3, 4], [5])]) == [[0], [1]]


def test_a_long_prefix_is_paid_for_once():
    turns = [sample([9] * 3000 + [member], [member] * 100) for member in range(32)]
    sequences = training_sequences([[turn] for turn in turns])
    assert sum(map(len, all_rows(pack(sequences, 1024)))) == 3000 + 32 * 100
    assert [len(share) for share in share_out(sequences, 4)] == [8] * 4


def test_thousands_of_identical_episodes_fit():
    rows = pack(training_sequences([[sample([1, 2], [3, 4, 5])]] * 2000), 64)
    assert sum(len(row.targets.label) for row in all_rows(rows)) == 6000
