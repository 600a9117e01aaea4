"""What a run writes down as it goes: in its folder, to MLflow and on the console."""

import logging
import math
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Self

import jax

from mtrl_jax.diagnostics import metrics
from mtrl_jax.diagnostics.alarms import diagnose
from mtrl_jax.envs.values import to_json
from mtrl_jax.errors import RunError
from mtrl_jax.io.background import Background
from mtrl_jax.io.display import Display
from mtrl_jax.io.signals import uninterrupted
from mtrl_jax.model import hosts
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Group, Metrics, is_flat
from mtrl_jax.runs.best import best_step
from mtrl_jax.runs.checkpoints import Checkpoints
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.runs.steps import known_metrics
from mtrl_jax.runs.tracking import Tracker
from mtrl_jax.training.learner import Learner

_SHOWN = {
    "rollout/reward/mean": "reward {:.2f}",
    "rollout/turns/mean": "turns {:.1f}",
    "training/teacher_kl": "KL to the teacher {:.3g}",
    "timing_s/step": "{:.1f} s",
    "val/reward/mean": "held-out reward {:.2f}",
    "val/greedy_success_rate": "held-out success {:.1%} greedy",
    "val/sampled_success_rate": "{:.1%} sampled",
}


class Journal:
    def __init__(self, recipe: Recipe, folder: RunFolder, display: Display) -> None:
        self.recipe, self.folder, self.display = recipe, folder, display
        self.checkpoints = Checkpoints(folder.path)
        self.rows: list[Metrics] = []
        """One for each finished step, from step 0."""
        self._announced: set[str] = set()
        self._latest_groups: Sequence[Group] = ()
        self._unsaved: dict[str, Any] | None = None
        self._metered: Counter[str] = Counter()
        # Saving takes every process of a job, in the same order as their other exchanges.
        self._writer = Background("mtrl-journal", is_inline=jax.process_count() > 1)
        self._last_record: Future[None] | None = None

    def __enter__(self) -> Self:
        experiment = self.recipe.mlflow_experiment if self.folder.is_writer else None
        self.tracker = Tracker(self.folder.path, experiment, self.folder.notes().get("mlflow_run"))
        self.tracker.log_params(self.recipe.plain())
        self.mlflow_uri = self.tracker.uri if experiment else None
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        status = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
        try:
            with uninterrupted():
                self._writer.close()
                self._save_unsaved()
        except OSError as failure:
            error = failure
        finally:
            if lost := self.tracker.close(status if error else "FINISHED"):
                logging.getLogger(__name__).warning("%s. The run's folder has everything.", lost)
        with suppress(OSError):
            self._note_tracker()
        if error and (saved := self.checkpoints.steps()):
            self.display.say(
                f"Step {saved[-1]} is saved in {self.folder.path}. --resume goes on from there."
            )
        if isinstance(error, OSError):
            raise RunError(f"Cannot write to {self.folder.path}: {error}") from error

    def resume(self, learner: Learner) -> int:
        """Restore the newest sound checkpoint, and set aside what came after it.

        Returns the last finished step: -1 before step 0 is validated.
        """
        checkpoints, rows = self.checkpoints, known_metrics(self.folder)
        newest_first = checkpoints.steps()[::-1]
        step, state = checkpoints.restore_first(newest_first, self.display.say, **learner.state)
        learner.restore(state, step)
        learner.last_fit = tuple(checkpoints.progress(step).get("last_fit", learner.last_fit))
        done = step if step or 0 in (row["step"] for row in rows) else -1
        self.display.say(f"Resuming after {f'step {done}' if done >= 0 else 'the warm start'}.")
        self.rows = [row for row in rows if row["step"] <= done]
        self._cut_back(done)
        self.tracker.log_missing_steps(list(self.rows))
        return done

    def begin(self, learner: Learner) -> int:
        """Save the weights that RL starts from. Returns -1, as `resume` would."""
        self.checkpoints.save(0, **learner.state)
        self._cut_back(-1)
        return -1

    def tasks_drawn(self, done: int, epoch: int) -> int | None:
        if "drawn" in (progress := self.checkpoints.progress(done)):
            return progress["drawn"]
        # Format 1 has it only as a metric.
        if self.rows and self.rows[-1]["step"] == done > 0:
            return round(self.rows[-1]["training/epoch"] * epoch)
        return None

    def write_episodes(self, kind: str, step: int, groups: Sequence[Group]) -> None:
        self._writer.submit(self.folder.write_episodes, kind, step, groups)

    def keep_episodes(self, kind: str, step: int, groups: Sequence[Group]) -> None:
        self.write_episodes(kind, step, groups)
        if kind == "train":
            self._latest_groups = groups
        # Failures first, then the groups whose rewards differ most: those are worth reading.
        ranked = sorted(groups, key=lambda group: (all(e.reward for e in group), is_flat(group)))
        traced = metrics.flatten(ranked)[: self.recipe.traces_per_step]
        self.tracker.log_episodes(step, kind, traced)

    def meter(self, usage: Mapping[str, int], trained: int) -> Metrics:
        """The tokens of all hosts since the last call. `usage` is this host's total."""
        used = sum(map(Counter[str], hosts.gather(usage)), Counter[str]())
        new, self._metered = used - self._metered, used
        return metrics.usage_metrics(self.recipe, {**new, "train": trained})

    def hold(self, row: Metrics, learner: Learner, drawn: int) -> None:
        """A step whose update is made. If the job ends before its checkpoint, it is saved then."""
        finite = {k: v if v is None or math.isfinite(v) else None for k, v in row.items()}
        progress = {"drawn": drawn, "last_fit": learner.last_fit, "metrics": to_json(finite)}
        self._unsaved = {"step": row["step"], "progress": progress, **learner.state}
        self._learner = learner

    @property
    def lacks_last_validation(self) -> bool:
        """As when the job was interrupted during it."""
        return bool(self.rows) and "val/reward/mean" not in self.rows[-1]

    def record(
        self, row: Metrics, learner: Learner, drawn: int, must_save: bool, started: float
    ) -> None:
        """A finished step. It is written in the background, while the next one runs."""
        self.wait_for_checkpoint()
        checkpoint = None
        if step := row["step"]:
            self.hold(row, learner, drawn)
            if must_save or step % self.recipe.save_every == 0:
                checkpoint, self._unsaved = self._unsaved, None
                row["timing_s/save_checkpoint"] = 0.0  # the writer must not add a key later
            row["timing_s/step"] = time.monotonic() - started
        else:
            row.pop("timing_s/eval", None)
        self.rows.append(row)
        self._last_record = self._writer.submit(self._store, checkpoint, list(self.rows))

    def wait_for_checkpoint(self) -> None:
        """Until the last recorded step is stored. A failure to store it is raised here."""
        if self._last_record:
            self._writer.wait(self._last_record)

    def flush(self) -> None:
        """Until all is written."""
        self._writer.wait(self._writer.submit(lambda: None))

    def conclude(self, validation: Metrics) -> None:
        """The last step was not known to be the last: validate and save it after all."""
        self.flush()
        self.rows[-1] |= validation
        if self._unsaved:
            self.checkpoints.save(**self._unsaved)
            self._unsaved = None
        self.folder.write_metrics(self.rows)
        self._log({"step": self.rows[-1]["step"]} | validation, self.rows)

    def announce(self, last_step: int) -> None:
        row = self.rows[-1]
        parts = [form.format(row[name]) for name, form in _SHOWN.items() if name in row]
        self.display.say("  ".join([f"step {row['step']}/{last_step}", *parts]))
        self.display.update(row["step"])
        for finding in diagnose(self.recipe, self.rows, self._latest_groups):
            if finding.code not in self._announced:
                self._announced.add(finding.code)
                self.display.finding(finding)

    def count_attempts(self, counts: Mapping[str, int]) -> None:
        total = Counter[str](self.folder.notes().get("rollouts"))
        total.update(counts)
        with suppress(OSError):
            self.folder.note(rollouts=dict(total))

    def _store(self, checkpoint: dict[str, Any] | None, rows: Sequence[Metrics]) -> None:
        """The last of `rows`: its checkpoint first, and then its line of metrics."""
        if checkpoint:
            with timed(rows[-1], "save_checkpoint"):
                self.checkpoints.save(**checkpoint)
        self.folder.append_metrics(rows[-1])
        self._log(rows[-1], rows)

    def _log(self, row: Metrics, rows: Sequence[Metrics]) -> None:
        self.tracker.log_metrics(row["step"], row)
        self._note_tracker()
        if self.folder.is_writer:
            saved = self.checkpoints.steps()
            # One whose metrics are lost may have been the best.
            unranked = set(saved) - {row["step"] for row in rows}
            self.checkpoints.keep({0, *saved[-2:], best_step(rows, saved) or 0, *unranked})

    def _cut_back(self, done: int) -> None:
        hosts.gather("the folder is read")
        if self.folder.is_writer:
            checkpoints = self.checkpoints
            damaged = [checkpoints.folder / str(s) for s in checkpoints.steps() if s > max(done, 0)]
            self.folder.cut_back(done, self.rows, damaged)
            checkpoints.keep(checkpoints.steps())
            shutil.rmtree(self.folder.warm_start, ignore_errors=True)
        hosts.gather("the folder is cut back")

    def _save_unsaved(self) -> None:
        # Saving takes every process, and after a failure the others may be gone.
        if not self._unsaved or jax.process_count() > 1:
            return
        arrays = jax.tree.leaves(self._unsaved["optimizer"])
        if any(array.is_deleted() for array in arrays):
            # A whole model's next update had begun. Moments that are a step ahead do little harm.
            self._unsaved["optimizer"] = self._learner.optimizer_state
        self.checkpoints.save(**self._unsaved)

    def _note_tracker(self) -> None:
        if self.tracker.run_id != self.folder.notes().get("mlflow_run"):
            self.folder.note(mlflow_run=self.tracker.run_id)


@contextmanager
def timed(row: Metrics, name: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    row[f"timing_s/{name}"] = time.monotonic() - started
