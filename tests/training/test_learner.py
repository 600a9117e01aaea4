from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import SMALL, as_sequences, flat, plain_logits, random_episodes, random_weights

from mtrl_jax.algorithms.losses import Objective, importance_sampling
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import split_trainable
from mtrl_jax.records import Sample
from mtrl_jax.training.learner import Adam, Learner, apply_update

OBJECTIVE = Objective(loss=importance_sampling)
LONGEST = 256


def new_learner(config=SMALL, row_length=64, every_length=False):
    learner = Learner(config, random_weights(config), Adam(), row_length, Placement.local())
    # Fewer shapes, so fewer seconds of compiling.
    learner._trunk_capacity = LONGEST
    learner._lengths = learner._lengths if every_length else [row_length]
    return learner


@partial(jax.jit, static_argnums=0)
def turn_gradient(config, weights, tokens, is_target, sampling_logprobs, advantage):
    trainable, frozen = split_trainable(weights)

    def loss(trainable):
        logits = plain_logits(config, trainable | frozen, tokens) / 0.7
        logprobs = jax.nn.log_softmax(logits)[jnp.arange(LONGEST), jnp.roll(tokens, -1)]
        return -0.02 * advantage * (is_target * jnp.exp(logprobs - sampling_logprobs)).sum()

    return jax.grad(loss)(trainable)


def turn_by_turn(config, episodes):
    total, weights = 0, random_weights(config)
    for samples, advantages in episodes:
        for turn, advantage in zip(samples, advantages, strict=True):
            tokens = np.array([*turn.prompt_ids, *turn.ids])
            around = len(turn.prompt_ids) - 1, LONGEST + 1 - len(tokens)
            targets = np.pad(np.ones(len(turn.ids)), around), np.pad(turn.logprobs, around)
            padded = np.pad(tokens, (0, LONGEST - len(tokens)))
            total += flat(turn_gradient(config, weights, padded, *targets, advantage))
    return total


@pytest.mark.parametrize(
    ("config", "row_length"), [(SMALL, 64), (replace(SMALL, lora_rank=0, remat=True), 256)]
)
@settings(max_examples=20)
@given(st.integers(0, 10**6))
def test_the_packed_gradient_is_the_turn_by_turn_one(config, row_length, seed):
    episodes = random_episodes(seed)
    gradient, _ = new_learner(config, row_length).gradient(as_sequences(episodes), OBJECTIVE, 0.7)
    expected = turn_by_turn(config, episodes)
    assert np.abs(flat(gradient) - expected).max() < 1e-4 * np.abs(expected).max()


def test_the_gradient_does_not_depend_on_the_cut():
    sequences, learner = as_sequences(random_episodes(3)), new_learner()
    whole = flat(learner.gradient(sequences, OBJECTIVE)[0])
    for learner.row_length in (32, 16):
        assert flat(learner.gradient(sequences, OBJECTIVE)[0]) == pytest.approx(whole, abs=1e-5)


def test_bfloat16_is_close_and_keeps_trained_weights_in_float32():
    episodes, learner = random_episodes(5), new_learner(replace(SMALL, dtype="bfloat16"))
    gradient, expected = (
        flat(learner.gradient(as_sequences(episodes), OBJECTIVE, 0.7)[0]),
        turn_by_turn(SMALL, episodes),
    )
    assert np.linalg.norm(gradient - expected) < 0.1 * np.linalg.norm(expected)
    assert flat(learner.trainable).dtype == np.float32

    weight, update = jnp.array([0.02]), jax.jit(partial(apply_update, Adam()))
    state = Adam().transform().init(weight)
    for _ in range(1000):
        weight, state, *_ = update(weight, state, jnp.ones(1), 1e-6)
    assert float(weight[0]) == pytest.approx(0.019, abs=1e-5)


@pytest.mark.parametrize("prefix", [[], [5] * 100], ids=["in one row", "below a trunk"])
def test_packed_episodes_do_not_see_each_other(prefix):
    def loss_beside(neighbour):
        own = as_sequences([([Sample([*prefix, 1, 2, 3], [4, 5], [-3.0, -3.0])], [1.0])])
        other = as_sequences([([Sample([*prefix, *neighbour], [4], [0.0])], [0.0])])
        return new_learner().gradient(own + other, OBJECTIVE)[1]["loss"]

    losses = [loss_beside(tokens) for tokens in ([0, 7, 7], [1, 2, 0, 9], [40] * 20)]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-5)


@pytest.mark.parametrize("advantage", [None, np.nan, 1e38])
def test_an_empty_or_non_finite_step_changes_nothing(advantage):
    learner = new_learner()
    learner.step(as_sequences(random_episodes(1)), OBJECTIVE, 0.01)
    before = flat((learner.trainable, learner.optimizer_state))
    episodes = [([Sample([1], [2], [-9.0])], [advantage])] if advantage else []
    assert learner.step(as_sequences(episodes), OBJECTIVE, 0.01)["update_skipped"] == bool(
        advantage
    )
    assert np.array_equal(flat((learner.trainable, learner.optimizer_state)), before)


def test_the_kl_penalty_starts_at_zero_and_pulls_back():
    learner, held = new_learner(), Objective(kl_coef=1.0)
    sequences = as_sequences(
        [(samples, 0 * advantages) for samples, advantages in random_episodes(2)]
    )
    learner.reference = learner.trainable
    assert learner.gradient(sequences, held)[1]["loss"] == pytest.approx(0, abs=1e-6)
    learner.reference = split_trainable(random_weights(SMALL, "other"))[0]
    losses = [learner.step(sequences, held, 0.01)["loss"] for _ in range(10)]
    assert 0 < losses[-1] < losses[0] / 2


def test_nothing_compiles_after_the_first_step(caplog):
    learner = new_learner(every_length=True)
    learner.step(
        as_sequences([([Sample([1], [2], [-3.0])], [1.0])]), OBJECTIVE.replace(imitate=True), 0.01
    )
    with jax.log_compiles():
        for seed in range(5):
            learner.step(
                as_sequences(random_episodes(seed))[seed:], OBJECTIVE, 0.001 * seed, 0.5 + seed
            )
    assert "XLA compilation" not in caplog.text
