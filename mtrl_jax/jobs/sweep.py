"""The sweep job: a grid of runs over seeds, and one table of them."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from mtrl_jax.diagnostics import sweep_page
from mtrl_jax.diagnostics.comparison import compare_settings
from mtrl_jax.errors import RunError, UserError, describe, message_of
from mtrl_jax.io.display import Display
from mtrl_jax.io.files import write_text
from mtrl_jax.io.user_code import PYTHON_OBJECT, forget_files
from mtrl_jax.jobs.train import TrainResult, train
from mtrl_jax.model import runtime
from mtrl_jax.recipe import Recipe, load_recipe
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.runs.success import Success
from mtrl_jax.runs.sweep_folder import FORMAT_VERSION, SweepFolder, run_name
from mtrl_jax.settings import START

MAX_RUNS = 10_000


def sweep(
    recipe: str | Path | Mapping[str, Any] | Recipe,
    out: str | Path,
    *,
    vary: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]] = (),
    seeds: int = 1,
    progress: bool = True,
    **overrides: Any,
) -> dict[str, Any]:
    """Train each setting on `seeds` seeds, from the recipe's on, and compare them with the first.

    `vary` maps keys to their values, of which every combination is a setting; or it lists the
    settings. What has finished in `out` is not run again, and what was interrupted goes on.
    """
    base, folder, display = load_recipe(recipe, **overrides), SweepFolder(out), Display(progress)
    grid, base = _grid(vary, seeds, overrides), folder.continuing(base)
    recipes = [base.updated(**settings) for settings in grid]
    labels = list(map(_labels, grid, recipes))
    if len({run_name(own, 0) for own in labels}) < len(labels):
        raise UserError("Two settings of the sweep are the same. A function goes by its __name__.")
    records: list[list[dict[str, Any]]] = [[] for _ in grid]
    failures: list[list[dict[str, Any]]] = [[] for _ in grid]
    # Seed by seed, so that a sweep which is stopped has the same seeds of every setting.
    runs = list(product(range(base.seed, base.seed + seeds), range(len(grid))))
    planned = {run_name(labels[i], seed): recipes[i].updated(seed=seed) for seed, i in runs}
    with folder.writing():
        finished = _finished_runs(folder, planned)
        for number, (seed, index) in enumerate(runs, 1):
            own = planned[name := run_name(labels[index], seed)]
            if not (record := finished.get(name)):
                display.say(f"Run {number} of {len(runs)}: {name}")
                try:
                    record = folder.finish(name, own, _measure(folder, name, own, labels[index]))
                except Exception as error:  # the other runs may be sound
                    is_plain = isinstance(error, UserError | RunError)
                    cause = message_of(error) if is_plain else describe(error)
                    failures[index].append({"seed": seed, "error": cause})
                    display.say(f"  failed: {cause}", "red")
                    continue
                measure = "success" if record["success"] else "reward"
                display.say(f"  {measure} {record[measure][0]:.3f} to {record[measure][-1]:.3f}")
            records[index].append(record)
        if not any(records):
            raise RunError(f"Every run failed. The first cause: {failures[0][0]['error']}")
        return _publish(folder, labels, records, failures)


def _finished_runs(folder: SweepFolder, planned: Mapping[str, Recipe]) -> dict[str, Any]:
    """Their records. All are checked before anything new is run."""
    records = {name: folder.finished(name, recipe) for name, recipe in planned.items()}
    finished = {name: record for name, record in records.items() if record}
    if len(finished) < len(planned):
        for name, record in finished.items():
            folder.require_unedited(name, record, planned[name])
    return finished


def _grid(vary: Any, seeds: int, overrides: Mapping[str, Any]) -> list[dict[str, Any]]:
    is_grid = isinstance(vary, Mapping)
    if is_grid and not all(isinstance(v, list | tuple | range) and v for v in vary.values()):
        raise UserError("vary should give each key a list of values.")
    count = seeds * (math.prod(map(len, vary.values())) if is_grid else len(vary) or 1)
    if not 0 < count <= MAX_RUNS:
        raise UserError(f"A sweep has 1 to {MAX_RUNS:,} runs, and this one would have {count:,}.")
    if is_grid:
        vary = [dict(zip(vary, values, strict=True)) for values in product(*vary.values())]
    varied = {key for settings in vary for key in settings}
    if "seed" in varied:
        raise UserError("Give the number of seeds with --seeds. They count up from the key `seed`.")
    if twice := sorted(varied & overrides.keys()):
        raise UserError(f"{twice[0]} is both set and varied.")
    return list(map(dict, vary)) or [{}]


def _labels(settings: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Numbers as the recipe reads them, code by its name, and paths as they were written."""
    plain = recipe.plain()

    def label(key: str, given: Any) -> Any:
        if callable(given):
            return getattr(given, "__name__", PYTHON_OBJECT)
        is_path = isinstance(plain[key], str) and Path(plain[key]).is_absolute()
        return str(given) if is_path else plain[key]

    return {key: label(key, given) for key, given in settings.items()}


def _measure(
    folder: SweepFolder, name: str, recipe: Recipe, varied: Mapping[str, Any]
) -> dict[str, Any]:
    # An object without a name cannot be told from another.
    unnamed = {key for key, value in recipe.plain().items() if value == PYTHON_OBJECT}
    can_share = unnamed.isdisjoint(varied.keys() & Recipe.keys_with(START))
    is_taught = recipe.warm_start_demonstrations or recipe.warm_start_file
    if is_taught and can_share and not recipe.warm_start_from:
        folder.claim(start := folder.warm_start(recipe), recipe, with_code=False)
        if not RunFolder(start).metrics():
            _train(start, recipe.updated(max_steps=0, max_eval_tasks=1, mlflow_experiment=None))
        recipe = recipe.updated(warm_start_from=start)
    folder.claim(folder.run(name), recipe)
    run = _train(folder.run(name), recipe)
    if not (validated := [row for row in run.metrics if "val/reward/mean" in row]):
        raise UserError("No task is held out, so there is nothing to compare. Raise val_fraction.")
    # A setting must not lead because its hardest tasks were not played.
    successes = [success for row in validated if (success := Success.held_out(row))]
    alarms = [own.code for own in run.findings] + [own["code"] for own in run.passed_findings]
    return {
        "seed": recipe.seed,
        "steps": [row["step"] for row in validated],
        "success": [success.at_worst for success in successes],
        "missing_tasks": [success.missing for success in successes],
        "reward": [row["val/reward/mean"] for row in validated],
        "tasks": successes[-1].tasks if successes else validated[-1]["val/reward/num_prompts"],
        "constant_success": validated[-1].get("val/constant_success_rate"),
        "alarms": sorted(alarms),
        "seconds": round(sum(row.get("timing_s/step", 0) for row in run.metrics), 1),
        "hardware": runtime.hardware(),
    }


def _train(out: Path, recipe: Recipe) -> TrainResult:
    if (done := len(RunFolder(out).metrics()) - 1) > recipe.max_steps:
        raise UserError(f"{out} has {done} steps, which is past max_steps. Use another --out.")
    forget_files()  # so that no run inherits the state of another's environment
    # As overrides, so that a resume refuses any that differ, and is given Python objects again.
    return train({}, out, resume=RunFolder(out).exists, progress=False, **dict(recipe))


def _publish(
    folder: SweepFolder,
    labels: Sequence[Mapping[str, Any]],
    records: Sequence[Sequence[Mapping[str, Any]]],
    failures: Sequence[Sequence[Mapping[str, Any]]],
) -> dict[str, Any]:
    measure, figures = compare_settings(records)
    rows = [
        {"settings": settings, **own, "failures": failed, "seconds": [r["seconds"] for r in runs]}
        for settings, own, failed, runs in zip(labels, figures, failures, records, strict=True)
    ]
    hardware = sorted({record["hardware"] for own in records for record in own})
    made_by = [record.get("made_by") for runs in records for record in runs]
    result = {
        "format_version": FORMAT_VERSION,
        "measure": measure,
        "hardware": hardware,
        "made_by": [code for number, code in enumerate(made_by) if code not in made_by[:number]],
        "rows": rows,
    }
    write_text(folder.path / "results.json", json.dumps(result) + "\n")
    write_text(folder.path / "table.md", sweep_page.markdown(result))
    sweep_page.figure(result).savefig(
        folder.path / "figure.png", dpi=90, metadata={"Software": None}
    )
    return result | {"out": str(folder.path)}
