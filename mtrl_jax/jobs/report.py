"""The report job: a diagnosis of one or more runs, and a page that shows it."""

from pathlib import Path
from typing import Any

from mtrl_jax.diagnostics.page import render
from mtrl_jax.diagnostics.summary import history_of, summarise
from mtrl_jax.errors import UserError
from mtrl_jax.io.files import local_path, write_text
from mtrl_jax.runs.folder import RunFolder


def report(*runs: str | Path, out: str | Path | None = None) -> dict[str, Any]:
    """Diagnose runs, and write `out`: by default report.html, or comparison.html, in the first."""
    if not runs:
        raise UserError("Name at least one run's folder.")
    folders = [RunFolder(run) for run in runs]
    histories = list(map(history_of, folders))
    names = [folder.path.name for folder in folders]
    if len(set(names)) < len(names):
        names = [f"{folder.path.parent.name}/{folder.path.name}" for folder in folders]
    summaries = list(map(summarise, names, folders, histories))
    page = render(folders, histories, summaries)
    default = folders[0].path / ("report.html" if len(runs) == 1 else "comparison.html")
    path = local_path(out) if out else default
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, page)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
    findings = [finding | {"run": run["name"]} for run in summaries for finding in run["findings"]]
    return {"report": str(path), "runs": summaries, "findings": findings}
