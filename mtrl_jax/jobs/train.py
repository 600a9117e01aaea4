"""The training job: an optional warm start, then RL."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtrl_jax.diagnostics.alarms import History
from mtrl_jax.errors import UserError
from mtrl_jax.io.display import Display
from mtrl_jax.io.signals import terminable
from mtrl_jax.jobs.preflight import plan_training
from mtrl_jax.jobs.report import report
from mtrl_jax.jobs.resuming import resumed_recipe
from mtrl_jax.model import hosts, runtime
from mtrl_jax.recipe import Recipe, is_built_in, load_recipe
from mtrl_jax.records import Finding, Metrics
from mtrl_jax.runs.folder import RunFolder, new_folder
from mtrl_jax.training.journal import Journal
from mtrl_jax.training.loop import OnStep, reinforce
from mtrl_jax.training.start import start_learner


@dataclass(frozen=True)
class TrainResult:
    out: Path
    metrics: list[Metrics]
    """The lines of metrics.jsonl, from step 0."""
    findings: list[Finding]
    usage: Metrics
    """The `usage/` metrics, summed over the run."""
    mlflow_uri: str | None
    is_stuck: bool = False
    """Whether it ended because its batches gave nothing to learn from."""
    passed_findings: Sequence[Mapping[str, Any]] = ()
    """The alarms that stood earlier, each with the last `step` at which it did."""
    verdict: str = ""
    best_step: int | None = None


def train(
    recipe: str | Path | Mapping[str, Any] | Recipe,
    out: str | Path | None = None,
    *,
    resume: bool = False,
    progress: bool = True,
    on_step: OnStep | None = None,
    **overrides: Any,
) -> TrainResult:
    """Train by a recipe: a built-in name, a YAML file or a mapping, with `overrides` on top.

    `env`, `agent`, `reward`, `advantage_method` and the like may be Python objects. Without `out`,
    the run gets a new folder under `runs`. `on_step` is given each step's metrics, and ends the run
    by returning True.
    """
    source = load_recipe(recipe)
    resolved = source.updated(**overrides)
    if resume and out is None:
        raise UserError("To resume, name the run's folder with --out.")
    runtime.prepare()
    leads, name = hosts.is_leader(), Path(recipe).stem if isinstance(recipe, str | Path) else "run"
    display = Display(progress and leads)
    with ExitStack() as stack:
        out = out or (stack.enter_context(new_folder(name)) if leads else "")
        run = RunFolder(hosts.gather(str(out))[0], is_writer=leads)
        stack.enter_context(run.writing(resume))
        stack.enter_context(terminable())
        if not leads:
            hosts.gather("the folder is ready")
        if run.exists:
            resolved = resumed_recipe(run, source, is_built_in(recipe), overrides)
        else:
            run.write_recipe(resolved)
        plan = plan_training(resolved, run, display)
        run.write_recipe(plan.recipe)
        run.write_task_record(plan.task_record)
        run.note_provenance()
        run.note(source_recipe=source.plain(), findings=list(map(vars, plan.findings)))
        if leads:
            hosts.gather("the folder is ready")
        with Journal(plan.recipe, run, display) as journal:
            reinforce(plan, *start_learner(plan, journal), journal, on_step)
            journal.flush()
            return _result(journal)


def _result(journal: Journal) -> TrainResult:
    folder, rows = journal.folder, journal.rows
    summary = hosts.gather(report(folder.path)["runs"][0] if folder.is_writer else None)[0]
    names = {name: None for row in rows for name in row if name.startswith("usage/")}
    return TrainResult(
        out=folder.path,
        metrics=rows,
        findings=[Finding(**finding) for finding in summary["findings"]],
        usage={name: sum(row.get(name, 0) for row in rows) for name in names},
        mlflow_uri=journal.mlflow_uri,
        is_stuck=History(journal.recipe, rows).stuck,
        passed_findings=summary["passed_findings"],
        verdict=summary["verdict"],
        best_step=summary["best_step"],
    )
