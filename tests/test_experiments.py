import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow
MEASURING = re.compile(r"Measuring|Run \d+ of")


def run_study(name, *arguments):
    command = [sys.executable, ROOT / f"experiments/{name}.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr
    return done


def check_quick_mode(name, *arguments):
    """It measures and publishes; a second time it measures nothing, and publishes the same."""
    results = Path("runs/quick/results") / name
    first = run_study(name, "--quick", *arguments)
    page = (results / "README.md").read_text()
    assert MEASURING.search(first.stderr) and first.stdout.strip() in page
    for path in results.glob("*.json"):
        assert {"settings", "commit", "hardware", "seconds"} <= json.loads(path.read_text()).keys()
    assert not MEASURING.search(run_study(name, "--quick", *arguments).stderr)
    assert (results / "README.md").read_text() == page
    return page


@pytest.mark.parametrize(
    "name", ["estimators", "grpo_rloo", "staleness", "rewards", "reward_alone"]
)
def test_quick_studies(name):
    assert "figure.png" in check_quick_mode(name)


def test_the_gpus_benchmark_runs_at_toy_sizes():
    pytest.importorskip("peft")
    results = list(map(json.loads, run_study("gpu", "out", "--quick").stdout.splitlines()))
    by_part = {result["part"]: result for result in results}
    assert by_part["check"]["is_right"] and len(by_part["train_tiny"]["success"]) == 2
    assert by_part["time_workload"]["logprob_gap"] < 0.05 < by_part["time_baseline"]["ms_a_token"]
    assert list(Path("out/profile").rglob("*.trace.json.gz"))


def test_quick_study_of_twc():
    pytest.importorskip("textworld_express")
    if not shutil.which("java"):
        pytest.skip("TextWorldExpress needs Java")
    assert "Warm start and RL, seed 0" in check_quick_mode("twc")


def test_the_estimator_pages_command_gives_its_table():
    stored = ROOT / "experiments/results/estimators"
    shutil.copytree(stored / "finished", "estimators/finished")
    page = (stored / "README.md").read_text()
    command = re.search(r"```sh\nmtrl (.*?)```", page, re.S)[1]
    subprocess.run(f"{sys.executable} -m mtrl_jax {command}", shell=True, check=True, timeout=120)
    assert Path("estimators/table.md").read_text() in page


@pytest.mark.parametrize("only", ["v1", "service-required"])
def test_quick_training_on_sop_bench(sop_bench, only):
    page = check_quick_mode("sop_bench", sop_bench, "--only", only)
    rows = "required steps, seed 0 | ", "untrained", "not yet run"
    assert all(row in page.lower() for row in rows)


def test_quick_table_gives_a_broken_domain_its_row(sop_bench, tiny_run):
    shutil.copytree(sop_bench / "traffic_spoofing_detection", "data/traffic_spoofing_detection")
    Path("data/broken").mkdir()
    Path("data/broken/sop.txt").write_text("Decide.")
    model = tiny_run / "base"
    page = run_study("sop_table", "data", "--quick", "--model", model).stdout
    broken, traffic = page.splitlines()[2:]
    assert "toolspecs.json" in broken and os.getcwd() not in broken
    assert all(cells in traffic for cells in ("| replayed |", "| 46.0 |", "| base | 2 |"))


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_and_are_stored_with_their_plots(path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))

    def count_plots(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return sum("image/png" in output.get("data", ()) for output in outputs)

    notebook = nbformat.read(path, 4)
    stored = count_plots(notebook)
    assert count_plots(nbclient.execute(notebook, timeout=900)) == stored > 0
