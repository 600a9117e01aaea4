"""Damage and mistakes cost no trained weights."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from helpers import only_on_a_cpu

from mtrl_jax import (
    RunError,
    UserError,
    evaluate,
    export,
    field_reward,
    read_episodes,
    report,
    train,
)
from mtrl_jax.jobs.summaries import show_train
from mtrl_jax.recipe import load_recipe
from mtrl_jax.runs.best import best_step
from mtrl_jax.runs.checkpoints import Checkpoints
from mtrl_jax.runs.folder import RunFolder, new_folder
from mtrl_jax.runs.tracking import Tracker
from mtrl_jax.training import loop
from mtrl_jax.training.learner import Learner
from mtrl_jax.training.scheduler import Scheduler

QUIET = {"progress": False, "mlflow_experiment": None}


@pytest.fixture
def run(quick):
    return train("tiny", "run", progress=False, **quick).out


@only_on_a_cpu
def test_a_resume_without_metrics_goes_on_and_deletes_nothing(run, quick):
    whole = train("tiny", "whole", progress=False, **quick | {"max_steps": 3}).metrics[-1]
    (run / "metrics.jsonl").unlink()
    (run / "checkpoints/2/mark").touch()  # a step that was run again would be the same but for this
    last = train("tiny", run, resume=True, progress=False, max_steps=3).metrics[-1]
    assert (run / "checkpoints/2/mark").exists()
    assert {"0", "2", "3"} <= set(os.listdir(run / "checkpoints"))
    assert (last["step"], last["training/loss"]) == (3, whole["training/loss"])


def test_damage_is_stepped_over_and_set_aside(run, capsys, caplog):
    for path in (run / "checkpoints/2").rglob("*"):
        if path.is_file() and path.parent.name == "d":
            path.write_bytes(b"damaged")
    episodes = run / "episodes/train-000001.jsonl"
    episodes.write_bytes(episodes.read_bytes()[:-50])
    assert sum(map(len, read_episodes(episodes))) == 31
    assert "train-000001.jsonl, line 32: not an episode" in caplog.text
    assert report(run)["runs"][0]["steps"] == 2
    with pytest.raises(UserError, match="2 is damaged") as caught:
        export(run, "out", checkpoint=2)
    assert "\n" not in str(caught.value)
    assert evaluate("refund", run=run, max_eval_tasks=1, **QUIET)["step"] < 2

    assert train("tiny", run, resume=True).metrics[-1]["step"] == 2
    assert "Resuming after step 1" in capsys.readouterr().err
    assert {"2", "train-000002.jsonl"} <= set(os.listdir(run / "set_aside/resume-1"))


def test_the_next_step_does_not_wait_for_a_checkpoint(quick, monkeypatch):
    save, batch, next_step_began = Checkpoints.save, Scheduler.batch, threading.Event()

    def slow_save(self, step, **state):
        assert step != 1 or next_step_began.wait(60)
        save(self, step, **state)

    def noted_batch(self, step):
        if step == 2:
            next_step_began.set()
        return batch(self, step)

    monkeypatch.setattr(Checkpoints, "save", slow_save)
    monkeypatch.setattr(Scheduler, "batch", noted_batch)
    result = train("tiny", "run", progress=False, **quick)
    assert RunFolder("run").metrics() == result.metrics and Checkpoints(result.out).steps()[-1] == 2


def test_a_checkpoint_that_fails_stops_the_run_and_leaves_no_metrics_for_it(quick, monkeypatch):
    save = Checkpoints.save

    def failing_save(self, step, **state):
        if step == 2:
            raise RunError("Cannot save step 2")
        save(self, step, **state)

    monkeypatch.setattr(Checkpoints, "save", failing_save)
    with pytest.raises(RunError, match="Cannot save step 2"):
        train("tiny", "run", progress=False, **quick | {"max_steps": 5})
    assert [row["step"] for row in RunFolder("run").metrics()] == [0, 1]
    assert Checkpoints(Path("run")).steps() == [0, 1]


def test_a_checkpoint_of_other_weights_is_refused(tiny_run):
    with pytest.raises(UserError, match="another model or LoRA rank"):
        Checkpoints(tiny_run).restore(0, weights={"lora": {"A": np.zeros(2)}})
    with pytest.raises(UserError, match="trained with lora_rank=0"):
        evaluate("refund", run=tiny_run, lora_rank=4, **QUIET)


def test_the_best_step_is_by_success_or_else_by_reward_and_the_latest_among_equals():
    rows = [{"step": n, "val/reward/mean": reward} for n, reward in enumerate([0, 2, 2, 1])]
    assert best_step(rows, range(4)) == 2
    assert best_step([row | {"val/success_rate": row["step"] == 1} for row in rows], range(4)) == 1


def test_a_full_disk_leaves_no_export(tiny_run, monkeypatch):
    def fill_disk(folder, *_):
        (folder / "model.safetensors").touch()
        raise Exception("I/O error: No space left on device")

    monkeypatch.setattr("mtrl_jax.model.saving.save_params", fill_disk)
    with pytest.raises(UserError, match="Cannot write .*No space left"):
        export(tiny_run, "out")
    assert os.listdir() == []


def test_a_copy_of_a_run_gets_its_own_mlflow_run(tmp_path):
    def mlflow_run(name, known=None):
        tracker = Tracker(tmp_path / name, "copies", known)
        tracker.log_params({"a": 1})
        assert tracker.close() == ""
        return tracker._client.get_run(tracker.run_id)

    original = mlflow_run("run")
    assert "version.jax" in original.data.tags
    known = original.info.run_id
    assert mlflow_run("run", known).info.run_id == known != mlflow_run("copy", known).info.run_id


def test_a_bucket_is_no_folder():
    with pytest.raises(UserError, match="is a URL"):
        train("tiny", "gs://bucket/run")
    assert os.listdir() == []


def test_jobs_that_start_at_once_get_a_folder_each():
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: stack.enter_context(new_folder("job")), range(8)))) == 8
    assert os.listdir("runs") == []


def test_code_is_stored_by_its_name():
    recipe = load_recipe({"advantage_method": shutil.copy, "reward": lambda _: 1}).plain()
    assert (recipe["advantage_method"], recipe["reward"]) == ("shutil:copy", "<Python object>")


def test_a_run_that_learned_nothing_says_so_and_why(quick, capsys):
    Path("broken.py").write_text(
        "import dataclasses as d, mtrl_jax\n"
        "env = mtrl_jax.load_environment('refund')\n"
        "tools = [d.replace(tool, run=lambda _: 1 / 0) for tool in env.tools]\n"
        "env = d.replace(env, tools=tools, reward=lambda _: 0, score=lambda _: False)\n"
    )
    keys = quick | {"max_steps": 1, "global_batch_size": 2}
    result = train("tiny", "run", progress=False, env="broken.py:env", **keys)
    found = {finding.code: finding.message for finding in result.findings}
    assert {"nothing_learned", "tool_errors", "no_better_than_constant"} <= found.keys()
    assert "Every tool call fails" in found["nothing_learned"]
    assert 'class="finding clear"' not in Path("run/report.html").read_text()
    export("run", "out")
    assert "RL had changed nothing" in capsys.readouterr().err

    passed = [{"step": 1, "code": "token_cap", "message": "Cut off."}]
    show_train(vars(result) | {"findings": [], "passed_findings": passed})
    summary = capsys.readouterr().out
    assert "No alarms" not in summary and "Until step 1, token_cap" in summary
    assert "success, sampled" in summary and "no better than the" in summary


def test_a_reward_that_pays_for_failing_is_named_in_training(quick):
    result = train("tiny", "run", progress=False, reward=lambda e: -field_reward(e).total, **quick)
    assert "reward_inverted" in {finding.code for finding in result.findings}


@pytest.mark.parametrize(("during", "saved"), [("validation", 2), ("update", 1)])
def test_an_interrupt_loses_no_step_of_a_whole_model(quick, monkeypatch, during, saved):
    owner, name = (loop, "_validate") if during == "validation" else (Learner, "_shorten")
    original, steps = getattr(owner, name), []

    def interrupted(*arguments):
        if len(steps) == 2:  # steps 0 and 1
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, interrupted)
    keys = quick | QUIET | {"save_every": 10, "loss_fn": "cross_entropy"}
    with pytest.raises(KeyboardInterrupt):
        train("tiny", "run", on_step=steps.append, **keys)
    assert Checkpoints(Path("run")).steps() == [0, saved]
    monkeypatch.setattr(owner, name, original)
    rows = train("tiny", "run", resume=True, progress=False).metrics
    assert [row["step"] for row in rows] == [0, 1, 2] and "val/success_rate" in rows[-1]


def test_a_checkpoint_that_does_not_fit_is_one_line_with_the_cause():
    code = """
import pathlib, resource, jax.numpy as jnp
from mtrl_jax.runs.checkpoints import Checkpoints
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
weights = {str(n): jnp.arange(100_000) for n in range(20)}
try:
    Checkpoints(pathlib.Path()).save(1, weights, weights)
except Exception as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "File too large" in done.stdout and "Traceback" not in done.stderr


def test_mlflow_gets_the_steps_that_a_kill_kept_from_it_and_any_metric_name(tmp_path):
    odd = ["reward_components//orders", "tool_calls/a/../b", "tool_calls/", "x" * 300]
    rows = [{"step": n, "training/global_step": n} | dict.fromkeys(odd, 1) for n in (1, 2, 3)]
    first = Tracker(tmp_path / "run", "mtrl")
    first.log_metrics(1, rows[0])
    assert first.close() == ""
    resumed = Tracker(tmp_path / "run", "mtrl", first.run_id)
    resumed.log_missing_steps(rows)
    assert resumed.close() == ""
    logged = resumed._client.get_metric_history(first.run_id, "training/global_step")
    assert sorted(metric.step for metric in logged) == [1, 2, 3]
    assert len(resumed._client.get_run(first.run_id).data.metrics) == 5


def test_a_second_interrupt_waits_for_the_last_save(quick, monkeypatch):
    save = Checkpoints.save

    def interrupt(row):
        if row["step"]:
            monkeypatch.setattr(Checkpoints, "save", interrupted_save)
            raise KeyboardInterrupt

    def interrupted_save(*arguments, **named):
        signal.raise_signal(signal.SIGINT)
        save(*arguments, **named)

    with pytest.raises(KeyboardInterrupt):
        train("tiny", "run", on_step=interrupt, **quick | QUIET | {"save_every": 10})
    assert Checkpoints(Path("run")).steps() == [0, 1]


@pytest.mark.slow
def test_a_locked_mlflow_store_is_one_line_with_the_cause():
    code = """
import pathlib, sqlite3, time
from mtrl_jax.records import Episode, Task
from mtrl_jax.runs.tracking import Tracker
tracker = Tracker(pathlib.Path("run").absolute(), "mtrl")
tracker.log_metrics(0, {"a": 1})
while sum(tracker._unsent.values()):
    time.sleep(0.05)
(other := sqlite3.connect("locked.db")).execute("begin immediate")
tracker.log_episodes(1, "train", [Episode(Task("?"))])
while not tracker._cause:
    time.sleep(0.05)
other.close()
print(tracker.close())
"""
    store = {"MLFLOW_TRACKING_URI": f"sqlite:///{Path('locked.db').absolute()}?timeout=0.05"}
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, env=os.environ | store, capture_output=True, text=True, timeout=200
    )
    assert "may be locked" in done.stdout and "Traceback" not in done.stderr
