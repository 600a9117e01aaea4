"""Which episodes a success rate counts, and what may be judged by it."""

import json
import shutil
from dataclasses import replace

import pytest
from helpers import Puppet, collector_for, play_all
from hypothesis import given
from hypothesis import strategies as st

from mtrl_jax import Environment, Task, load_environment, read_episodes, report, train
from mtrl_jax.diagnostics.metrics import validation_metrics
from mtrl_jax.diagnostics.scorecard import scorecard
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Episode, Reward, Score, Turn
from mtrl_jax.runs.best import best_step
from mtrl_jax.runs.success import measure_success

TURNS = [Turn([{"role": "user", "content": "?"}], {"role": "assistant", "content": "!"})]


def episode(task, outcome, env="a"):
    """`outcome` is a success, a failure, or None for an outage."""
    task = Task("?", id=str(task), env=env)
    if outcome is None:
        return Episode(task, ending="failed", blame="outage", lacks_score=True)
    return Episode(task, TURNS, reward=Reward(1.0), score=Score(outcome))


@given(st.lists(st.lists(st.sampled_from([True, False, None]), min_size=1), min_size=1))
def test_every_job_has_the_same_rate_and_missing_tasks_could_go_either_way(outcomes):
    groups = [[episode(task, one) for one in tried] for task, tried in enumerate(outcomes)]
    if not (success := measure_success(groups)):
        assert all(one is None for tried in outcomes for one in tried)
        return
    card, row = scorecard(Recipe(), groups), validation_metrics(Recipe(), groups)
    assert card["success_rate"] == row["success_rate"] == success.rate
    assert len(card["missing_tasks"]) == row["missing_tasks"] == success.missing
    low, high = success.interval
    for guess in (True, False):
        filled = [
            group if any(e.score for e in group) else [episode(task, guess)]
            for task, group in enumerate(groups)
        ]
        least, most = measure_success(filled).interval
        assert low <= least + 1e-9 and most <= high + 1e-9


def test_copies_of_a_task_add_no_evidence():
    once = [[episode(task, task < 3)] for task in range(4)]
    assert measure_success(once * 5) == measure_success(once)


def test_in_a_mixture_a_reward_is_no_success_and_a_lost_part_is_missing():
    def broken(task):
        raise ConnectionError("away")

    env = {
        Environment([Task("labelled", {"n": 1})]): 1,
        Environment(["unscored"], reward=lambda episode: 1): 1,
        Environment([Task("away", {"n": 1}, id="7")], world=broken): 1,
    }
    with collector_for(env, Puppet.saying("wrong")) as collector:
        card = scorecard(Recipe(), [[played] for played in play_all(collector)])
    assert (card["success_rate"], card["scored_tasks"]) == (0, 2)
    assert card["missing_tasks"] == ["env_3/7"] and card["pass_at"] == {"1": 0}


def test_what_a_crash_leaves_behind_is_no_success():
    async def agent(rollout):
        await rollout.chat(rollout.messages)
        raise KeyError("oops")

    env = Environment(["go"], reward=lambda episode: 0, score=lambda episode: True)
    with collector_for(env, Puppet.saying("hi"), agent=agent) as collector:
        (crashed,) = play_all(collector)
    assert crashed.ending == "crashed" and not crashed.score.success


def test_a_partial_validation_does_not_win_by_what_it_missed():
    def row(step, rate, missing=0):
        held_out = {"success_rate": rate, "scored_tasks": 64, "missing_tasks": missing}
        return {"step": step} | {f"val/{name}": value for name, value in held_out.items()}

    assert best_step([row(0, 0.625), row(1, 1, missing=24)], [0, 1]) == 0
    assert best_step([row(0, 0.1), row(1, 0.95, missing=1)], [0, 1]) == 1
    names = [f"val/reward/{n}" for n in ("mean", "min", "succeeded_rollouts", "failed_rollouts")]
    rows = [dict(zip(names, v, strict=True)) for v in ([0.6, 0, 64, 0], [0.9, 0.5, 32, 32])]
    assert best_step([row | {"step": step} for step, row in enumerate(rows)], [0, 1]) == 0


def test_a_run_names_the_tasks_that_an_outage_kept_from_validation(quick):
    refund, steps = load_environment("refund"), []
    away = [task.id for task in refund.tasks["val"][:3]]

    def world(task):
        if steps and task.id in away:
            raise ConnectionError("The shard is restarting.")
        return refund.world(task)

    keys = quick | {"max_steps": 1, "learning_rate": 0, "rollout_max_retries": 0}
    run = train("tiny", "run", env=replace(refund, world=world), on_step=steps.append, **keys)
    assert run.best_step == 0 and "8 tasks, of which 3 were not played" in run.verdict
    sampled = read_episodes(run.out / "episodes/val_sampled-000001.jsonl")
    successes = sum(episode.score.success for (episode,) in sampled if episode.score)
    assert run.metrics[-1]["val/sampled_success_rate"] == pytest.approx(successes / 5)
    (finding,) = [finding for finding in run.findings if finding.code == "missing_tasks"]
    assert all(name in finding.message for name in away) and "restarting" in finding.message
    (made_by,) = json.loads((run.out / "run.json").read_text())["made_by"]
    assert made_by.keys() >= {"commit", "jax"}


@pytest.mark.parametrize("step", [52, 57])
def test_a_long_run_keeps_an_alarm_that_passed(tiny_run, step):
    run = shutil.copytree(tiny_run, "run", ignore=shutil.ignore_patterns("checkpoints", "episodes"))
    start, row, *_ = map(json.loads, (tiny_run / "metrics.jsonl").read_text().splitlines())
    rows = [row | {"step": n, "rollout/failed_frac": 0.4 * (n == step)} for n in range(1, 1001)]
    with open(f"{run}/metrics.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in (start, *rows))
    assert "failed_rollouts" in [f["code"] for f in report(run)["runs"][0]["passed_findings"]]
