"""The public pieces, used as a researcher's script would."""

import re
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from helpers import ROOT, only_on_a_cpu
from random_models import flat

import mtrl_jax
from mtrl_jax import (
    Learner,
    Task,
    UserError,
    build_batch,
    distill,
    load_policy,
    open_collector,
    read_episodes,
)
from mtrl_jax.model.reference import reference_logits


@pytest.fixture(scope="module")
def start(tiny_run):
    return load_policy(tiny_run, checkpoint=0)


@pytest.fixture(scope="module")
def groups(start):
    with open_collector(start) as collector:
        return collector.collect(collector.draw(8), 4)


def test_logprobs_and_entropies_of_ids_are_those_of_a_plain_pass(tiny_run):
    policy = load_policy(tiny_run, compute_dtype="float32", temperature=0.7, micro_batch_tokens=64)
    ids = np.random.default_rng(0).integers(200, size=150)
    logits = jax.jit(reference_logits, static_argnums=0)(policy.model.config, policy.weights, ids)
    plain = np.asarray(jax.nn.log_softmax(logits / 0.7))[:-1]
    whole, empty, single, prefix = policy.logprobs([ids, [], [5], ids[:9].tolist()])
    assert whole == pytest.approx(plain[range(149), ids[1:]], abs=2e-3)
    assert len(empty) == len(single) == 0 and prefix == pytest.approx(whole[:8], abs=1e-4)
    assert policy.entropies([ids])[0] == pytest.approx(-(np.exp(plain) * plain).sum(-1), abs=2e-3)


@only_on_a_cpu
def test_a_saved_policy_is_the_same_policy_in_bfloat16_too(tiny_run):
    policy, ids = load_policy(tiny_run, compute_dtype="bfloat16"), list(range(40))
    again = load_policy(policy.save("saved"), compute_dtype="bfloat16")
    assert again.logprobs([ids])[0] == pytest.approx(policy.logprobs([ids])[0], abs=1e-4)
    assert policy.logprobs([]) == []


def test_a_merged_update_is_not_rounded_away(tiny_run, monkeypatch):
    monkeypatch.setattr("mtrl_jax.model.runtime.fastest_dtype", lambda: "bfloat16")
    adapted = load_policy(load_policy(tiny_run).save("base"), lora_rank=2)
    nudged = adapted.with_weights(jax.tree.map(lambda values: values + 1e-5, adapted.trainable))
    before, after = (
        load_policy(policy.save(name, merge=True), lora_rank=2)
        for name, policy in {"before": adapted, "after": nudged}.items()
    )
    assert (adapted.model.config.dtype, after.model.config.dtype) == ("bfloat16", "float32")
    moved = flat(after.weights["params"]["layers"]["q_proj"]["weight"]) != flat(
        before.weights["params"]["layers"]["q_proj"]["weight"]
    )
    assert moved.mean() > 0.9


@pytest.mark.parametrize(
    ("given", "cause"),
    [([1, 2], "list of lists"), (["text"], "list of lists"), ([[1, 5000]], "has the id 5000")]
    + [([[1, -1]], "has the id -1"), ([[1] * 20_000], "max_sequence_length")],
)
def test_what_cannot_be_scored_is_refused(start, given, cause):
    with pytest.raises(UserError, match=cause):
        start.logprobs(given)


def test_an_episodes_logprobs_are_the_samplers(start, groups):
    for episode, ours in zip(groups[0], start.logprobs(groups[0]), strict=True):
        recorded = [logprob for sample in episode.samples for logprob in sample.logprobs]
        assert ours == pytest.approx(recorded, abs=0.1)
        assert np.abs(ours - recorded).mean() < 0.005


def test_a_collector_draws_as_train_does_and_takes_new_weights(start, groups, tiny_run):
    trained = read_episodes(tiny_run / "episodes/train-000001.jsonl")
    assert [group[0].task for group in groups] == [group[0].task for group in trained[:8]]
    learner = Learner(start, optax.adam(1e-4))
    learner.step(build_batch(groups, start, advantage_method="rloo"))
    with open_collector(start, "refund", max_turns=1) as collector:
        collector.publish(learner.policy)
        ((episode,),) = collector.collect([Task("Hello", {"decision": "wait"})], greedy=True)
        assert [sample.version for sample in episode.samples] == [1]
    with pytest.raises(UserError, match="closed"):
        collector.collect(collector.draw(1))
    with pytest.raises(UserError, match="learning_rate would have no effect"):
        open_collector(start, learning_rate=1)
    with pytest.raises(UserError, match="load_policy"):
        open_collector(start, temperature=0.5)


def test_what_a_run_trained_on_is_not_held_out_from_its_policy(start):
    with open_collector(start) as same, open_collector(start, split_seed=1) as other:
        trained = {task.id for task in same.tasks("train")}
        assert other.tasks("val") and trained.isdisjoint(task.id for task in other.tasks("val"))


def test_columns_can_be_of_episodes_turns_or_tokens_and_never_show_the_score(start, groups):
    def columns(episode):
        ids = [token for sample in episode.samples for token in sample.ids]
        assert episode.score is None
        return {"pay": episode.reward.total, "turn": range(len(episode.turns)), "id": ids}

    batch = build_batch(groups, start, loss_columns=columns)
    tokens, pay = batch.tokens, np.array([e.reward.total for group in groups for e in group])
    assert tokens.columns["pay"] == pytest.approx(pay[tokens.episode])
    assert np.array_equal(tokens.columns["turn"], tokens.turn)
    assert tokens.columns["id"][:3].tolist() == list(groups[0][0].samples[0].ids[:3])
    with pytest.raises(UserError, match="'odd' should be a number, or one for each"):
        build_batch(groups, start, loss_columns=lambda _: {"odd": [1] * 999})


def test_a_teachers_lead_is_added_to_the_advantages(start, groups, tiny_run):
    teacher, batch = load_policy(tiny_run), build_batch(groups, start)
    episodes = [episode for group in groups for episode in group]
    lead = np.concatenate(teacher.logprobs(episodes)) - np.concatenate(start.logprobs(episodes))
    taught = distill(batch, start, teacher, coef=2).tokens.advantages
    assert lead.any() and taught == pytest.approx(batch.tokens.advantages + 2 * lead, abs=1e-6)


def test_a_new_adapter_changes_nothing_and_a_merge_loses_nothing(start, groups):
    base = start.save("base")
    student = load_policy(base, lora_rank=2, compute_dtype="bfloat16")
    teacher = load_policy(base, lora_rank=0, compute_dtype="bfloat16")
    batch = build_batch(groups, student, advantage_method="none")
    assert not distill(batch, student, teacher).tokens.advantages.any()
    merged = load_policy(student.save("merged", merge=True), lora_rank=0)
    assert np.array_equal(flat(merged.weights), flat(teacher.weights))
    with pytest.raises(UserError, match="another tokenizer"):
        other = load_policy(base, lora_rank=0)
        other.model.chat.tokenizer.add_tokens(["novel"])
        distill(batch, student, other)


def test_examples_notebooks_and_studies_use_only_public_names():
    # These measure the engine's own parts.
    benchmarks = {"gpu", "h100", "random_model", "routing", "sharing", "speed", "workload"}
    benchmarks |= {"demo_step", "host", "trl_side"}
    for path in (
        p for f in ("examples", "notebooks", "experiments") for p in (ROOT / f).glob("*.*")
    ):
        if path.stem not in benchmarks and path.suffix in (".py", ".ipynb"):
            assert not re.search(r"(from|import) mtrl_jax\.|mock", path.read_text()), path.name
    assert {"load_policy", "Learner", "Batch", "Collector"} <= set(mtrl_jax.__all__)


@pytest.mark.slow
def test_the_example_loop_raises_held_out_success(tiny_run):
    example = ROOT / "examples/own_loop.py"
    assert len(example.read_text().splitlines()) <= 70
    said = subprocess.check_output([sys.executable, example, tiny_run], text=True)
    rates = re.findall(r"([\d.]+)% before, ([\d.]+)% after", said)
    assert len(rates) == 2 and all(float(after) > float(before) + 10 for before, after in rates)
