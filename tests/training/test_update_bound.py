"""The bound on how far one update moves the policy."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_models import as_batch, flat, plain_logprobs, random_episodes, random_learner

from mtrl_jax.algorithms.update_bound import fit_to_bound, token_kl


@given(st.integers(0, 10**6))
def test_token_kl_lies_between_zero_and_the_kl_over_the_vocabulary(seed):
    before, after = np.random.default_rng(seed).dirichlet(np.ones(5), 2)
    ours = token_kl(np.log(before), np.log(after))
    assert 0 <= ours.min() <= ours.max() <= (before * np.log(before / after)).sum() + 1e-12


def test_token_kl_sees_a_certain_token_lose_its_place():
    assert token_kl(np.zeros(2), np.log([1, 0.5])) == pytest.approx([0, np.log(2)], abs=1e-5)


@given(st.floats(1e-4, 1e4), st.floats(1, 4), st.floats(0, 1), st.floats(0, 0.01))
def test_the_share_that_is_taken_was_measured_within_the_bound(full, power, share, kl):
    def kl_at(share):
        return full * share**power

    share, kl = fit_to_bound(kl_at, 0.01, (share, kl))
    assert 0 <= share <= 1 and kl == kl_at(share) <= 0.01


def test_an_update_that_no_share_makes_safe_is_not_taken():
    assert fit_to_bound(lambda _: np.nan, 0.01) == (0, 0)


@pytest.mark.parametrize("is_on_policy", [True, False])
@pytest.mark.parametrize(("rate", "bound"), [(1e-4, 0.002), (0.3, 0.002), (0.3, np.inf)])
def test_the_logged_kl_is_that_of_the_weights_that_were_kept(rate, bound, is_on_policy):
    learner, episodes = random_learner(), random_episodes(4)
    start = learner.policy.weights
    if is_on_policy:
        episodes = [
            ([replace(t, logprobs=plain_logprobs(start, t).tolist()) for t in turns], advantages)
            for turns, advantages in episodes
        ]
    # Otherwise they are another model's episodes, with this policy's version number.
    options = {"scale": rate, "max_kl": bound, "sampled_by_policy": is_on_policy}
    logged = learner.step(as_batch(episodes), "importance_sampling", **options)

    before, after = (
        np.concatenate([plain_logprobs(weights, t) for turns, _ in episodes for t in turns])
        for weights in (start, learner.policy.weights)
    )
    assert logged["update_kl"] == pytest.approx(token_kl(before, after).mean(), rel=0.02)
    assert (logged["update_kl"] > 0.002) == (bound == np.inf)
    assert (logged["update_scale"] < 1) == (rate == 0.3 and bound < np.inf)
    # Adam's first step moves each weight by the rate.
    moved = np.abs(flat(learner.policy.weights) - flat(start)).max()
    assert moved == pytest.approx(rate * logged["update_scale"], rel=0.01)
