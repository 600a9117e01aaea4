from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from random_models import as_sequences, random_episodes

from mtrl_jax.algorithms.batch import build_batch
from mtrl_jax.algorithms.packing import TARGETS_PER_TOKEN, all_rows, pack, share_out
from mtrl_jax.algorithms.sequences import episode_sequences, extend_turns
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Sample, Trajectory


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
        row for share in share_out(as_sequences(episodes), parts) for row in pack(share, length)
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
    sequences = [episode_sequences([turn], [1], 1)[0] for turn in turns]
    assert sum(map(len, all_rows(pack(sequences, 1024)))) == 3000 + 32 * 100
    assert [len(share) for share in share_out(sequences, 4)] == [8] * 4


def test_thousands_of_identical_episodes_fit():
    rows = pack(episode_sequences([sample([1, 2], [3, 4, 5])], [1], 1) * 2000, 64)
    assert sum(len(row.targets.label) for row in all_rows(rows)) == 6000


def test_a_branched_episode_counts_once():
    whole = Trajectory([sample([1], [2])], [1.0])
    branched = Trajectory([sample([start], [2]) for start in (3, 4, 5)], [0.0, 0.0, 0.0])
    recipe = Recipe(group_size=2, global_batch_size=1, advantage_normalization=False)
    batch = build_batch(recipe, [[whole, branched]])
    assert [s.targets.advantage.tolist() for s in batch.trained] == [[0.5], [-0.5], [-0.5], [-0.5]]


def test_a_turn_that_drew_the_reminder_is_never_reinforced():
    turns = [sample([1], [2]), sample([1, 2, 3], [4])]
    group = [Trajectory(turns, [0, reward], lapses=[0]) for reward in (1, 0)]
    recipe = Recipe(group_size=2, global_batch_size=1, max_turns=2, advantage_normalization=False)
    assert build_batch(recipe, [group]).advantages.tolist() == [[[0, 0.5], [-0.5, -0.5]]]


def test_skipped_episodes_stay_in_the_denominator():
    def group(*rewards):
        return [Trajectory([sample([1], [2, 3])], [reward]) for reward in rewards]

    batch = build_batch(Recipe(group_size=2, global_batch_size=2), [group(1, 0), group(1, 1)])
    assert [sequence.targets.weight.tolist() for sequence in batch.trained] == [[1 / 8] * 2] * 2


def test_only_the_answers_of_a_group_that_lags_are_explored():
    turns = [sample([1], [2]), sample([1, 2, 3], [4, 5, 6])]
    groups = [[Trajectory(turns, [0, r], answer_start=1)] * 2 for r in (1, 0.9, 0)]
    keys = {"group_size": 2, "global_batch_size": 3, "max_turns": 2}
    batch = build_batch(Recipe(exploration_coef=1, **keys), groups)
    assert [s.targets.explored.tolist() for s in batch.trained] == [[0, 0, 1, 1]] * 2
    assert not build_batch(Recipe(**keys), groups).trained
