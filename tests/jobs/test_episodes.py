import json
from pathlib import Path

import pytest
from helpers import ROOT, mtrl

from mtrl_jax import UserError, episodes, evaluate, read_episodes
from mtrl_jax.jobs.summaries import show_episodes


def places(folder, **options):
    return sorted({(e["step"], e["split"]) for e in episodes(folder, **options)["episodes"]})


def test_a_runs_episodes_are_chosen_by_step_split_task_and_outcome(tiny_run):
    assert places(tiny_run) == [(25, "train")]
    assert places(tiny_run, step=0) == [(0, "val")]
    assert places(tiny_run, split="val_sampled", step=5) == [(5, "val_sampled")]
    start = [group[0] for group in read_episodes(tiny_run / "episodes/val-000000.jsonl")]
    assert places(tiny_run, task=start[0].task.id) == [(step, "val") for step in range(0, 26, 5)]
    failed = json.loads(mtrl("episodes", tiny_run, "--step", 0, "--failed", "--json").stdout)
    assert [e["task"] for e in failed["episodes"]] == [
        episode.task.id for episode in start if not episode.score.success
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"step": 3, "split": "val"}, "It has steps 0, 5, 10"),
        ({"split": "test"}, "no 'test' episodes"),
        ({"task": "nothing", "step": 1}, "task 'nothing'"),
    ],
)
def test_what_is_not_there_is_named(tiny_run, options, cause):
    with pytest.raises(UserError, match=cause):
        episodes(tiny_run, **options)
    with pytest.raises(UserError, match="neither a run nor an evaluation"):
        episodes(".")


def test_an_evaluation_has_its_step_and_its_start(tiny_run):
    keys = {"max_eval_tasks": 2, "mlflow_experiment": None, "progress": False}
    evaluate("refund", run=tiny_run, checkpoint="last", out="scored", **keys)
    assert (places("scored"), places("scored", step=0)) == ([(25, "test")], [(0, "test")])


def test_a_released_run_reads_and_text_stays_text(capsys):
    result = episodes(ROOT / "tests/released/run")
    first = result["episodes"][0]
    first["messages"][1]["content"] = "[red]\x1b[2J\nsecond line"
    show_episodes({"episodes": [first, first, result["episodes"][1]]})
    said = capsys.readouterr().out
    assert "[red]" in said and "\x1b" not in said and "\n             second line" in said
    assert "2 times" in said and "(as above)" in said and "get_order(" in said


def test_the_report_opens_with_the_verdict_and_shows_a_task_that_changed(tiny_run):
    page = Path(tiny_run, "report.html").read_text().partition("</style>")[2]
    assert page.index("Held-out success is") < page.index("<table>")
    before, after = page.partition('class="pair"')[2].split("Step ")[1:3]
    assert before.startswith("0:") and "failure" in before[:60]
    assert after.startswith("25:") and "success" in after[:60]
