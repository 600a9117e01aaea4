"""What a run trained on is never counted as held out."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtrl_jax import (
    Environment,
    Task,
    UserError,
    evaluate,
    load_environment,
    load_recipe,
    read_episodes,
    train,
)
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.recipe import Recipe
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.training import held_out, old_task_records
from mtrl_jax.training.task_record import record_of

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


def mixture_of(env, **keys):
    return Mixture.of_env(Recipe().updated(env=env, **keys))


def kept_apart(before, after, **keys):
    """The test tasks of `before`, and of `after` for a run that trained on `before`."""
    earlier, mixture = mixture_of(Environment(before)), mixture_of(Environment(after), **keys)
    held_out.keep_apart(mixture, record_of(earlier), not keys)
    return [[task.data["n"] for task in own.tasks("test")] for own in (earlier, mixture)]


TASKS = [Task(f"Order {n} of shelf {n % 7} is late.", data={"n": n}) for n in range(100)]


@given(st.integers(1, 99), st.integers(0, 9))
def test_adding_tasks_moves_no_other_between_splits(count, seed):
    few, all_ = Environment(TASKS[:count]).split(seed), Environment(TASKS).split(seed)
    assert few == {name: [t for t in tasks if t.data["n"] < count] for name, tasks in all_.items()}


def test_a_split_by_rank_has_exact_sizes_and_is_that_of_earlier_recipes():
    assert [len(t) for t in Environment(TASKS).split(method="rank").values()] == [70, 15, 15]
    assert load_recipe({"format_version": 2}).split_method == "rank"


def test_tasks_that_get_other_ids_are_known_by_their_prompts():
    before, after = kept_apart(TASKS, [replace(t, id=f"row {t.data['n']}") for t in TASKS])
    assert after == before


def games(**sizes):
    def game(size):
        tasks = [Task(f"Game {seed}", id=str(seed)) for seed in range(size + 8)]
        return Environment({"train": tasks[:size], "val": tasks[size:]})

    return {game(size): 1 for size in sizes.values()}


@pytest.mark.parametrize("is_format_2", [False, True])
def test_an_id_names_a_task_only_within_its_environment(is_format_2):
    mixture = mixture_of(games(chess=10, go=100))
    record = record_of(mixture)
    if is_format_2:
        hashes = iter(old_task_records._old_hashes(mixture.tasks("all")))
        stored = {split: [next(hashes) for _ in tasks] for split, tasks in record.items()}
        record = old_task_records.from_format_2(stored, mixture)
    assert held_out.keep_apart(mixture, record, same_split=True) == 0
    assert len(mixture.tasks("val")) == 16


def test_an_environment_under_another_name_is_still_known():
    record = record_of(mixture_of("refund"))
    trained = load_environment("refund").tasks["train"]
    assert held_out.keep_apart(mixture_of(Environment({"test": trained})), record) == len(trained)


def test_another_split_seed_tests_only_on_former_test_tasks():
    before, after = kept_apart(TASKS, TASKS, split_seed=1, test_fraction=0.5)
    assert after and set(after) < set(before)


def test_one_prompt_with_many_ids_is_many_tasks():
    tasks = [Task("Play.", data={"n": n}, id=str(n)) for n in range(100)]
    before, after = kept_apart(tasks, tasks)
    assert after == before and len(after) > 5


@pytest.fixture
def trained(tiny_run):
    keys = SMALL | {"warm_start_from": str(tiny_run), "max_steps": 1}
    return train("tiny", "run", env=write_env("Case {n}"), **keys).out


def test_evaluation_and_resume_after_tasks_are_added_or_reworded(trained):
    evaluate("cases.py:env", run=trained, out="before", **QUIET)
    Path("cases.py").write_text(Path("cases.py").read_text().replace("40", "60"))
    evaluate("cases.py:env", run=trained, out="after", **QUIET)
    before, after = numbers("before/episodes.jsonl"), numbers("after/episodes.jsonl")
    assert before and [number for number in after if int(number) < 40] == before
    train("tiny", trained, resume=True, max_steps=2, progress=False)
    first = numbers("run/episodes/val-000000.jsonl")
    assert numbers("run/episodes/val-000002.jsonl")[: len(first)] == first

    write_env("Case {n}. ")
    with pytest.raises(UserError, match="same tasks in other words"):
        evaluate("cases.py:env", run=trained, **QUIET)


def test_a_task_with_an_id_is_known_when_its_prompt_is_edited():
    def tasks(wording):
        return Environment([Task(f"{wording} {n}", data={"n": n}, id=str(n)) for n in range(100)])

    earlier, mixture = mixture_of(tasks("Case")), mixture_of(tasks("Matter"), split_seed=1)
    record = held_out._with_present_prompts(record_of(earlier), mixture.tasks("all"))
    assert held_out.keep_apart(mixture, record)
    assert {t.id for t in mixture.tasks("test")} <= {t.id for t in earlier.tasks("test")}


def test_a_borrowed_warm_start_trains_on_the_tasks_that_its_run_held_out(quick):
    tasks = load_environment("refund").tasks["test"][:32]
    env = Environment(tasks, load_environment("refund").tools)
    run = train("tiny", "run", env=env, **quick | SMALL | {"max_steps": 1})
    assert run.metrics[-1]["step"] == 1


def test_a_run_of_format_1_is_checked_by_its_episodes(trained):
    recorded = held_out.read_record(RunFolder(trained), mixture_of("cases.py:env"))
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
    assert json.loads(Path("run/tasks.json").read_text())["splits"]["taught"]
