"""What a run trained on is never counted as held out."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from mtrl_jax import Environment, Task, UserError, evaluate, read_episodes, train
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.recipe import Recipe
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.training import held_out

QUIET = {"progress": False, "mlflow_experiment": None}
SMALL = QUIET | {"global_batch_size": 2, "group_size": 2, "sampling_max_tokens": 2, "max_turns": 1}
SOURCE = """
from mtrl_jax import Environment, Task
env = Environment([Task(f"{prompt}", {{"n": n % 3}}) for n in range(40)])
"""


def write_env(prompt):
    Path("cases.py").write_text(SOURCE.format(prompt=prompt))
    return "cases.py:env"


def numbers(path):
    return [group[0].task.prompt.split()[1].rstrip(".") for group in read_episodes(path)]


def kept_apart(before, after, **keys):
    """The test tasks of `after`, for a run that trained on `before`."""
    earlier, mixture = (
        Mixture.of_env(Recipe().updated(env=Environment(tasks), **own))
        for tasks, own in ((before, {}), (after, keys))
    )
    held_out.keep_apart(mixture, held_out.record_of(earlier), not keys)
    return [[task.data["n"] for task in own.tasks("test")] for own in (earlier, mixture)]


TASKS = [Task(f"Order {n} of shelf {n % 7} is late.", data={"n": n}) for n in range(100)]


@pytest.mark.parametrize(
    "edit",
    [
        "{} ".format,
        str.upper,
        "Please help. {} Thanks!".format,
        lambda p: p.replace("late", "overdue"),
    ],
)
def test_edited_prompts_keep_their_side(edit):
    before, after = kept_apart(TASKS, [replace(t, prompt=edit(t.prompt)) for t in TASKS])
    assert after == before


def test_another_split_seed_tests_only_on_former_test_tasks():
    before, after = kept_apart(TASKS, TASKS, split_seed=1, test_fraction=0.5)
    assert after and set(after) < set(before)


def test_one_prompt_with_many_ids_is_many_tasks():
    tasks = [Task("Play.", data={"n": n}, id=str(n)) for n in range(100)]
    before, after = kept_apart(tasks, tasks)
    assert after == before and len(after) == 15


@pytest.fixture
def trained(tiny_run):
    keys = SMALL | {"warm_start_from": str(tiny_run), "max_steps": 1}
    return train("tiny", "run", env=write_env("Case {n}"), **keys).out


def test_evaluation_and_resume_after_an_edit(trained):
    tested = evaluate("cases.py:env", run=trained, out="before", **QUIET)["tasks"]
    write_env("Case {n}. ")
    evaluate("cases.py:env", run=trained, out="after", **QUIET)
    assert numbers("after/episodes.jsonl") == numbers("before/episodes.jsonl") and tested == 6
    train("tiny", trained, resume=True, max_steps=2, progress=False)
    assert numbers("run/episodes/val-000002.jsonl") == numbers("run/episodes/val-000000.jsonl")

    write_env("Case {chr(200 + n)}")
    with pytest.raises(UserError, match="same tasks in other words"):
        evaluate("cases.py:env", run=trained, **QUIET)


def test_a_run_of_format_1_is_checked_by_its_episodes(trained):
    recorded = RunFolder(trained).task_record()
    (trained / "tasks.json").unlink()

    def recovered():
        recipe = RunFolder(trained).recipe()
        return held_out.stored_record(RunFolder(trained), recipe, Mixture.of_env(recipe))

    assert recovered()["test"] == recorded["test"]
    write_env("Case {n}. ")
    with pytest.raises(UserError, match="stored no list of its tasks"):
        recovered()
    write_env("Case {n}")
    shutil.rmtree(trained / "episodes")
    with pytest.raises(UserError, match="stored no list of its tasks"):
        recovered()


def test_a_borrowed_warm_start_is_not_validated_on_its_demonstrations(quick, tiny_run):
    train("tiny", "run", progress=False, split_seed=1, **quick | {"max_steps": 0})
    taught = {task.id for task in Mixture.of_env(RunFolder(tiny_run).recipe()).tasks("train")}
    naive = Mixture.of_env(RunFolder("run").recipe()).tasks("val")[:8]
    assert taught & {task.id for task in naive}
    assert not taught & {g[0].task.id for g in read_episodes("run/episodes/val-000000.jsonl")}
    assert json.loads(Path("run/tasks.json").read_text())["taught"]
