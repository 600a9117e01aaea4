"""The evaluation job: how often a policy really succeeds, and how sure we can be of that."""

import json
import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mtrl_jax.engines.episode_files import write_episodes
from mtrl_jax.engines.run_folder import RunFolder, new_folder
from mtrl_jax.engines.tracking import Tracker
from mtrl_jax.envs.builtin import BUILT_IN
from mtrl_jax.envs.environment import SPLITS
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.envs.sop import TABLES
from mtrl_jax.errors import RunError, UserError, suggest
from mtrl_jax.files import write_text
from mtrl_jax.jobs import metrics
from mtrl_jax.jobs.candidate import Candidate
from mtrl_jax.jobs.display import Display
from mtrl_jax.jobs.scorecard import compare, scorecard
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Group

FORMAT_VERSION = 1


def evaluate(
    env: Any,
    *,
    model: str | None = None,
    run: str | Path | None = None,
    endpoint: str | None = None,
    checkpoint: int | str = "last",
    split: str = "test",
    out: str | Path | None = None,
    progress: bool = True,
    **overrides: Any,
) -> dict[str, Any]:
    """Score a model, a run (with its starting policy as `baseline`) or an OpenAI-compatible URL.

    With `endpoint`, `model` names the model there. For a folder of SOP folders, the result has a
    row for each under `domains`.
    """
    if split not in (*SPLITS, "all"):
        raise UserError(f"Unknown split '{split}'. {suggest(split, (*SPLITS, 'all'))}")
    domains = find_domains(env)
    candidate = Candidate.open(env, model, run, endpoint, checkpoint, overrides)
    folder = Path(out).expanduser().absolute() if out else _default_folder(run)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Choose another --out.")
    job = Evaluation(candidate, split, folder, Display(progress))
    try:
        result = (
            {"domains": job.of_domains(domains)} if domains else job.of_env(candidate.recipe, "")
        )
    finally:
        if job.tracker and (lost := job.tracker.close()):
            logging.getLogger(__name__).warning("%s. %s has everything.", lost, folder)
    result = {"format_version": FORMAT_VERSION, "policy": candidate.name, "split": split} | result
    result["out"] = str(folder)
    job.make_folder()
    write_text(folder / "results.json", json.dumps(result, indent=1) + "\n")
    return result


class Evaluation:
    def __init__(self, candidate: Candidate, split: str, folder: Path, display: Display) -> None:
        self.candidate, self.split, self.folder, self.display = candidate, split, folder, display
        self.tracker: Tracker | None = None

    def of_domains(self, domains: Sequence[Path]) -> dict[str, Any]:
        rows = {}
        for domain in domains:
            self.display.say(f"Evaluating {domain.name}.")
            try:
                rows[domain.name] = self.of_env(
                    self.candidate.recipe.updated(env=domain), domain.name
                )
            except (UserError, RunError) as error:
                rows[domain.name] = {"error": str(error)}
        return rows

    def of_env(self, recipe: Recipe, domain: str) -> dict[str, Any]:
        mixture = Mixture.of_prompts(recipe)
        findings = [
            f
            for part in mixture.parts.values()
            for f in part.findings
            if f.code != "training_restricted"
        ]
        for finding in findings:
            self.display.finding(finding)
        if not (tasks := mixture.tasks(self.split)[: recipe.max_eval_tasks]):
            raise UserError(f"The {self.split} split has no task. Try --split all.")
        self.make_folder()
        size, sampling = recipe.eval_group_size, recipe.eval_sampling
        play = partial(self.candidate.play, recipe, mixture, tasks, size, sampling, self.display)
        groups, usage = play()
        self._record(recipe, groups, domain)
        result = scorecard(recipe, groups) | {"usage": usage, "findings": list(map(vars, findings))}
        if self.candidate.subject and self.candidate.subject.run:
            result["step"] = self.candidate.subject.step
            baseline = play(at_start=True)[0] if result["step"] else groups
            self._record(recipe, baseline, domain, "baseline")
            result["baseline"] = scorecard(recipe, baseline)
            result["comparison"] = compare(recipe, baseline, groups)
        return result

    def make_folder(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot write to {self.folder}: {error.strerror}.") from error

    def _record(self, recipe: Recipe, groups: Sequence[Group], *names: str) -> None:
        parts = [name for name in names if name]
        write_episodes(self.folder / f"{'-'.join([*parts, 'episodes'])}.jsonl", groups)
        if not self.tracker:
            self.tracker = Tracker(self.folder, recipe.mlflow_experiment)
            self.tracker.log_params(
                recipe.shareable() | {"policy": self.candidate.name, "split": self.split}
            )
        prefix = "/".join(["eval", *parts, ""])
        self.tracker.log_metrics(
            0, metrics.prefixed(prefix, metrics.validation_metrics(recipe, groups))
        )
        self.tracker.log_episodes(0, prefix[:-1], metrics.flatten(groups)[: recipe.traces_per_step])


def find_domains(env: Any) -> list[Path]:
    """The SOP folders in a folder that is not one itself. A broken one is still a domain."""
    if not isinstance(env, str | Path) or env in BUILT_IN:
        return []
    folder = Path(env).expanduser()
    if not os.path.isdir(folder) or (folder / "sop.txt").exists():
        return []
    marks = ("sop.txt", "toolspecs.json", "metadata.json", *TABLES)
    return [
        path for path in sorted(folder.iterdir()) if any((path / mark).exists() for mark in marks)
    ]


def _default_folder(run: str | Path | None) -> Path:
    # Beside the run, to share its MLflow store.
    return new_folder("eval", RunFolder(run).path.parent if run else Path("runs")).absolute()
