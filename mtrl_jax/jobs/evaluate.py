"""The evaluation job: how often a policy really succeeds, and how sure we can be of that."""

import json
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from mtrl_jax.diagnostics import metrics
from mtrl_jax.diagnostics.scorecard import compare, scorecard
from mtrl_jax.diagnostics.verdict import judge_success
from mtrl_jax.envs.builtin import BUILT_IN
from mtrl_jax.envs.environment import SPLITS
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.envs.sop import TABLES
from mtrl_jax.errors import RunError, UserError, suggest
from mtrl_jax.io.display import Display
from mtrl_jax.io.files import unused_folder, write_text
from mtrl_jax.io.provenance import provenance
from mtrl_jax.jobs.examinee import Examinee
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Finding, Group, Sampling
from mtrl_jax.runs.episodes import write_episodes
from mtrl_jax.runs.folder import RunFolder, new_folder
from mtrl_jax.runs.success import missing_task_findings
from mtrl_jax.runs.tracking import Tracker
from mtrl_jax.training import held_out

FORMAT_VERSION = 3
"""Version 2 lacks `made_by`, `scored_tasks` and `missing_tasks`.

In version 1, intervals were bootstrapped, and rates left out every failed rollout.
"""


def evaluate(
    env: Any,
    *,
    model: str | None = None,
    run: str | Path | None = None,
    endpoint: str | None = None,
    api_key_variable: str | None = None,
    checkpoint: int | str | None = None,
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
    if "group_size" in overrides and "eval_group_size" not in overrides:
        raise UserError("An evaluation's rollouts of each task are set by eval_group_size.")
    domains, given = find_domains(env), out and unused_folder(out)
    examinee = Examinee.open(env, model, run, endpoint, api_key_variable, checkpoint, overrides)
    # Beside the run, to share its MLflow store.
    parent = RunFolder(run).path.parent if run else Path("runs")
    with nullcontext(given) if given else new_folder("eval", parent) as folder:
        decodings = _decodings(examinee, overrides)
        job = Evaluation(examinee, split, decodings, folder, Display(progress))
        try:
            result = (
                {"domains": job.of_domains(domains)} if domains else job.of_env(examinee.recipe, "")
            )
        finally:
            if job.tracker and (lost := job.tracker.close()):
                logging.getLogger(__name__).warning("%s. %s has everything.", lost, folder)
        heading = {"format_version": FORMAT_VERSION, "policy": examinee.name, "split": split}
        result = heading | result | {"out": str(folder), "made_by": provenance()}
        job.make_folder()
        write_text(folder / "results.json", json.dumps(result, indent=1) + "\n")
    return result


def _decodings(examinee: Examinee, given: Collection[str]) -> dict[str, tuple[int, Sampling]]:
    ways = examinee.recipe.decodings
    if "sampled" in ways and ("temperature" in given or "sampling_top_p" in given):
        ways = {"sampled": ways["sampled"]} | ways
    # An endpoint's calls are paid for, so it plays only as it was asked to.
    return dict(list(ways.items())[:1]) if examinee.endpoint else ways


class Evaluation:
    def __init__(
        self,
        examinee: Examinee,
        split: str,
        decodings: Mapping[str, tuple[int, Sampling]],
        folder: Path,
        display: Display,
    ) -> None:
        self.decodings = decodings
        self.examinee, self.split, self.folder, self.display = examinee, split, folder, display
        self.tracker: Tracker | None = None

    def of_domains(self, domains: Sequence[Path]) -> dict[str, Any]:
        rows = {}
        for domain in domains:
            self.display.say(f"Evaluating {domain.name}.")
            try:
                rows[domain.name] = self.of_env(
                    self.examinee.recipe.updated(env=domain), domain.name
                )
            except (UserError, RunError) as error:
                rows[domain.name] = {"error": str(error)}
        return rows

    def of_env(self, recipe: Recipe, domain: str) -> dict[str, Any]:
        mixture = Mixture.of_prompts(recipe)
        findings = [f for f in mixture.findings if f.code != "training_restricted"]
        findings += self._keep_apart(recipe, mixture)
        for finding in findings:
            self.display.finding(finding)
        if not (tasks := mixture.tasks(self.split)[: recipe.max_eval_tasks]):
            raise UserError(
                f"The {self.split} split has no task. Try --split all, or split_method=rank."
            )
        self.make_folder()
        ways = self.decodings
        if not any(part.score for part in mixture.parts.values()):
            ways = dict(list(ways.items())[:1])
        play = partial(self.examinee.play, recipe, mixture, tasks, ways, self.display)
        played, usage = play()
        result = self._score(recipe, played, domain)
        for way, groups in played.items():
            for finding in missing_task_findings(groups, f"({way})"):
                self.display.finding(finding)
                findings.append(finding)
        result |= {"usage": usage, "findings": list(map(vars, findings))}
        if (source := self.examinee.source) and source.run:
            result["step"] = source.step
            baseline = play(at_start=True)[0] if source.step else played
            result["baseline"] = self._score(recipe, baseline, domain, "baseline")
            way = result["decoding"]
            result["comparison"] = compare(recipe, baseline[way], played[way])
        return result | {"verdict": self._verdict(result)}

    def _keep_apart(self, recipe: Recipe, mixture: Mixture) -> list[Finding]:
        if not (run := self.examinee.source and self.examinee.source.run):
            return []
        if self.split in ("all", "train"):
            message = f"With --split {self.split}, tasks that the run trained on may be scored too."
            return [Finding("info", "not_held_out", message)]
        before = len(mixture.tasks(self.split))
        dropped = held_out.keep_apart_from(run, recipe, mixture)
        if before and not mixture.tasks(self.split):
            raise UserError(
                f"{run.path} has seen every task of the {self.split} split in training."
            )
        message = f"{dropped} val and test tasks are left out, since the run has seen them."
        return [Finding("warning", "seen_in_training", message)] if dropped else []

    def _score(
        self, recipe: Recipe, played: Mapping[str, Sequence[Group]], *names: str
    ) -> dict[str, Any]:
        headline, *others = played
        self._record(recipe, played[headline], *names)
        for way in others:
            self._record(recipe, played[way], *names, way)
        company = dict.fromkeys(f"{way}_success_rate" for way in ("greedy", "sampled", "constant"))
        company |= metrics.success_by_decoding(played)
        return scorecard(recipe, played[headline]) | company | {"decoding": headline}

    def _verdict(self, result: Mapping[str, Any]) -> str:
        examinee, success = self.examinee, result["success_rate"]
        text = f"Scored {examinee.source.title if examinee.source else examinee.name}"
        if examinee.endpoint and "temperature" in examinee.endpoint.refused_fields:
            text += ", at its own temperature, since it refuses to be given one"
        else:
            text += f", {result['decoding']}"
        if success is None:
            return f"{text}. There is no independent score."
        standing = judge_success(
            success, result["success_interval"], result["constant_success_rate"]
        )
        text += f". Success is {success:.1%}" + (f": {standing}." if standing else ".")
        caveats = {
            "left_out_rollouts": "never tested the policy, and are left out",
            "scorer_failures": "broke the scorer, and count as failures",
        }
        for name, fate in caveats.items():
            text += f" {result[name]} of {result['rollouts']} rollouts {fate}." * bool(result[name])
        errors = result["tool_error_frac"]
        return text + f" {errors:.0%} of tool calls returned an error." * (errors > 0.5)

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
                recipe.plain() | {"policy": self.examinee.name, "split": self.split}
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
