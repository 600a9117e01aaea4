"""What a recipe can ask of the loop: other losses, several updates, schedules and a teacher."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import only_on_a_cpu
from random_models import flat

from mtrl_jax import Environment, UserError, load_environment, load_policy, report, train
from mtrl_jax.runs.folder import RunFolder


def weights(run, step):
    return flat(load_policy(run, checkpoint=step).weights)


@pytest.mark.slow
@only_on_a_cpu
def test_gspo_with_several_updates_a_schedule_and_a_teacher_resumes_exactly(quick, tiny_run):
    keys = quick | {"progress": False, "max_steps": 4, "teacher": str(tiny_run), "loss_fn": "gspo"}
    keys |= {"updates_per_batch": 2, "learning_rate_schedule": "linear", "warmup_steps": 2}
    keys |= {"learning_rate": 1e-3, "max_update_kl": 1e-4, "save_every": 10, "val_every": 0}
    seen = []
    whole = train("tiny", "whole", on_step=seen.append, **keys).metrics
    assert seen == whole
    assert [row["training/learning_rate"] for row in whole[1:]] == [5e-4, 1e-3, 1e-3, 5e-4]
    assert any(row["training/clip_frac"] for row in whole[1:])
    assert 0 < whole[2]["training/update_scale"] < 1

    stopped = train("tiny", "parts", on_step=lambda row: row["step"] == 2, **keys).metrics
    assert stopped == RunFolder("parts").metrics() and len(stopped) == 3
    assert "val/success_rate" in stopped[2] and "2" in os.listdir("parts/checkpoints")
    train("tiny", "parts", resume=True, progress=False)
    assert np.array_equal(weights("whole", 4), weights("parts", 4))


def test_a_batch_loss_of_the_users_gets_its_columns_and_the_reference(quick):
    def shorter(tokens):
        drift = tokens.episode_mean(tokens.logprobs - tokens.reference_logprobs)
        loss = (tokens.columns["turns"] * tokens.logprobs).mean()
        return loss, {"drift": abs(drift).mean()}

    keys = {"loss_fn": shorter, "loss_columns": lambda episode: {"turns": len(episode.turns)}}
    keys |= {"advantage_method": "none", "max_steps": 4}
    result = train("tiny", "run", progress=False, **quick | keys)
    drift = [row["training/loss_metrics/drift"] for row in result.metrics[1:]]
    assert drift[0] == 0 < drift[1] and len(drift) == 4 and not result.is_stuck


@pytest.mark.slow
def test_a_teacher_alone_brings_its_student_to_its_behaviour(quick, tiny_run):
    keys = quick | {"teacher": str(tiny_run), "advantage_method": "none", "group_size": 1}
    keys |= {"global_batch_size": 48, "max_steps": 25, "max_eval_tasks": None, "val_every": 0}
    rows = train("tiny", "run", progress=False, **keys).metrics
    start, end, taught = (
        row["val/sampled_success_rate"]
        for row in (rows[0], rows[-1], RunFolder(tiny_run).metrics()[-1])
    )
    assert end - start > (taught - start) / 2 > 0.05
    distances = [row["training/teacher_kl"] for row in rows[1:]]
    # Medians, since one episode that derails multiplies its step's estimate by a hundred.
    assert np.median(distances[-10:]) < np.median(distances[:5]) / 2
    assert not [finding for finding in report("run")["findings"] if finding["level"] == "error"]


def test_a_teacher_equal_to_its_student_changes_nothing_and_needs_no_reward(quick, tiny_run):
    refund = load_environment("refund")
    prompts = [task.prompt for task in refund.split()["test"]]
    unpaid = Environment(prompts, refund.tools, instructions=refund.instructions)
    teacher = load_policy(tiny_run, checkpoint=0).save("teacher")
    keys = quick | {"env": unpaid, "teacher": teacher, "test_fraction": 0, "val_fraction": 0}
    rows = train("tiny", "run", progress=False, **keys).metrics
    assert [row["training/teacher_kl"] for row in rows[1:]] == [0, 0]
    assert np.array_equal(weights("run", 0), weights("run", 2))


def test_what_a_teacher_trained_on_is_not_held_out(quick, tiny_run):
    start = load_policy(tiny_run, checkpoint=0).save("start")
    keys = quick | {"warm_start_from": None, "warm_start_demonstrations": 0, "max_steps": 0}
    keys |= {"model_name_or_path": start, "teacher": tiny_run, "split_seed": 1}
    train("tiny", "run", progress=False, **keys)
    ours, theirs = (json.loads(Path(run, "tasks.json").read_text()) for run in ("run", tiny_run))
    taught = {task_id for _, task_id, _ in theirs["splits"]["train"]}
    held_out = [task_id for _, task_id, _ in ours["splits"]["val"]]
    assert held_out and taught.isdisjoint(held_out)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"distill_coef": 2}, "there is no teacher"),
        ({"loss_columns": "os:getcwd"}, "only a batch loss"),
        ({"loss_fn": "gspo", "loss_aggregation": "token_sum"}, "gspo averages over episodes"),
        ({"loss_fn": lambda tokens: tokens.logprob}, "trial batch.*logprob"),
        ({"learning_rate_schedule": "cosin"}, "Did you mean 'cosine'"),
        ({"learning_rate_schedule": lambda step: 1e-4}, "a factor on learning_rate"),
        ({"teacher": "nowhere"}, "teacher: The model 'nowhere'"),
    ],
)
def test_a_key_that_cannot_work_is_refused(quick, keys, cause):
    with pytest.raises(UserError, match=cause):
        train("tiny", "run", progress=False, **quick | keys)
    assert not Path("run").exists()
