import os
import re
import signal
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    ROOT,
    arguments,
    background,
    free_port,
    is_listening,
    mtrl,
    only_on_a_cpu,
    wait_until,
    write_sop,
)
from orbax.checkpoint import Checkpointer, PyTreeCheckpointer
from random_models import flat

from mtrl_jax import (
    Environment,
    RunError,
    Task,
    UserError,
    field_reward,
    read_episodes,
    report,
    train,
)
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.io.user_code import import_object
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.training import warm_start
from mtrl_jax.training.learner import Learner


def checkpoint(run, step):
    return flat(PyTreeCheckpointer().restore(Path(run, "checkpoints", str(step)).absolute()))


def steps(run):
    return [row["step"] for row in RunFolder(run).metrics()]


def untimed(rows):
    return [
        {k: v for k, v in row.items() if k.startswith(("rollout/", "training/"))} for row in rows
    ]


def test_tiny_learns_with_no_alarm(tiny_run):
    rows = RunFolder(tiny_run).metrics()
    assert all(name == "step" or name.startswith("val/") for name in rows[0])
    assert rows[-1]["val/success_rate"] >= rows[0]["val/success_rate"] + 0.2
    assert all(row["training/datums_per_trajectory"] == 1 for row in rows[1:])
    assert all(row["training/logprob_gap"] < 0.01 for row in rows[1:])
    assert all(row["training/tokens_computed"] <= row["usage/train_tokens"] / 2 for row in rows[1:])
    assert report(tiny_run, out="page.html")["findings"] == []


def test_every_metric_is_in_the_reference(tiny_run):
    documented, prefixes = set(), [""]
    for line in (ROOT / "docs/reference.md").read_text().splitlines():
        if line.startswith(("| Under ", "| Others ")):
            prefixes = re.findall("`(.*?)`", line) or [""]
        elif line.startswith("| `"):
            names = re.findall("`(.*?)`", line.split("|")[1])
            family = names.pop(0) if names and names[0].endswith("/") else ""
            documented |= {prefix + family + name for prefix in prefixes for name in names}
    logged = {
        re.sub(r"_\d+$", "_{k}", re.sub("(tool_calls|components)/.*", r"\1/NAME", name))
        for name in RunFolder(tiny_run).metrics()[-1]
    }
    assert logged - documented == {"step"}


@only_on_a_cpu
def test_a_restart_changes_nothing(quick):
    keys = quick | {"progress": False, "seed": 3, "sample_price_per_million": 2}
    whole = train("tiny", "whole", **keys | {"max_steps": 6})
    train("tiny", "parts", **keys | {"max_steps": 3})
    parts = train("tiny", "parts", resume=True, progress=False, max_steps=6)
    assert np.array_equal(checkpoint("whole", 6), checkpoint("parts", 6))
    assert not np.array_equal(checkpoint("whole", 6), checkpoint("whole", 0))
    assert untimed(whole.metrics) == untimed(parts.metrics)
    assert whole.usage["usage/cost"] == pytest.approx(whole.usage["usage/sample_tokens"] * 2e-6)

    groups = read_episodes("whole/episodes/train-000001.jsonl")
    assert any(len({episode.final_text for episode in group}) > 1 for group in groups)
    with pytest.raises(UserError, match="trained with seed=3"):
        train("tiny", "parts", resume=True, seed=4)
    with pytest.raises(UserError, match="--resume"):
        train("tiny", "parts")
    assert steps("parts") == list(range(7))


def test_members_of_a_group_differ_and_a_step_without_signal_changes_nothing(quick):
    keys = {"temperature": 3, "max_steps": 1, "global_batch_size": 1, "reward": lambda _: 0.35}
    train("tiny", "run", progress=False, **quick | keys)
    (group,) = read_episodes("run/episodes/train-000001.jsonl")
    assert len({tuple(episode.samples[0].ids) for episode in group}) == 4
    assert np.array_equal(checkpoint("run", 0), checkpoint("run", 1))


@pytest.mark.parametrize(
    ("stop", "status"),
    [(signal.SIGKILL, -9), pytest.param(signal.SIGTERM, 143, marks=pytest.mark.slow)],
)
def test_an_asynchronous_run_resumes_and_skips_no_task(quick, stop, status):
    keys = quick | {"max_steps": 500, "max_steps_off_policy": 2, "save_every": 2, "val_every": 100}
    with background("-m", "mtrl_jax", "train", "tiny", "--out", "run", *arguments(keys)) as process:
        wait_until(lambda: len(steps("run")) > 3, process)
        with pytest.raises(UserError, match="Another process"):
            train("tiny", "run", resume=True)
        process.send_signal(stop)
        assert process.wait(60) == status
    assert "Traceback" not in process.log.read_text()
    last = steps("run")[-1] + 3
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 99, "cut sh')
    result = train("tiny", "run", resume=True, progress=False, max_steps=last)
    assert steps("run") == list(range(last + 1))
    assert max(row["training/staleness_max"] for row in result.metrics[1:]) <= 2
    trained = [
        group[0].task.id
        for path in sorted(Path("run").glob("episodes/train-*"))
        for group in read_episodes(path)
    ]
    draws = Mixture.of_env(RunFolder("run").recipe()).draws(0, "train")
    assert trained == [next(draws).id for _ in range(8 * last)]


def test_a_failed_save_stops_the_run_and_resume_takes_the_step_before(quick, monkeypatch, capsys):
    save = Checkpointer.save

    def save_until_full(self, path, *args, **options):
        if path.name == "2":
            raise OSError("No space left on device")
        save(self, path, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "save", save_until_full)
        with pytest.raises(RunError, match="step 2.*No space"):
            train("tiny", "run", **quick)
    train("tiny", "run", resume=True)
    assert "Resuming after step 1" in capsys.readouterr().err
    assert steps("run") == [0, 1, 2]


def test_too_many_failures_save_and_stop_with_the_cause(quick):
    def reward(episode):
        return 1 / 0 if Path("run/episodes/train-000001.jsonl").exists() else field_reward(episode)

    with pytest.raises(RunError, match="32 of 32 .* ZeroDivisionError"):
        train("tiny", "run", progress=False, reward=reward, save_every=10, **quick)
    assert sorted(os.listdir("run/checkpoints")) == ["0", "1"]


@pytest.mark.slow
@only_on_a_cpu
def test_an_interrupted_warm_start_goes_on_to_the_same_weights(monkeypatch, capsys):
    keys = {"max_steps": 0, "max_eval_tasks": 1, "mlflow_experiment": None}
    keys |= {"warm_start_demonstrations": 4, "warm_start_batch_size": 2, "warm_start_epochs": 2}
    train("tiny", "whole", **keys)
    step, calls = Learner.step, count(1)

    def stop_in_the_fourth(*args, **options):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return step(*args, **options)

    monkeypatch.setattr(Learner, "step", stop_in_the_fourth)
    monkeypatch.setattr(warm_start, "SAVE_EVERY_S", 0)
    with pytest.raises(KeyboardInterrupt):
        train("tiny", "parts", **keys)
    assert os.listdir("parts/warm_start/checkpoints") == ["3"]
    train("tiny", "parts", resume=True)
    assert "Resuming after update 3" in capsys.readouterr().err
    assert next(calls) == 6  # three updates, the stop, and the last update
    assert np.array_equal(checkpoint("whole", 0), checkpoint("parts", 0))
    assert not Path("parts/warm_start").exists()


def test_the_warm_start_survives_an_agent_that_is_down(quick, capsys):
    with pytest.raises(RunError, match="step 0.*No reply from"):
        train(
            "tiny", "run", agent=f"http://127.0.0.1:{free_port()}", rollout_max_retries=0, **quick
        )
    train("tiny", "run", resume=True, agent=None)
    assert "Resuming after the warm start" in capsys.readouterr().err
    assert steps("run") == [0, 1, 2]


def test_a_users_estimator_loss_agent_and_mixture(quick, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import dataclasses, mtrl_jax, numpy as np\n"
        # What the model says to a task it never learned depends on the machine's rounding.
        "flat = dataclasses.replace(mtrl_jax.load_environment('restock'), reward=lambda e: 0.25)\n"
        "def signs(rewards, counts): return np.sign(np.asarray(rewards).sum(-1) - 0.5)\n"
        "async def agent(rollout): await rollout.chat(rollout.messages, max_tokens=4)\n"
    )
    keys = {
        "advantage_method": "mine.py:signs",
        "agent": "mine.py:agent",
        "env": {"refund": 1, "mine.py:flat": 1},
    }
    row = train("tiny", "run", progress=False, **quick | keys).metrics[-1]
    assert (row["rollout/advantage/max"], row["rollout/turns/max"]) == (-1, 1)
    by_env = {name: value for name, value in row.items() if re.match("val/env/.*/reward/", name)}
    assert sorted(by_env.values()) == pytest.approx([-0.1, 0.25])
    assert by_env["val/env/refund/reward/mean"] == pytest.approx(-0.1)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"group_size": 1}, "group_size of 2"),
        ({"sampling_top_p": 0.75}, "sampling_top_p=1"),
        ({"loss_fn": "pp"}, "Did you mean 'ppo'"),
        ({"loss_fn": "os:getcwd"}, "loss_fn fails on a trial"),
        ({"model_name_or_path": "no-such-owner/no-such-model"}, "cannot be fetched"),
        ({"model_name_or_path": "."}, "config.json"),
        ({"env": "nowhere/at/all"}, "not a built-in name"),
        ({"warm_start_file": "absent.jsonl"}, "absent.jsonl"),
        ({"warm_start_policy": "oracel"}, "Did you mean 'oracle'"),
        ({"agent": "ftp://127.0.0.1"}, "http://"),
        ({"dataset": "absent.csv"}, "absent.csv"),
        ({"gamma": 0.9}, "gamma would have no effect"),
        ({"exploration_target": 1}, "exploration_coef is 0"),
        ({"agent": "http://127.0.0.1:1", "max_wasted_calls": 0}, "runs its own tools"),
        ({"loss_fn": "importance_sampling", "clip_low_threshold": 0.5}, "takes no clip_low"),
        ({"replay_file": "replay.json"}, "replay_file is for SOP folders"),
    ],
)
def test_bad_input_is_refused_before_compiling_and_leaves_nothing(keys, cause, caplog):
    with pytest.raises(UserError, match=cause), jax.log_compiles():
        train("tiny", "run", progress=False, **keys)
    assert "XLA compilation" not in caplog.text
    assert not Path("run").exists()


def test_a_loss_that_mixes_tokens_is_refused():
    def sequence_level(logprobs, sampling_logprobs, advantages):
        return -advantages * jax.numpy.exp((logprobs - sampling_logprobs).mean(-1, keepdims=True))

    with pytest.raises(UserError, match="depends on other tokens"):
        train("tiny", "run", progress=False, loss_fn=sequence_level)


def test_data_that_leaks_stops_training(tmp_path):
    tasks = [Task(f"Case {n}. Answer: {'ab'[n % 2]}x", {"a": f"{'ab'[n % 2]}x"}) for n in range(20)]
    leaky = {
        "label_in_prompt": Environment(tasks),
        "split_overlap": Environment({"train": ["One", "Two"], "val": ["two."]}, reward=len),
        "inputs_guessed": write_sop(tmp_path / "sop", inputs=()),
    }
    for code, env in leaky.items():
        with pytest.raises(UserError, match=f"accepted_findings={code}"):
            train("tiny", "run", progress=False, env=env)


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        train("tiny", tmp_path)
    assert os.listdir() == ["notes.txt"]


def test_the_command_line_names_a_mistake_and_imports_little():
    result = mtrl("train", "tiny", "group_sise=2")
    assert (result.returncode, result.stderr) == (
        2,
        "Error: Unknown key 'group_sise'. Did you mean 'group_size'?\n",
    )
    code = "import sys, mtrl_jax.cli; print('jax' in sys.modules); "
    code += "mtrl_jax.compute_advantages; print(*sys.modules)"
    with background("-c", code) as process:
        process.wait()
    loaded = process.log.read_text().split()
    assert (loaded[0], {"mlflow", "transformers"} & set(loaded)) == ("False", set())


def test_without_torch_nothing_warns_that_models_are_unavailable(monkeypatch):
    monkeypatch.delenv("TRANSFORMERS_NO_ADVISORY_WARNINGS", raising=False)
    code = "import sys; sys.modules['torch'] = None; from mtrl_jax.model import runtime; "
    with background("-c", code + "runtime.prepare(); import transformers") as process:
        process.wait()
    assert (process.returncode, process.log.read_text()) == (0, "")


def test_with_mlflow_down_training_finishes_and_says_what_was_lost(quick, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    train("tiny", "run", progress=False, **quick | {"mlflow_experiment": "down", "max_steps": 1})
    assert steps("run") == [0, 1]
    assert "MLflow did not get 1 parameter sets, 24 traces, 2 steps of metrics" in caplog.text


@pytest.mark.parametrize(
    ("example", "route", "flags"),
    [
        ("openai_agent", "rollout", []),
        ("openai_agent", "rollout", ["--stream"]),
        ("strands_agent", "invocations", []),
    ],
    ids=["openai", "openai streamed", "strands in agentcore with the sagemaker decorator"],
)
def test_real_clients_drive_training(quick, example, route, flags):
    if not all(map(find_spec, ("openai", "strands", "sagemaker", "bedrock_agentcore"))):
        pytest.skip("needs the `clients` extra")
    port = free_port()
    isolated = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "RFT_RUNTIME_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "SAGEMAKER_USER_CONFIG_OVERRIDE": str(ROOT / "examples/sagemaker.yaml"),
    }
    with background(
        ROOT / f"examples/{example}.py", "--port", port, *flags, env=isolated
    ) as process:
        wait_until(lambda: is_listening(port), process)
        result = train(
            "tiny", "run", progress=False, agent=f"http://127.0.0.1:{port}/{route}", **quick
        )
    assert "Failed /" not in process.log.read_text()
    for row in result.metrics[1:]:
        assert (row["rollout/failed_frac"], row["training/datums_per_trajectory"]) == (0, 1)
        assert row["rollout/tool_calls/get_order"] > 0.5
    assert any(row["training/grad_norm"] for row in result.metrics[1:])
    # `tiny` copes with another prompt only by luck.
    ours, theirs = (
        read_episodes(Path(run) / "episodes/val-000000.jsonl")[0][0].samples[0].prompt_ids
        for run in (quick["warm_start_from"], "run")
    )
    assert ours == theirs


@pytest.mark.slow
def test_real_reward_hacking_is_foreseen_and_caught(tiny_run, capsys):
    hack = import_object(f"{ROOT}/experiments/reward_hacking.py:hack")
    findings, result = hack(tiny_run, "out", max_eval_tasks=64, mlflow_experiment=None)
    assert {(f["code"], f["level"]) for f in findings} == {("reward_exceeds_eval", "error")}
    start, end = result.metrics[0], result.metrics[-1]
    assert end["val/reward/mean"] > start["val/reward/mean"] + 0.2
    assert end["val/success_rate"] <= start["val/success_rate"]
    said = capsys.readouterr().err
    assert said.index("error reward_hacking") < said.index("step 25/25")
