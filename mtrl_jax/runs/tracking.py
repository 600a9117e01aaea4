"""Parameters, metrics and traces for MLflow, sent from a thread so that a run never waits on it."""

import json
import logging
import os
import queue
import re
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from mtrl_jax.envs.values import to_json
from mtrl_jax.errors import describe
from mtrl_jax.io.provenance import provenance
from mtrl_jax.records import Episode
from mtrl_jax.redaction import hide_credentials, printable

CLOSE_S = 60.0
MAX_PENDING = 2000
RETRY_AFTER_S = 30.0
_FOLDER_TAG = "mtrl_jax.folder"
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ASYNC_TRACE_LOGGING": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # it would print a traceback for what we report in a line
}
# Traces go to MLflow's one global address, which two jobs in a process must take turns to set.
_global_address = threading.RLock()


class Tracker:
    def __init__(self, folder: Path, experiment: str | None, run_id: str | None = None) -> None:
        """With no `experiment`, nothing is logged. The default store lies beside `folder`."""
        self._folder, self._experiment, self.run_id = folder, experiment, run_id
        self._store = folder.parent / "mlflow.db"
        with _global_address:
            self.uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{self._store}"
        self._unsent: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._cause = ""
        self._client: Any = None
        self._paused_until = 0.0
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="mtrl-mlflow", daemon=True)
        self._thread.start()

    def log_params(self, params: Mapping[str, Any]) -> None:
        self._submit("parameter sets", partial(self._send_params, params))

    def log_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._submit("steps of metrics", partial(self._send_metrics, step, metrics, time.time()))

    def log_missing_steps(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Those that were still waiting to be sent when a job was killed, or that were lost."""
        self._submit("steps from before the resume", partial(self._send_missing_steps, rows))

    def log_episodes(self, step: int, kind: str, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            self._submit("traces", partial(self._send_trace, step, kind, episode))

    def close(self, status: str = "FINISHED") -> str:
        """Wait for what is pending, up to a deadline. Returns what was not logged, and why."""
        self._submit("", lambda: self._client.set_terminated(self.run_id, status))
        self._queue.put(None)
        self._thread.join(CLOSE_S if status == "FINISHED" else CLOSE_S / 6)
        with self._counting:
            lost = [f"{count} {what}" for what, count in self._unsent.items() if what and count]
        cause = self._cause or "it did not answer in time"
        return f"MLflow did not get {', '.join(lost)}: {cause}" if lost else ""

    def _submit(self, what: str, send: Callable[[], None]) -> None:
        if self._experiment:
            with self._counting:
                self._unsent[what] += 1
            if what != "traces" or self._queue.qsize() < MAX_PENDING:
                self._queue.put((what, send))

    def _work(self) -> None:
        while item := self._queue.get():
            if time.monotonic() < self._paused_until:
                continue
            try:
                self._client = self._client or self._connect()
                item[1]()
                with self._counting:
                    self._unsent[item[0]] -= 1
            except Exception as error:
                if item[0] != "traces" or not self._cause:  # a lost trace does not tell why
                    self._cause = printable(describe(error)[:300])
                if not self._is_up():
                    self._paused_until = time.monotonic() + RETRY_AFTER_S

    def _is_up(self) -> bool:
        try:
            return bool(self._client.get_run(self.run_id))
        except Exception:
            return False

    def _connect(self) -> Any:
        for name, value in _SETTINGS.items():
            os.environ.setdefault(name, value)
        import mlflow

        logging.getLogger("alembic").setLevel(logging.WARNING)
        local = self.uri == f"sqlite:///{self._store}"
        # Two runs that start together would both create the tables, or the experiment.
        with (
            FileLock(self._folder.parent / ".mlflow.lock", timeout=CLOSE_S)
            if local
            else nullcontext()
        ):
            client = mlflow.MlflowClient(self.uri)
            found = client.get_experiment_by_name(str(self._experiment))
            artifacts = (self._folder.parent / "mlflow-artifacts").as_uri() if local else None
            self._experiment_id = (
                found.experiment_id
                if found
                else client.create_experiment(str(self._experiment), artifacts)
            )
        known = f"attributes.run_id = '{self.run_id}'"
        earlier = client.search_runs([self._experiment_id], known) if self.run_id else []
        if earlier and self._is_ours(earlier[0]):
            client.update_run(str(self.run_id), "RUNNING")
            client.set_tag(str(self.run_id), _FOLDER_TAG, str(self._folder))
        else:
            tags = {_FOLDER_TAG: str(self._folder)} | _provenance()
            run = client.create_run(self._experiment_id, run_name=self._folder.name, tags=tags)
            self.run_id = run.info.run_id
        return client

    def _is_ours(self, run: Any) -> bool:
        """A copy of a run's folder remembers the original's MLflow run."""
        if folder := run.data.tags.get(_FOLDER_TAG):
            return folder == str(self._folder)
        return run.info.run_name == self._folder.name  # format 1 set no tag

    def _send_params(self, params: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        # MLflow refuses to change a parameter, and a resume may raise max_steps.
        known = self._client.get_run(self.run_id).data.params
        new = [Param(key, str(value)) for key, value in params.items() if key not in known]
        self._client.log_batch(self.run_id, params=new)

    def _send_metrics(self, step: int, metrics: Mapping[str, Any], when: float) -> None:
        from mlflow.entities import Metric

        entries = [
            Metric(_metric_name(name), value, int(when * 1000), step)
            for name, value in metrics.items()
            if name != "step" and value is not None
        ]
        self._client.log_batch(self.run_id, metrics=entries)

    def _send_missing_steps(self, rows: Sequence[Mapping[str, Any]]) -> None:
        names = "training/global_step", "val/reward/mean"  # step 0 has only the second
        history = (self._client.get_metric_history(self.run_id, name) for name in names)
        logged = {metric.step for metrics in history for metric in metrics}
        for row in rows:
            if row["step"] not in logged:
                self._send_metrics(row["step"], row, time.time())

    def _send_trace(self, step: int, kind: str, episode: Episode) -> None:
        import mlflow

        with _global_address:
            # Setting it also sets the variable, which a later job would take for the user's.
            users = os.environ.get("MLFLOW_TRACKING_URI")
            if mlflow.get_tracking_uri() != self.uri:
                mlflow.set_tracking_uri(self.uri)
            if users is None:
                os.environ.pop("MLFLOW_TRACKING_URI", None)
            trace_id = _export(episode, step, kind, self._experiment_id, str(self.run_id))
        try:
            self._client.get_trace(trace_id, display=False)
        except Exception as error:  # the exporter swallows its own
            raise OSError("Its store kept no trace, and may be locked or full") from error


def _metric_name(name: str) -> str:
    """MLflow refuses a whole step if one name is not a normal relative path."""
    parts = re.sub(r"[^\w\-/ ]", "_", name)[:240].split("/")
    return "/".join(part or "_" for part in parts)[:250].rstrip("/")


def _provenance() -> dict[str, str]:
    """The versions in use, and the commit of the project that the job was started in."""
    tags = {f"version.{name}": version for name, version in provenance().items() if version}
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "HEAD"]
        commit = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=10)
        tags["mlflow.source.git.commit"] = commit.strip()
    return tags


def _export(episode: Episode, step: int, kind: str, experiment_id: str, run_id: str) -> str:
    """One trace: the episode, with a span for each turn and each tool call."""
    from mlflow import start_span_no_context as start_span

    parts: list[Any] = [*episode.turns, *episode.tool_results]
    times = [moment for part in parts for moment in (part.started, part.ended)]
    reward, score = episode.reward and episode.reward.total, episode.score and episode.score.success
    tags = {"step": step, "kind": kind, "task": episode.task.id, "reward": reward, "success": score}
    root = start_span(
        f"{kind} step {step}",
        "AGENT",
        inputs=_safe({"prompt": episode.task.prompt}),
        tags=_safe({key: str(value) for key, value in tags.items()}),
        metadata={"mlflow.sourceRun": run_id},
        experiment_id=experiment_id,
        start_time_ns=_nanoseconds(min(times, default=time.time())),
    )
    for index, turn in enumerate(episode.turns):
        inputs = _safe({"messages": episode.new_messages(index)})
        span = start_span(
            f"turn {index + 1}",
            "CHAT_MODEL",
            root,
            inputs,
            start_time_ns=_nanoseconds(turn.started),
        )
        outputs = _safe({"choices": [{"message": turn.reply}]})
        span.end(outputs, end_time_ns=_nanoseconds(turn.ended))
        for result in (result for result in episode.tool_results if result.turn == index):
            span = start_span(
                result.name,
                "TOOL",
                root,
                _safe(result.arguments),
                start_time_ns=_nanoseconds(result.started),
            )
            status = "ERROR" if result.is_error else "OK"
            span.end(_safe(result.output), status=status, end_time_ns=_nanoseconds(result.ended))
    verdict = {name: getattr(episode, name) for name in ("reward", "score", "ending", "error")}
    root.end(
        _safe({"answer": episode.final_text, "labels": episode.task.labels} | verdict),
        status="ERROR" if episode.error else "OK",
        end_time_ns=_nanoseconds(max(times, default=time.time())),
    )
    return root.trace_id


def _safe(value: Any) -> Any:
    return json.loads(hide_credentials(json.dumps(to_json(value))))


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
