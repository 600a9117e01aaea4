import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtrl_jax import Objective, UserError
from mtrl_jax.algorithms.batch import batch_of_trajectories, token_weights
from mtrl_jax.records import Sample, Trajectory
from mtrl_jax.settings import BatchSettings


def sample(prompt, ids):
    return Sample(prompt, ids, [0.0] * len(ids))


def batch_of(groups, **keys):
    return batch_of_trajectories(groups, BatchSettings(**keys), max_turns=3)


def group(*rewards):
    """None is an episode that failed."""
    turns = [sample([1], [2, 3])]
    return [Trajectory((), ()) if r is None else Trajectory(turns, [r]) for r in rewards]


def test_a_branched_episode_counts_once():
    whole = Trajectory([sample([1], [2])], [1.0])
    branched = Trajectory([sample([start], [2]) for start in (3, 4, 5)], [0.0, 0.0, 0.0])
    batch = batch_of([[whole, branched]], advantage_normalization=False)
    assert (len(batch.sequences), batch.tokens.turn.tolist()) == (4, [0, 0, 1, 2])
    assert batch.tokens.advantages.tolist() == [0.5, -0.5, -0.5, -0.5]


def test_a_turn_that_drew_the_reminder_is_never_reinforced():
    turns = [sample([1], [2]), sample([1, 2, 3], [4])]
    reminded = [Trajectory(turns, [0, reward], lapses=[0]) for reward in (1, 0)]
    tokens = batch_of([reminded], advantage_normalization=False).tokens
    assert tokens.advantages.tolist() == [0, 0.5, -0.5, -0.5]


def test_skipped_episodes_stay_in_the_denominator_and_failed_ones_do_not():
    tokens = batch_of([group(1, None, 0), group(1, 1)]).tokens
    assert tokens.weights[Objective().can_teach(tokens)].tolist() == [1 / 8] * 4
    assert (tokens.episodes, tokens.group.tolist()) == (4, [0] * 4 + [1] * 4)


def test_aggregations():
    lengths = np.array([1, 3, 0])
    assert (token_weights("token_mean", lengths) @ [4, 3, 0]) == 1.75
    assert (token_weights("episode_mean", lengths) @ [4, 3, 0]) == 2.5
    assert (token_weights("token_sum", lengths) @ [4, 3, 0]) == 7


def test_only_the_answers_of_a_group_that_lags_are_explored():
    turns = [sample([1], [2]), sample([1, 2, 3], [4, 5, 6])]
    tokens = batch_of([[Trajectory(turns, [0, r], answer_start=1)] * 2 for r in (1, 0.9, 0)]).tokens
    taught = Objective(exploration_coef=1).can_teach(tokens)
    assert taught.tolist() == [0] * 16 + [0, 0, 1, 1] * 2
    assert not Objective().can_teach(tokens).any()


@pytest.mark.parametrize(
    ("bests", "target", "explored"),
    [
        ((0.6, 0.6), None, [0, 0]),
        ((0.6, 0.6), 1, [1, 1]),
        ((1, 0.95, 0.6), 1, [0, 0, 1]),
        ((1, 1), 1, [0, 0]),
        ((2, 1), 1, [0, 1]),
        ((-3, -3), 0, [1, 1]),
    ],
)
def test_groups_lag_behind_a_target_that_none_of_them_reaches(bests, target, explored):
    groups = [[Trajectory([sample([1], [2])], [best], answer_start=0)] for best in bests]
    assert batch_of(groups, exploration_target=target).tokens.explored.tolist() == explored


@given(
    st.lists(st.lists(st.sampled_from([0, 1, None]), min_size=3, max_size=3), max_size=8),
    st.integers(1, 5),
)
def test_parts_hold_whole_groups_and_share_out_the_signal(rewards, count):
    batch = batch_of([group(*own) for own in rewards])
    parts, whole = batch.split(count), batch.tokens
    groups = [own for part in parts for own in set(part.tokens.group)]
    assert len(parts) <= count and sorted(groups) == sorted(set(whole.group))
    assert sum(len(part.samples) for part in parts) == len(batch.samples)
    for part in parts:
        assert part.tokens.advantages.any() == whole.advantages.any()
        assert set(part.tokens.episode) == set(range(part.tokens.episodes))
    assert np.mean([p.tokens.weights.sum() for p in parts]) == pytest.approx(whole.weights.sum())


def test_a_sample_of_a_batch_spreads_over_its_groups():
    watched = batch_of([group(1, 0, 0), group(None, 1, 0), group(1, 1, 1)]).across_groups(4)
    assert watched.tokens.group[::2].tolist() == [0, 0, 1, 2]


def test_a_column_needs_a_value_for_each_token():
    with pytest.raises(UserError, match=r"cost has shape \(2,\), and the batch 4 tokens"):
        batch_of([group(1, 0)]).with_columns(cost=[1, 2])


def test_episodes_are_selected_by_number_or_by_mask():
    batch = batch_of([group(0, 1, 2, 4)])
    by_mask, by_number = batch.select(np.array([False, False, True, True])), batch.select([3, 2])
    assert by_mask.tokens.advantages.tolist() == batch.tokens.advantages[4:].tolist()
    assert by_number.tokens.advantages.tolist() == by_mask.tokens.advantages.tolist()
    with pytest.raises(IndexError):
        batch.select([4])


@pytest.mark.parametrize("name", ["kl_coef", "entropy_coef", "exploration_coef"])
@pytest.mark.parametrize("value", ["2", -1, np.nan, np.inf])
def test_an_objective_refuses_the_coefficients_that_a_recipe_does(name, value):
    with pytest.raises(UserError, match=f"{name} should be a finite number"):
        Objective(**{name: value})


@pytest.mark.parametrize(("low", "high"), [(0.2, 0.28), (1.2, 0.8), (None, 0), (-1, None)])
def test_bounds_that_would_clip_a_ratio_of_one_are_refused(low, high):
    with pytest.raises(UserError, match="the ratio itself"):
        Objective("ppo", clip_low=low, clip_high=high)
