import json
import shutil
from pathlib import Path

import pytest
from helpers import arguments, mtrl

from mtrl_jax import RunError, UserError, load_recipe, sweep
from mtrl_jax.jobs.summaries import show_sweep
from mtrl_jax.recipe import parse_varied
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.runs.sweep_folder import SweepFolder


def test_a_sweep_survives_a_failure_goes_on_and_is_written_again_from_its_records(quick, capsys):
    keys = quick | {"max_steps": 1}
    vary = {"advantage_method": ["rloo", "rlo"], "learning_rate": ["1e-4"]}
    good, bad = sweep("tiny", "out", vary=vary, seeds=2, **keys)["rows"]
    assert good["settings"] == {"advantage_method": "rloo", "learning_rate": 1e-4}
    assert (good["seeds"], bad["seeds"], bad["success_rate"]) == (2, 0, None)
    assert "Did you mean 'rloo'" in bad["failures"][1]["error"]
    folders = [RunFolder(path) for path in sorted(Path("out/runs").glob("*=rloo-*"))]
    ends = [folder.metrics()[-1]["val/success_rate"] for folder in folders]
    assert good["success_rate"] == sum(ends) / 2 and [f.recipe().seed for f in folders] == [0, 1]

    vary["advantage_method"].pop()
    result = sweep("tiny", "out", vary=vary, seeds=2, **keys | {"max_steps": 2})
    assert result["rows"][0]["steps"] == [0, 1, 2]
    show_sweep(result)
    assert "Each seed" in Path("out/table.md").read_text() and "rloo" in capsys.readouterr().out

    with pytest.raises(RunError, match="past max_steps"):
        sweep("tiny", "out", vary=vary, seeds=2, **keys)
    with pytest.raises(UserError, match="another val_every"):
        sweep("tiny", "out", vary=vary, val_every=1, **quick)

    shutil.rmtree("out/runs")
    varied = "--vary", "advantage_method=rloo", "--vary", "learning_rate=0.0001", "--seeds", 2
    again = mtrl("sweep", "tiny", *arguments(quick), *varied, "--out", "out", "--json")
    assert (json.loads(again.stdout), again.stderr) == (result, "")
    with pytest.raises(UserError, match="measured with another group_size"):
        sweep("tiny", "out", vary=vary, group_size=2, **quick)


@pytest.mark.slow
def test_runs_share_a_warm_start_only_if_it_would_be_the_same():
    keys = {"warm_start_demonstrations": 2, "max_steps": 0, "max_eval_tasks": 1}
    keys |= {"sampling_max_tokens": 1, "mlflow_experiment": None}
    vary = [{"loss_fn": "ppo"}, {"loss_fn": "cispo"}, {"warm_start_epochs": 2}]
    sweep("tiny", "out", vary=vary, progress=False, **keys)
    names = "loss_fn=ppo", "loss_fn=cispo", "warm_start_epochs=2"
    ppo, cispo, longer = (RunFolder(f"out/runs/{n}-seed0").recipe().warm_start_from for n in names)
    assert ppo == cispo != longer and len(list(Path("out/runs").glob("warm_start-*"))) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vary": {"group_sise": [2]}}, "Did you mean 'group_size'"),
        ({"vary": {"group_size": [2, "two"]}}, "group_size='two'"),
        ({"vary": {"loss_fn": "ppo"}}, "a list of values"),
        ({"vary": {"seed": [1, 2]}}, "--seeds"),
        ({"vary": {"gamma": [1, "1.0"]}}, "are the same"),
        ({"vary": {"gamma": [1]}, "gamma": 0.5}, "both set and varied"),
        ({"seeds": 10**9}, "10,000 runs"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(options, cause):
    with pytest.raises(UserError, match=cause):
        sweep("tiny", "out", **options)
    assert not Path("out").exists()


def test_a_result_does_not_outlive_an_edit_to_its_code():
    code = "SIGN = 1\ndef scaled(r): return SIGN * r\ndef mine(r): return scaled(r)\n"
    Path("mine.py").write_text(code)
    folder, recipe = SweepFolder("out"), load_recipe("tiny", advantage_method="mine.py:mine")
    with folder.writing():
        record = folder.finish("run", recipe, {})
    Path("mine.py").write_text(f"{code}# Another\ndef other(r): return r")
    assert folder.finished("run", recipe) == record
    for edit in [("= 1", "= -1"), ("* r", "/ r"), ("return scaled", "return -scaled")]:
        Path("mine.py").write_text(code.replace(*edit))
        with pytest.raises(UserError, match="code of advantage_method has changed"):
            folder.finished("run", recipe)


def test_a_folder_with_other_files_is_left_alone():
    Path("results.json").write_text("mine")
    with pytest.raises(UserError, match="not an empty folder"):
        sweep("tiny", ".")


def test_values_are_split_at_commas_outside_brackets():
    assert parse_varied(["env={refund: 2, sql: 1}, a.py:env,", "teacher=null,b"]) == {
        "env": [{"refund": 2, "sql": 1}, "a.py:env"],
        "teacher": [None, "b"],
    }
    with pytest.raises(UserError, match="key=a,b"):
        parse_varied(["env"])


CASES = """
import json
from mtrl_jax import Environment, Task
env = Environment([Task(prompt, {"a": label}) for prompt, label in json.load(open("rows.json"))])
"""


@pytest.mark.parametrize(
    "edited", [[["one", 2], ["two", 2]], [["one", 1], ["too", 2]], [["one", 1]]]
)
def test_a_result_or_an_unfinished_run_does_not_outlive_an_edit_to_its_data(edited):
    Path("cases.py").write_text(CASES)
    Path("rows.json").write_text(json.dumps([["one", 1], ["two", 2]]))
    folder, recipe = SweepFolder("out"), load_recipe("tiny", env="cases.py:env")
    with folder.writing():
        folder.claim(folder.run("run"), recipe)
        record = folder.finish("run", recipe, {})
    folder.run("run").mkdir()
    RunFolder(folder.run("run")).write_recipe(recipe)
    assert folder.finished("run", recipe) == record and record["made_by"]["jax"]
    Path("rows.json").write_text(json.dumps(edited))
    with pytest.raises(UserError, match="environment or its data has changed"):
        folder.finished("run", recipe)
    with pytest.raises(UserError, match="environment or its data has changed"):
        folder.claim(folder.run("run"), recipe)


@pytest.mark.parametrize("code", ["mine.py:mine", "mine:mine"])
def test_a_result_does_not_outlive_an_edit_to_a_module_that_its_code_imports(code):
    Path("mine.py").write_text("import numpy\nfrom signs import SIGN\ndef mine(r): return SIGN * r")
    Path("signs.py").write_text("SIGN = 1")
    folder, recipe = SweepFolder("out"), load_recipe("tiny", advantage_method=code)
    with folder.writing():
        record = folder.finish("run", recipe, {})
    assert folder.finished("run", recipe) == record
    Path("signs.py").write_text("SIGN = -1")
    with pytest.raises(UserError, match="module signs has changed"):
        folder.finished("run", recipe)


def test_a_result_does_not_outlive_an_edit_to_a_table_that_only_its_tools_read():
    Path("cases.py").write_text(f"{CASES}\nTABLE = open('table.txt').read(); open('log', 'a')")
    Path("rows.json").write_text('[["one", 1]]')
    Path("table.txt").write_text("1")
    folder, recipe = SweepFolder("out"), load_recipe("tiny", env="cases.py:env")
    with folder.writing():
        record = folder.finish("run", recipe, {})
    Path("log").write_text("A file that it writes is no input.")
    assert folder.finished("run", recipe) == record
    Path("table.txt").write_text("2")
    with pytest.raises(UserError, match="table.txt has changed"):
        SweepFolder("out").finished("run", recipe)
