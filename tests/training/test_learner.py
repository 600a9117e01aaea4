import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import (
    FAMILIES,
    LONGEST,
    SMALL,
    as_batch,
    flat,
    gradient_inputs,
    plain_scores,
    random_episodes,
    random_learner,
    random_policy,
    random_weights,
    reference_config,
)

from mtrl_jax import Learner, Objective, UserError
from mtrl_jax.algorithms.optimizer import adam
from mtrl_jax.algorithms.packing import all_rows, pack
from mtrl_jax.model.reference import reference_logits
from mtrl_jax.model.transformer import split_trainable
from mtrl_jax.records import Sample
from mtrl_jax.settings import OptimizerSettings
from mtrl_jax.training.learner import apply_update

OBJECTIVE = Objective("importance_sampling")


@partial(jax.jit, static_argnums=0)
def turn_gradient(config, weights, tokens, is_target, sampling_logprobs, advantage):
    trainable, frozen = split_trainable(weights)

    def loss(trainable):
        logits = reference_logits(config, trainable | frozen, tokens) / 0.7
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


def episode_by_episode(episodes, loss_of_episode):
    """The gradient of the mean of `loss_of_episode(scores, is_reply, samples, advantages)`."""
    trainable, frozen = split_trainable(random_weights(SMALL))

    def loss(trainable):
        total = 0
        for samples, advantages in episodes:
            turns = [plain_scores(trainable | frozen, turn) for turn in samples]
            scores, is_reply = (jnp.stack(part) for part in zip(*turns, strict=True))
            total += loss_of_episode(scores, is_reply, samples, advantages)
        return total / len(episodes)

    return flat(jax.grad(loss)(trainable))


def is_close(gradient, expected, share=1e-4):
    return np.abs(flat(gradient) - expected).max() < share * np.abs(expected).max()


@pytest.mark.parametrize(
    ("config", "row_length"), [(SMALL, 64), (replace(SMALL, lora_rank=0, remat=True), 256)]
)
@settings(max_examples=20)
@given(st.integers(0, 10**6))
def test_the_packed_gradient_is_the_turn_by_turn_one(config, row_length, seed):
    episodes, learner = random_episodes(seed), random_learner(config, row_length, temperature=0.7)
    gradient, _ = learner.gradient(as_batch(episodes), OBJECTIVE)
    assert is_close(gradient, turn_by_turn(config, episodes))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_packed_gradient_is_the_turn_by_turn_one(family):
    config = replace(reference_config(family), lora_rank=0)
    learner, levels = random_learner(config, temperature=0.7), set()
    learner.policy.passes.row_length = 32
    for episodes in map(random_episodes, range(4)):
        batch = as_batch(episodes)
        levels |= {row.level for row in all_rows(pack(batch.sequences, 32))}
        # The last bit of a recurrent model's random weights already moves its gradient by 1e-4.
        assert is_close(learner.gradient(batch, OBJECTIVE)[0], turn_by_turn(config, episodes), 5e-4)
    assert max(levels) >= 4, "no trunk lies on another"


@pytest.mark.parametrize("seed", [2, 3])
def test_gspo_through_the_tree_is_gspo_episode_by_episode(seed):
    """Away from the old weights, so that the ratios differ and some are clipped."""
    episodes = [(turns, np.full(len(turns), own[0])) for turns, own in random_episodes(seed)]
    old, learner, batch = random_policy(salt="old"), random_learner(), as_batch(episodes)
    old = learner.policy.with_weights(old.trainable)
    learner.policy.passes.row_length = 16
    rows = all_rows(pack(batch.sequences, 16))
    homes = [set(batch.tokens.episode[row.targets.number]) for row in rows]
    assert sum(map(len, homes)) > len(episodes), "no episode spans rows"
    old_logprobs = old.score(batch)[0]
    ratios = np.exp(batch.tokens.episode_mean(learner.policy.score(batch)[0] - old_logprobs))
    high = float(np.exp(np.quantile(np.abs(np.log(ratios)), 0.55)))
    low = 1 / high

    def gspo(scores, is_reply, samples, advantages):
        before = jnp.stack([plain_scores(old.weights, turn)[0][0] for turn in samples])
        ratio = jnp.exp((scores[:, 0] - before).mean(where=is_reply))
        return -jnp.minimum(ratio * advantages[0], jnp.clip(ratio, low, high) * advantages[0])

    batch = batch.with_tokens(old_logprobs=old_logprobs, sampling_logprobs=old_logprobs)
    objective = Objective("gspo", clip_low=low, clip_high=high)
    gradient, metrics = learner._gradient(batch, objective, keeps_old=True)
    assert is_close(gradient, episode_by_episode(episodes, gspo))
    assert 0 < metrics["clip_frac"] < 1


def test_a_batch_loss_gets_entropies_the_reference_and_columns_and_logs_its_metrics():
    def mine(tokens):
        lead = tokens.episode_sum(tokens.logprobs - tokens.reference_logprobs)
        last_turns = tokens.entropies * (tokens.turn == 1) * tokens.columns["bonus"]
        losses = jax.nn.softplus(lead) - tokens.episode_sum(last_turns)
        return losses.mean(), {"episodes": tokens.episodes}

    def plainly(scores, is_reply, samples, _):
        before = jnp.stack([plain_scores(reference.weights, turn)[0][0] for turn in samples])
        bonus = 3 * scores[1:2, 1].sum(where=is_reply[1:2])
        return jax.nn.softplus((scores[:, 0] - before).sum(where=is_reply)) - bonus

    episodes, reference = random_episodes(3), random_policy(salt="other")
    batch = as_batch(episodes)
    batch = batch.with_advantages(0 * batch.tokens.advantages)
    batch = batch.with_columns(bonus=np.full(len(batch.tokens.turn), 3))
    gradient, metrics = random_learner(reference=reference).gradient(batch, mine)
    assert is_close(gradient, episode_by_episode(episodes, plainly))
    assert metrics["loss_metrics/episodes"] == len(episodes)
    with pytest.raises(UserError, match="needs a reference"):
        random_learner().gradient(batch, mine)


def test_the_gradient_does_not_depend_on_the_cut():
    batch, learner = as_batch(random_episodes(3)), random_learner()
    whole = flat(learner.gradient(batch, OBJECTIVE)[0])
    for learner.policy.passes.row_length in (32, 16):
        assert flat(learner.gradient(batch, OBJECTIVE)[0]) == pytest.approx(whole, abs=1e-5)


def test_a_prefix_that_was_just_scored_with_these_weights_does_not_go_forward_again(monkeypatch):
    def forward_passes(policy):
        calls.clear()
        return flat(Learner(policy, optax.sgd(1)).gradient(batch, OBJECTIVE)[0]), len(calls)

    episodes = [([Sample([5] * 60 + [n] * 30, [1], [-3.0])], [n]) for n in (1, 2, 3)]
    policy, batch, calls = random_policy(), as_batch(episodes), []
    other = policy.with_weights(random_policy(salt="other").trainable)
    forward_passes(policy)
    score = policy.passes.score_step(False)
    monkeypatch.setattr(
        policy.passes, "score_step", lambda _: lambda *a: calls.append(1) or score(*a)
    )
    expected, count = forward_passes(policy)
    policy.score(batch)
    gradient, fewer = forward_passes(policy)
    assert np.array_equal(gradient, expected) and (count, fewer) == (1, 0)
    assert forward_passes(other)[1] == 1


def test_a_sequence_ends_at_its_last_token_with_an_advantage():
    turns = [Sample([1] * 9, [2], [-3.0]), Sample([1] * 9 + [2] * 30, [3], [-3.0])]
    episodes, learner = [(turns, [1.0, 0.0])], random_learner(temperature=0.7)
    gradient, metrics = learner.gradient(as_batch(episodes), OBJECTIVE)
    assert metrics["tokens_computed"] == 9 and is_close(gradient, turn_by_turn(SMALL, episodes))


def test_bfloat16_is_close_and_keeps_trained_weights_in_float32():
    episodes = random_episodes(5)
    learner = random_learner(replace(SMALL, dtype="bfloat16"), temperature=0.7)
    gradient = flat(learner.gradient(as_batch(episodes), OBJECTIVE)[0])
    expected = turn_by_turn(SMALL, episodes)
    assert np.linalg.norm(gradient - expected) < 0.1 * np.linalg.norm(expected)
    assert flat(learner.policy.trainable).dtype == np.float32

    optimizer, weight = adam(OptimizerSettings()), jnp.array([0.02])
    update, state = jax.jit(partial(apply_update, optimizer)), optimizer.init(weight)
    for _ in range(1000):
        weight, state, _ = update(weight, state, jnp.ones(1), 1e-6)
    assert float(weight[0]) == pytest.approx(0.019, abs=1e-5)


@pytest.mark.parametrize("prefix", [[], [5] * 100], ids=["in one row", "below a trunk"])
def test_packed_episodes_do_not_see_each_other(prefix):
    def logprobs_beside(neighbour):
        return random_policy().logprobs([[*prefix, 1, 2, 3, 4], [*prefix, *neighbour, 4]])[0]

    first, *others = map(logprobs_beside, ([0, 7, 7], [1, 2, 0, 9], [40] * 20))
    assert all(own == pytest.approx(first, rel=1e-5) for own in others)


@pytest.mark.parametrize("loss", ["importance_sampling", "gspo"])
@pytest.mark.parametrize("advantage", [None, 0.0, np.nan, 3e38])
def test_an_empty_or_non_finite_step_changes_nothing(advantage, loss):
    learner = random_learner()
    learner.step(as_batch(random_episodes(1)), OBJECTIVE, scale=0.01)
    before = flat(learner.state)
    episodes = [] if advantage is None else [([Sample([1], [2], [-9.0])], [advantage])]
    assert learner.step(as_batch(episodes), loss, scale=0.01)["update_skipped"] == bool(advantage)
    assert np.array_equal(flat(learner.state), before)


def test_a_token_loss_that_needs_no_advantage_is_not_skipped():
    batch = as_batch([(turns, 0 * own) for turns, own in random_episodes(1)])
    assert random_learner().gradient(batch, OBJECTIVE)[1]["tokens_computed"] == 0
    assert flat(random_learner().gradient(batch, "cross_entropy")[0]).any()


def test_a_users_loss_gets_its_true_gradient_where_there_is_no_advantage():
    def floor(logprobs, sampling_logprobs, advantages):
        return -logprobs * advantages + jnp.maximum(-4.5 - logprobs, 0)

    batch = as_batch([(turns, 0 * own) for turns, own in random_episodes(1)])
    learner = random_learner()
    assert (learner.policy.score(batch)[0] < -4.5).any()
    expected, _ = learner.gradient(
        batch, jax.jit(lambda t: (t.weights * jnp.maximum(-4.5 - t.logprobs, 0)).sum())
    )
    assert flat(expected).any() and is_close(learner.gradient(batch, floor)[0], flat(expected))


def test_any_optax_optimizer_is_followed_exactly():
    learner, batch = random_learner(optimizer=optax.sgd(0.1)), as_batch(random_episodes(1))
    start, (gradient, _) = learner.policy, learner.gradient(batch, OBJECTIVE)
    learner.apply(gradient, scale=0.5)
    expected = flat(start.trainable) - 0.05 * flat(gradient)
    assert flat(learner.policy.trainable) == pytest.approx(expected, abs=1e-7)
    assert (start.version, learner.policy.version) == (0, 1)


def test_with_several_updates_ratios_are_clipped_and_the_losses_part_ways():
    batch = as_batch(random_episodes(0) + random_episodes(3))
    batch = batch.with_tokens(sampling_logprobs=random_policy().score(batch)[0])
    weights = {}
    bounds = {"gspo": {"clip_low": 0.9, "clip_high": 1.1}}
    for loss in ("importance_sampling", "ppo", "gspo"):
        learner, objective = random_learner(), Objective(loss, **bounds.get(loss, {}))
        assert learner.step(batch, objective, scale=0)["clip_frac"] == 0
        metrics = learner.step(batch, objective, updates=4, scale=0.05)
        assert (metrics["clip_frac"] > 0) == (loss != "importance_sampling")
        assert metrics["logprob_gap"] < 1e-5
        # GSPO clips one whole part of this batch, which then makes no optimizer step.
        assert learner.optimizer_state[1].count == (4 if loss == "gspo" else 5)
        weights[loss] = flat(learner.policy.trainable)
    for one, other in (("ppo", "gspo"), ("ppo", "importance_sampling")):
        assert np.abs(weights[one] - weights[other]).max() > 1e-3


def test_the_kl_penalty_starts_at_zero_and_pulls_back():
    learner, held = random_learner(reference=random_policy()), Objective(kl_coef=1.0)
    batch = as_batch([(turns, 0 * own) for turns, own in random_episodes(2)])
    assert learner.gradient(batch, held)[1]["loss"] == pytest.approx(0, abs=1e-6)
    learner.reference = learner.policy.with_weights(random_policy(salt="other").trainable)
    losses = [learner.step(batch, held, scale=0.01)["loss"] for _ in range(10)]
    assert 0 < losses[-1] < losses[0] / 2


@pytest.mark.parametrize("loss", ["importance_sampling", "gspo"])
def test_nothing_compiles_after_the_first_step(loss, caplog):
    def batch(seed):
        """Of one number of episodes, and a number of tokens within one power of two."""
        prompts = [[seed] * (40 * seed) + [n] * 9 for n in range(3)]
        return as_batch(
            [([Sample(p, [2] * (6 + seed), [-3.0] * (6 + seed))], [1.0]) for p in prompts]
        )

    learner = random_learner()
    learner.policy.passes.lengths = [32, 48, 64]
    learner.step(batch(4), loss, scale=0.01)
    with jax.log_compiles():
        for seed in range(5):
            learner.policy = replace(learner.policy, temperature=0.5 + seed)
            learner.step(batch(seed), loss, scale=0.001 * seed)
    assert "XLA compilation" not in caplog.text


def test_a_cpu_runs_every_product_of_the_bfloat16_backward_pass_in_bfloat16():
    """It widens the operands of those that its fast library cannot take."""
    policy, batch = (
        random_policy(replace(SMALL, dtype="bfloat16", lora_rank=16)),
        as_batch(random_episodes(0)),
    )
    step = policy.passes.gradient_step(OBJECTIVE, False)
    program = step.lower(*gradient_inputs(policy, batch)).compile()
    types = dict(re.findall(r"(%\S+) = (\w+)\[", text := program.as_text()))
    products = re.findall(r" dot\((%\S+), .*op_name=(\S+)", text)
    assert len(products) > 30
    assert not [name for operand, name in products if types[operand] != "bf16"]


def test_without_an_adapter_an_update_reuses_the_states_memory_and_leaves_the_users_gradient():
    learner = random_learner(replace(SMALL, lora_rank=0))
    gradient, _ = learner.gradient(as_batch(random_episodes(1)), OBJECTIVE)
    start, moments = learner.policy, learner.optimizer_state[1].mu
    learner.apply(gradient, 0.01)
    assert all(array.is_deleted() for array in jax.tree.leaves(moments))
    assert flat(gradient).any()
    assert not np.array_equal(flat(start.trainable), flat(learner.policy.trainable))


@pytest.mark.parametrize("length", [32, 64])
def test_the_smallest_micro_batch_trains_in_bfloat16(length):
    """With one tile and one block, XLA removes the loops that keep transposes out of products."""
    learner = random_learner(replace(SMALL, dtype="bfloat16"))
    learner.policy.passes.smallest_prefix, learner.policy.passes.lengths = 64, [length]
    episodes = [([Sample([1, 2, 3], [4, 5], [-3.0, -3.0])], [1.0])]
    assert flat(learner.gradient(as_batch(episodes), OBJECTIVE)[0]).any()
