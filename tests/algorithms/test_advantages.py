import inspect

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtrl_jax import UserError, compute_advantages
from mtrl_jax.algorithms.advantages import ESTIMATORS, NEED_GROUPS

jitted = jax.jit(compute_advantages, static_argnums=0)
CHECK_VALUES = {
    "none": (0, 0),
    "group_based": (1.499997, -0.499999),
    "best_of_group": (4, 0),
    "milestones": (4, 0),
    "rloo": (1, -1 / 3),
    "opo": (0.9, -0.1),
    "grpo_passk": (1.999996, 0),
    "gpg": (3, -1),
    "reinforce_pp": (2.984962, -0.331662),
    "reinforce_pp_baseline": (2.984962, -0.331662),
    "monte_carlo": (1, 0),
    "group_based_per_turn": (1.499997, -0.499999),
}


def one_group(method, rewards, counts=None, **options):
    rewards = np.reshape(rewards, (1, -1, 1))
    counts = np.ones(rewards.shape, int) if counts is None else np.reshape(counts, rewards.shape)
    return np.ravel(jitted(method, rewards, counts, **options))


@pytest.mark.parametrize("method", ESTIMATORS)
def test_check_values(method):
    first, others = CHECK_VALUES[method]
    advantages = one_group(method, [1.0, 0, 0, 0], [10, 20, 30, 40])
    assert advantages == pytest.approx([first, others, others, others], abs=2e-6)


@pytest.mark.parametrize("method", sorted(NEED_GROUPS))
def test_flat_groups_and_groups_of_one_give_exactly_zero(method):
    assert not one_group(method, [0.35] * 8, range(1, 9)).any()
    assert not one_group(method, [1.0, 0, 0, 0], [5, 0, 0, 0]).any()


@pytest.mark.parametrize("missing", [np.nan, np.inf, 0.0])
def test_a_failed_episode_is_absent_from_the_mean(missing):
    advantages = one_group("group_based", [-1, -0.5, missing], [1, 1, 0], normalize=False)
    assert advantages.tolist() == [-0.25, 0.25, 0]


@pytest.mark.parametrize("shift", [0, -5])
def test_the_best_episodes_share_the_weight_of_those_present(shift):
    rewards = np.array([0.75, 0.5, 0.75, -0.1, 0.5, 0.5, 9]) + shift
    advantages = one_group("best_of_group", rewards, [1, 1, 1, 1, 1, 1, 0])
    assert advantages.tolist() == [3, 0, 3, 0, 0, 0, 0]


def test_each_paid_turn_weighs_more_the_fewer_episodes_got_as_far():
    rewards = [[[0.1, 0, 0.1, 0.5], [0, 0.1, 0, -0.05], [0.1, 0.1, 0, 0], [9, 9, 9, 9]]]
    counts = [[[1] * 4] * 3 + [[0] * 4]]
    alone = compute_advantages("milestones", rewards, counts, gamma=0)[0]
    assert alone.tolist() == [[1, 0, 1.5, 3], [0, 1, 0, 0], [1, 1.5, 0, 0], [0] * 4]
    discounted = compute_advantages("milestones", rewards, counts, gamma=0.5)[0]
    assert discounted[0].tolist() == [1.75, 1.5, 3, 3]


def test_milestones_are_best_of_group_when_only_the_end_pays_0_or_1():
    rewards = np.zeros((40, 4, 3))
    rewards[..., -1] = np.random.default_rng(0).integers(0, 2, (40, 4))
    both = [jitted(name, rewards, rewards * 0 + 1) for name in ("milestones", "best_of_group")]
    assert both[0].any() and (both[0] == both[1]).all()


@pytest.mark.parametrize("method", ["group_based", "grpo_passk", "reinforce_pp_baseline"])
def test_totals_that_differ_only_by_rounding_are_equal(method):
    rewards = np.float32([[[0.1] * 7, [0.7] + [0] * 6]])
    assert len(set(np.ravel(jax.numpy.sum(rewards, -1)))) == 2
    assert not compute_advantages(method, rewards, np.ones((1, 2, 7), int)).any()


def test_returns_are_discounted_by_turn():
    advantages = compute_advantages("monte_carlo", [[[1, 0, 4, 9]]], [[[50, 1, 7, 0]]], gamma=0.5)
    assert advantages.tolist() == [[[2, 2, 4, 0]]]


def test_each_turn_is_compared_among_the_episodes_that_have_it():
    rewards, counts = [[[0, 1], [0, 0], [2, 0]]], [[[1, 1], [1, 1], [1, 0]]]
    advantages = compute_advantages("group_based_per_turn", rewards, counts, normalize=False)
    assert advantages.tolist() == [[[0, 0.5], [-1, -0.5], [1, 0]]]


def test_pass_at_k_gives_nothing_to_a_tie():
    assert not one_group("grpo_passk", [1.0, 1, 0, 0]).any()


@pytest.mark.parametrize("method", ESTIMATORS)
@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_padding_and_order_change_nothing(method, seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 30, (2, 4, 3)) * (np.arange(3) < rng.integers(0, 4, (2, 4, 1)))
    rewards = np.where(counts, rng.standard_normal(counts.shape), np.nan)
    order, padding = rng.permutation(4), ((0, 1), (0, 2), (0, 1))
    padded = jitted(method, np.pad(rewards[:, order], padding), np.pad(counts[:, order], padding))
    expected = np.pad(np.asarray(jitted(method, rewards, counts))[:, order], padding)
    assert np.asarray(padded) == pytest.approx(expected, abs=1e-4)


def test_a_users_estimator_by_import_path(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def double(rewards, counts):\n    return 2 * rewards.sum(-1)"
    )
    assert compute_advantages("mine.py:double", [[[1, 2]]], [[[1, 1]]]).tolist() == [[[6, 6]]]
    with pytest.raises(UserError, match="Did you mean 'rloo'"):
        compute_advantages("rlo", [[[1]]], [[[1]]])


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_built_in_estimator_can_be_called_as_a_users_is(name):
    def copy(rewards, counts):
        named = inspect.signature(ESTIMATORS[name]).parameters
        options = {key: 1 for key in ("gamma", "normalize") if key in named}
        return ESTIMATORS[name](rewards, counts, **options)

    batch = [[[1], [1]], [[0], [0]], [[0], [1]]], np.ones((3, 2, 1), int)
    assert np.allclose(compute_advantages(copy, *batch), compute_advantages(name, *batch))


def test_milestones_teach_nothing_where_all_get_equally_far_on_other_turns():
    rewards, counts = [[[0, 1, 0], [0, 0, 1]]], [[[1, 1, 0], [1, 1, 1]]]
    assert not compute_advantages("milestones", rewards, counts).any()
