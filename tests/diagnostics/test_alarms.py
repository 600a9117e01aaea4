import numpy as np
import pytest

from mtrl_jax.diagnostics.alarms import diagnose
from mtrl_jax.jobs.summaries import show_train
from mtrl_jax.jobs.train import TrainResult
from mtrl_jax.recipe import Recipe

STEPS = 40
RISING = np.linspace(0.4, 0.8, STEPS)
FALLING_ENTROPY = {"training__entropy": np.geomspace(0.5, 0.005, STEPS)}
HELD_OUT = {"val__reward__num_prompts": 40}


def curves(seed=0, steps=STEPS, before=(), keys=(), **changes):
    """A healthy run's metrics with some replaced. `success` follows `reward` unless it is given."""
    noise = np.random.default_rng(seed).normal(0, 0.02, STEPS)
    reward = changes.pop("reward", RISING) + noise
    success = changes.pop("success") + noise if "success" in changes else reward
    columns = {
        "rollout/reward/mean": reward,
        "rollout/success_rate": success,
        "rollout/reward/min": 0,
        "rollout/reward/max": 1,
        "rollout/completion_rate": 1,
        "analysis/batch_valid_ratio": 0.6,
        "training/entropy": 0.3,
        "training/logprob_gap": 0.002,
        "training/staleness_max": 0,
        "training/num_trajectories": 64,
        "training/num_groups": 8,
    } | {name.replace("__", "/"): values for name, values in changes.items()}
    rows = [
        {"step": n + 1} | {k: float(np.broadcast_to(v, STEPS)[n]) for k, v in columns.items()}
        for n in range(steps)
    ]
    return {finding.code for finding in diagnose(Recipe(**dict(keys)), [*before, *rows])}


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("reward_hacking", {"reward": np.linspace(0.4, 0.95, STEPS), "success": 0.4}),
        ("reward_hacking", {"success": np.linspace(0.6, 0.35, STEPS)}),
        ("reward_flat", {"reward": 0.4}),
        ("plateau", {"reward": np.minimum(np.linspace(0.2, 1.6, STEPS), 0.6)}),
        (
            "no_signal",
            {"analysis__batch_valid_ratio": 0.1, "analysis__zero_adv_solved_frac": 0.2},
        ),
        ("entropy_collapse", FALLING_ENTROPY | {"analysis__batch_valid_ratio": RISING < 0.75}),
        ("update_dropped", {"training__update_scale": 0, "training__grad_norm": 1}),
        ("reward_collapse", {"reward": np.r_[RISING[:-4], [0.3] * 4]}),
        ("token_cap", {"rollout__token_cap_frac": 0.06}),
        ("turn_cap", {"rollout__turn_cap_frac": 0.11}),
        ("context_full", {"rollout__context_full_frac": 0.06}),
        ("failed_rollouts", {"rollout__failed_frac": 0.02}),
        ("retried_rollouts", {"rollout__retried_frac": 0.3}),
        ("agent_crashed", {"rollout__crashed_frac": 0.3}),
        ("scorer_failed", {"rollout__scorer_failed_frac": 0.3}),
        ("tool_errors", {"rollout__tool_error_frac": 0.6}),
        ("reward_inverted", {"analysis__misranked_frac": 0.9}),
        (
            "held_out_fall",
            {"reward": 0.97, "val__success_rate": np.linspace(0.6, 0.15, STEPS), **HELD_OUT},
        ),
        ("held_out_gap", {"reward": 0.97, "val__success_rate": 0.4, **HELD_OUT}),
        ("logprob_gap", {"training__logprob_gap": 0.1}),
        ("logprob_gap", {"training__logprob_gap": 0.4, "training__staleness_max": 3}),
        ("update_skipped", {"training__update_skipped": np.arange(STEPS) == 7}),
        ("completes_but_wrong", {"reward": RISING / 4}),
        ("right_but_incomplete", {"reward": RISING / 2, "rollout__completion_rate": 0.42}),
    ],
)
def test_a_planted_fault_is_named(code, fault):
    assert code in curves(**fault)
    assert code not in curves()


def test_a_bonus_that_outlasts_success_is_named():
    run = {"reward": 0.97, "analysis__lagging_frac": 1, "keys": {"exploration_coef": 2}}
    assert curves(**run) == {"endless_exploration"}
    for change in ({"reward": RISING}, {"analysis__lagging_frac": 0.1}, {"keys": {}}):
        assert curves(**run | change) == set()


@pytest.mark.parametrize("seed", range(5))
def test_healthy_and_solved_runs_raise_nothing(seed):
    assert curves(seed, rollout__token_cap_frac=0.04, rollout__turn_cap_frac=0.09) == set()
    solved = {
        "analysis__batch_valid_ratio": 0,
        "training__entropy": np.geomspace(0.5, 0.001, STEPS),
    }
    assert curves(seed, reward=np.minimum(np.linspace(0.5, 3, STEPS), 0.97), **solved) == set()
    assert (
        curves(seed, analysis__batch_valid_ratio=0.3, analysis__zero_adv_solved_frac=0.6) == set()
    )
    assert curves(seed, reward=0.97, **solved) == set()
    just_solved = np.r_[np.linspace(0.2, 0.7, STEPS - 3), [1.0] * 3]
    assert curves(seed, reward=just_solved, training__entropy=solved["training__entropy"]) == set()


@pytest.mark.parametrize("steps", [1, 4])
def test_a_short_run_with_nothing_to_learn_from_is_named(steps):
    flat = {"steps": steps, "analysis__batch_valid_ratio": 0}
    assert curves(**flat) == {"no_signal"}
    assert curves(**flat, training__num_trajectories=4, training__num_groups=1) == set()
    stopped = {"no_signal"} if steps > 2 else set()
    assert curves(**flat, analysis__zero_adv_solved_frac=0.6) == stopped
    assert curves(steps=steps, analysis__batch_valid_ratio=0.1) == set()


@pytest.mark.parametrize(("tasks", "alarms"), [(4, {"no_signal"}), (40, set())])
def test_a_few_validation_tasks_do_not_make_a_task_solved(tasks, alarms):
    held_out = {"val__success_rate": 1, "val__reward__num_prompts": tasks}
    assert curves(steps=4, analysis__batch_valid_ratio=0, **held_out) == alarms


@pytest.mark.parametrize(
    ("success", "run", "alarms"),
    [(0.0, {}, set()), (1.0, {"reward": 0.4}, {"reward_flat"})],
)
def test_an_old_validation_does_not_describe_the_present_policy(success, run, alarms):
    held_out = {"success_rate": success, "completion_rate": 1, "reward/num_prompts": 40}
    start = {"step": 0} | {f"val/{name}": value for name, value in held_out.items()}
    assert curves(before=[start], **run) == alarms


def test_a_run_that_has_just_solved_its_task_is_not_stuck():
    is_solved = np.arange(STEPS) >= 2
    success, valid = np.where(is_solved, 1, 0.3), np.where(is_solved, 0, 0.8)
    flat = {"analysis__batch_valid_ratio": valid, "analysis__zero_adv_solved_frac": is_solved}
    assert curves(steps=5, reward=success, **flat) == set()


@pytest.mark.parametrize("step", [19, 20])
@pytest.mark.parametrize(
    "metric", ["val/success_rate", "rollout/success_rate", "rollout/reward/mean"]
)
def test_the_summary_says_what_no_alarm_could_show(capsys, step, metric):
    rows = [{"step": step, metric: 0.5}]
    show_train(vars(TrainResult("run", rows, [], {}, None)))
    printed = capsys.readouterr().out
    assert "No alarms." in printed
    assert ("too short" in printed) == (step == 19)
    assert ("no independent score" in printed) == ("success" not in metric)


def test_low_entropy_is_no_alarm_while_groups_differ_in_reward():
    assert curves(**FALLING_ENTROPY) == set()


def test_a_step_without_a_gradient_is_no_dropped_update():
    assert curves(training__update_scale=0, training__grad_norm=0) == set()


def test_a_partial_validation_sets_no_peak_to_fall_from():
    partial = {"step": 0, "val/success_rate": 1, "val/scored_tasks": 200, "val/missing_tasks": 100}
    later = {"val__success_rate": 0.6, "val__scored_tasks": 200}
    assert "held_out_fall" not in curves(before=[partial], **later)
    assert "held_out_fall" in curves(before=[partial | {"val/missing_tasks": 0}], **later)
