"""The episodes job: the transcripts of a run or an evaluation that a reader asks for."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mtrl_jax.diagnostics.metrics import flatten, succeeded
from mtrl_jax.envs.values import to_json
from mtrl_jax.errors import UserError, suggest
from mtrl_jax.io.files import read_json_object
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Episode
from mtrl_jax.runs.episodes import read_episodes
from mtrl_jax.runs.folder import RunFolder

KINDS = ("train", "val", "val_greedy", "val_sampled")
Found = Iterator[tuple[dict[str, Any], Episode]]
"""Episodes, each with where it comes from."""


def episodes(
    folder: str | Path,
    *,
    step: int | None = None,
    split: str | None = None,
    failed: bool = False,
    task: str | None = None,
) -> dict[str, Any]:
    """Those of a run's last training step, or of an evaluation, unless more is said.

    With `task` and no `step`, every step is searched. `failed` keeps those that did not succeed.
    """
    run = RunFolder(folder)
    if run.exists:
        recipe, found = run.recipe(), _of_run(run, step, split, every_step=task is not None)
    elif (run.path / "results.json").exists() and any(run.path.glob("*episodes.jsonl")):
        recipe, found = Recipe(), _of_evaluation(run.path, step, split)
    else:
        raise UserError(f"{run.path} is the folder of neither a run nor an evaluation.")
    of_task = [(place, e) for place, e in found if task is None or e.task.id == str(task)]
    if task is not None and not of_task:
        raise UserError(f"None of these episodes is of task '{task}'.")
    chosen = [(place, e) for place, e in of_task if not (failed and succeeded(recipe, e))]
    return {"episodes": [place | _described(episode) for place, episode in chosen]}


def _of_run(run: RunFolder, step: int | None, split: str | None, every_step: bool) -> Found:
    stored = {kind: steps for kind in KINDS if (steps := run.episode_steps(kind))}
    if not stored:
        raise UserError(f"{run.path} has no episodes.")
    if split and split not in stored:
        raise UserError(f"{run.path} has no '{split}' episodes. {suggest(split, stored)}")
    kinds = [split] if split else [kind for kind in KINDS[:2] if kind in stored]
    places = [(own, kind) for kind in kinds for own in stored[kind] if step in (None, own)]
    if not places:
        steps = sorted({own for kind in kinds for own in stored[kind]})
        listed = ", ".join(map(str, steps)) if len(steps) <= 12 else f"{steps[0]} to {steps[-1]}"
        raise UserError(f"{run.path} has no such episodes of step {step}. It has steps {listed}.")
    if not every_step:
        places = [max(place for place in places if place[1] == places[0][1])]
    for own, kind in sorted(places):
        yield from (({"step": own, "split": kind}, e) for e in flatten(run.episodes(kind, own)))


def _of_evaluation(folder: Path, step: int | None, split: str | None) -> Found:
    results = read_json_object(folder / "results.json")
    if split not in (None, results["split"]):
        raise UserError(f"{folder} holds only the {results['split']} split.")
    for domain, result in results.get("domains", {"": results}).items():
        if "error" in result:
            continue
        is_start = step == 0 and "baseline" in result
        if step not in (None, result.get("step")) and not is_start:
            raise UserError(f"{folder} has no episodes of step {step}.")
        name = "-".join(filter(None, (domain, "baseline" * is_start, "episodes.jsonl")))
        place = {"step": 0 if is_start else result.get("step"), "split": results["split"]}
        yield from ((place, episode) for episode in flatten(read_episodes(folder / name)))


def _described(episode: Episode) -> dict[str, Any]:
    return {
        "task": episode.task.id,
        "env": episode.task.env,
        "labels": to_json(episode.task.labels),
        "reward": episode.reward.total if episode.reward else None,
        "success": episode.score.success if episode.score else None,
        "ending": episode.ending,
        "error": episode.error,
        "messages": episode.messages,
    }
