"""The training job: an optional warm start, then RL."""

import logging
import shutil
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from mtrl_jax.algorithms.batch import build_batch, trajectory_of
from mtrl_jax.diagnostics import metrics
from mtrl_jax.diagnostics.alarms import History, diagnose
from mtrl_jax.envs.values import to_json
from mtrl_jax.errors import RunError, Terminated, UserError
from mtrl_jax.io.display import Display
from mtrl_jax.jobs.preflight import Plan, plan_training, resumed_recipe
from mtrl_jax.jobs.report import report
from mtrl_jax.model import hosts, runtime
from mtrl_jax.recipe import Recipe, is_built_in, load_recipe
from mtrl_jax.records import Finding, Group, Metrics, Task
from mtrl_jax.rollouts.collector import Rollouts, require_verdicts
from mtrl_jax.runs.checkpoints import Checkpoints
from mtrl_jax.runs.episodes import as_entries, from_entries
from mtrl_jax.runs.folder import RunFolder, new_folder
from mtrl_jax.runs.tracking import Tracker
from mtrl_jax.training import warm_start
from mtrl_jax.training.learner import Adam, Learner
from mtrl_jax.training.policy import known_metrics, restore_learner, restore_weights
from mtrl_jax.training.scheduler import Schedule, Scheduler, is_flat

MAX_SKIPPED_IN_A_ROW = 3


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
    **overrides: Any,
) -> TrainResult:
    """Train by a recipe: a built-in name, a YAML file or a mapping, with `overrides` on top.

    `env`, `agent`, `reward`, `advantage_method` and the like may be Python objects. Without `out`,
    the run gets a new folder under `runs`.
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
        stack.enter_context(_terminable())
        if not leads:
            hosts.gather("the folder is ready")
        if run.exists:
            resolved = resumed_recipe(run, source, is_built_in(recipe), overrides)
        else:
            run.write_recipe(resolved)
        plan = plan_training(resolved, run, display)
        run.write_recipe(plan.recipe)
        run.write_task_record(plan.task_record)
        run.note(source_recipe=source.plain(), findings=list(map(vars, plan.findings)))
        if leads:
            hosts.gather("the folder is ready")
        return Training(plan, run, display).run()


class Training:
    def __init__(self, plan: Plan, run: RunFolder, display: Display) -> None:
        self.plan, self.recipe, self.folder, self.display = plan, plan.recipe, run, display
        recipe, self.checkpoints = self.recipe, Checkpoints(run.path)
        adam = Adam(
            recipe.adam_beta1,
            recipe.adam_beta2,
            recipe.adam_eps,
            recipe.adam_weight_decay,
            recipe.adam_grad_clip_norm,
        )
        weights = plan.model.load_weights(recipe.seed)
        self.learner = Learner(
            plan.model.config, weights, adam, recipe.micro_batch_tokens, plan.model.placement
        )
        self.rows: list[Metrics] = []
        self.findings: dict[str, Finding] = {}
        self._latest_groups: Sequence[Group] = ()
        self._unsaved: tuple[int, Any, Any, Any] | None = None
        self._usage: Counter[str] = Counter()
        self._billed: Counter[str] = Counter()

    def run(self) -> TrainResult:
        experiment = self.recipe.mlflow_experiment if self.folder.is_writer else None
        self.tracker = Tracker(self.folder.path, experiment, self.folder.notes().get("mlflow_run"))
        self.tracker.log_params(self.recipe.plain())
        status = "FAILED"
        try:
            self._reinforce(self._start())
            summary = report(self.folder.path)["runs"][0] if self.folder.is_writer else None
            summary = hosts.gather(summary)[0]
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        except OSError as error:
            raise RunError(f"Cannot write to {self.folder.path}: {error}") from error
        finally:
            self._wind_up(status)
        names = {name: None for row in self.rows for name in row if name.startswith("usage/")}
        usage = {name: sum(row.get(name, 0) for row in self.rows) for name in names}
        uri = self.tracker.uri if experiment else None
        findings = [Finding(**finding) for finding in summary["findings"]]
        is_stuck = History(self.recipe, self.rows).stuck
        closing = summary["passed_findings"], summary["verdict"], summary["best_step"]
        return TrainResult(self.folder.path, self.rows, findings, usage, uri, is_stuck, *closing)

    def _start(self) -> int:
        """Resume, or warm up. Returns the last finished step: -1 before step 0 is validated."""
        learner, checkpoints, done = self.learner, self.checkpoints, -1
        rows = known_metrics(self.folder)
        if hosts.gather(checkpoints.steps())[0]:
            done = restore_learner(learner, checkpoints, self.display.say)
            done = done if done or 0 in (row["step"] for row in rows) else -1
            self.display.say(f"Resuming after {f'step {done}' if done >= 0 else 'the warm start'}.")
        else:
            self._warm_start()
            learner.reset_optimizer()
            checkpoints.save(0, learner.trainable, learner.optimizer_state)
        if self.recipe.kl_coef:
            learner.reference = restore_weights(self.folder, 0, learner.trainable)
        self.rows = [row for row in rows if row["step"] <= done]
        hosts.gather("the folder is read")
        if self.folder.is_writer:
            damaged = [checkpoints.folder / str(s) for s in checkpoints.steps() if s > max(done, 0)]
            self.folder.cut_back(done, self.rows, damaged)
            checkpoints.keep(checkpoints.steps())
            shutil.rmtree(self.folder.warm_start, ignore_errors=True)
        hosts.gather("the folder is cut back")
        return done

    def _warm_start(self) -> None:
        recipe, learner, demonstrations = self.recipe, self.learner, self.plan.demonstrations
        if recipe.warm_start_from:
            lender = RunFolder(recipe.warm_start_from)
            learner.trainable = restore_weights(lender, 0, learner.trainable)
        if not (updates := warm_start.count_updates(recipe, demonstrations)):
            return
        self.display.say(f"Warm start on {len(demonstrations)} demonstrations.")
        partial = Checkpoints(self.folder.warm_start)
        if saved := partial.steps():
            self.display.say(f"Resuming after update {saved[-1]}.")
        losses = warm_start.imitate(recipe, learner, self.plan.objective, demonstrations, partial)
        with self.display.bar("Warm start", updates):
            for update, loss in losses:
                self.display.update(update, f"loss {loss:.3f}")
                if update % -(-updates // 50) == 0:
                    self.tracker.log_metrics(update, {"warm_start/loss": loss})
                if update in (1, updates) or update % -(-updates // 5) == 0:
                    self.display.say(f"  update {update}/{updates}  loss {loss:.3f}")

    def _reinforce(self, done: int) -> None:
        recipe, plan = self.recipe, self.plan
        epoch = len(plan.mixture.tasks("train"))
        self.schedule = Schedule(recipe, epoch, max(done, 0), self._tasks_drawn(done, epoch))
        if done >= self.schedule.last_step:
            return
        with ExitStack() as stack:
            sampling = plan.model.sampling(self.learner.weights, max(done, 0))
            policy, self.sampler = stack.enter_context(sampling)
            self._usage = policy.usage
            self.rollouts = stack.enter_context(Rollouts(recipe, plan.mixture, policy, plan.agent))
            runner = self.rollouts.runner
            if recipe.max_steps_off_policy == 0 and not recipe.agent:
                runner.on_active = self.sampler.expect
            self.rollouts.on_tick = lambda: self.display.update(
                note=f"{runner.unfinished} rollouts open"
            )
            scheduler = Scheduler(self.rollouts, self.schedule, hosts.share())
            stack.enter_context(self.display.bar("RL", self.schedule.last_step))
            for step in range(done + 1, self.schedule.last_step + 1):
                self._step(step, scheduler)
                self.display.update(step)
                if History(recipe, self.rows).stuck:
                    break

    def _tasks_drawn(self, done: int, epoch: int) -> int:
        if "drawn" in (progress := self.checkpoints.progress(done)):
            return progress["drawn"]
        # Format 1 has it only as a metric.
        if self.rows and self.rows[-1]["step"] == done > 0:
            return round(self.rows[-1]["training/epoch"] * epoch)
        return Schedule(self.recipe, epoch).drawn_by(max(done, 0))

    def _step(self, step: int, scheduler: Scheduler) -> None:
        recipe, row = self.recipe, dict[str, Any](step=step)
        started = time.monotonic()
        if step > 0:
            with _timed(row, "rollout"):
                groups = self._latest_groups = _from_all_hosts(scheduler.batch(step))
            self._keep_episodes("train", step, groups)
            with _timed(row, "policy_update"):
                row |= self._learn(step, groups)
            self.sampler.publish(self.learner.weights, step)
        is_last = step == self.schedule.last_step or History(recipe, [*self.rows, row]).stuck
        due = step == 0 or is_last or bool(recipe.val_every and step % recipe.val_every == 0)
        if due and (tasks := self.plan.mixture.tasks("val")[: recipe.max_eval_tasks]):
            with _timed(row, "eval"):
                row |= metrics.prefixed("val/", self._validate(step, tasks))
            # An empty cache makes the next step the same whether or not this one validated.
            self.sampler.publish(self.learner.weights, step)

        if step > 0:
            row |= self._bill(row["usage/train_tokens"])
        progress = {"drawn": self.schedule.drawn_by(step), "metrics": to_json(row)}
        state = step, self.learner.trainable, self.learner.optimizer_state, progress
        saving = due or step % recipe.save_every == 0
        if step > 0:
            if saving:
                with _timed(row, "save_checkpoint"):
                    self.checkpoints.save(*state)
            row["timing_s/step"] = time.monotonic() - started
        else:
            row.pop("timing_s/eval", None)
        self.folder.append_metrics(row)
        # Saving takes every process, and after a failure the others may be gone.
        self._unsaved = None if saving or jax.process_count() > 1 else state
        self._announce(row)
        if self.folder.is_writer:
            saved = self.checkpoints.steps()
            best = metrics.best_step(self.rows, saved) or 0
            # One whose metrics are lost may have been the best.
            unranked = set(saved) - {row["step"] for row in self.rows}
            self.checkpoints.keep({0, *saved[-2:], best, *unranked})

    def _validate(self, step: int, tasks: Sequence[Task]) -> Metrics:
        played: dict[str, list[Group]] = {}
        for way, decoding in self.recipe.decodings.items():
            groups = _from_all_hosts(self.rollouts.run(tasks[hosts.share()], *decoding, "val"))
            if played:
                self.folder.write_episodes(f"val_{way}", step, groups)
            else:
                self._keep_episodes("val", step, groups)
                measured = metrics.validation_metrics(self.recipe, groups)
            played[way] = groups
            if "success_rate" not in measured:
                return measured
        return measured | metrics.success_by_decoding(played)

    def _learn(self, step: int, groups: Sequence[Group]) -> Metrics:
        recipe = self.recipe
        trajectories = [[trajectory_of(e, self.plan.model.chat) for e in group] for group in groups]
        batch = build_batch(recipe, trajectories, step - 1)
        share, kl = (
            [{}, *self.rows][-1].get(f"training/update_{name}", 0.0) for name in ("scale", "kl")
        )
        limit = replace(batch.limit, last_fit=(share, kl)) if recipe.max_update_kl else None
        update = self.learner.step(
            batch.trained, self.plan.objective, recipe.learning_rate, recipe.temperature, limit
        )
        latest = [{}, *self.rows][1 - MAX_SKIPPED_IN_A_ROW :]
        earlier = [row.get("training/update_skipped") for row in latest]
        if update["update_skipped"] and all(earlier):
            raise RunError(
                f"{MAX_SKIPPED_IN_A_ROW} updates in a row were not finite, and were not applied."
            )
        before, drawn = self.schedule.drawn_by(step - 1), self.schedule.drawn_by(step)
        return metrics.training_metrics(recipe, groups, batch, step - 1) | {
            **metrics.prefixed("training/", update),
            "training/global_step": step,
            "training/epoch": drawn / self.schedule.epoch,
            "rollout/replaced_groups": len(groups) - (drawn - before),
            "usage/train_tokens": metrics.count_tokens(batch.trained),
        }

    def _bill(self, trained: int) -> Metrics:
        """What the sampler has done since the last step's line."""
        used = sum(map(Counter[str], hosts.gather(self._usage.copy())), Counter[str]())
        new, self._billed = used - self._billed, used
        return metrics.usage_metrics(self.recipe, {**new, "train": trained})

    def _keep_episodes(self, kind: str, step: int, groups: Sequence[Group]) -> None:
        self.folder.write_episodes(kind, step, groups)
        # Failures first, then the groups whose rewards differ most: those are worth reading.
        ranked = sorted(groups, key=lambda group: (all(e.reward for e in group), is_flat(group)))
        self.tracker.log_episodes(
            step, kind, metrics.flatten(ranked)[: self.recipe.traces_per_step]
        )
        require_verdicts(self.recipe, groups, f"step {step} ({kind})")

    def _announce(self, row: Metrics) -> None:
        self.rows.append(row)
        self.tracker.log_metrics(row["step"], row)
        self._note_tracker()
        shown = {
            "rollout/reward/mean": "reward {:.2f}",
            "rollout/turns/mean": "turns {:.1f}",
            "timing_s/step": "{:.1f} s",
            "val/reward/mean": "held-out reward {:.2f}",
            "val/greedy_success_rate": "held-out success {:.1%} greedy",
            "val/sampled_success_rate": "{:.1%} sampled",
        }
        parts = [form.format(row[name]) for name, form in shown.items() if name in row]
        self.display.say("  ".join([f"step {row['step']}/{self.schedule.last_step}", *parts]))
        for finding in diagnose(self.recipe, self.rows, self._latest_groups):
            if self.findings.setdefault(finding.code, finding) is finding:
                self.display.finding(finding)

    def _note_tracker(self) -> None:
        if self.tracker.run_id != self.folder.notes().get("mlflow_run"):
            self.folder.note(mlflow_run=self.tracker.run_id)

    def _wind_up(self, status: str) -> None:
        try:
            if self._unsaved:
                self.checkpoints.save(*self._unsaved)
        finally:
            if lost := self.tracker.close(status):
                logging.getLogger(__name__).warning("%s. The run's folder has everything.", lost)
        with suppress(OSError):
            self._note_tracker()
            if hasattr(self, "rollouts"):
                counts = Counter[str](self.folder.notes().get("rollouts"))
                counts.update(self.rollouts.runner.counts)
                self.folder.note(rollouts=dict(counts))
        if status != "FINISHED" and (saved := self.checkpoints.steps()):
            self.display.say(
                f"Step {saved[-1]} is saved in {self.folder.path}. --resume goes on from there."
            )


def _from_all_hosts(groups: list[Group]) -> list[Group]:
    if jax.process_count() == 1:
        return groups
    return [group for share in hosts.gather(as_entries(groups)) for group in from_entries(share)]


@contextmanager
def _timed(row: Metrics, name: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    row[f"timing_s/{name}"] = time.monotonic() - started


@contextmanager
def _terminable() -> Iterator[None]:
    """Let SIGTERM stop a run as Ctrl-C does."""

    def terminate(*_: object) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
