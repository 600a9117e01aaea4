"""Progress and findings on standard error. Standard output is for results."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from mtrl_jax.records import Finding
from mtrl_jax.redaction import printable

STYLES = {"error": "red", "warning": "yellow", "info": ""}


@cache
def warn_once(message: str) -> None:
    logging.getLogger("mtrl_jax").warning(printable(message))


class Display:
    def __init__(self, show: bool = True, results: bool = False) -> None:
        self._console = Console(
            stderr=not results, quiet=not show, markup=False, highlight=False, emoji=False
        )
        self._progress: Progress | None = None

    def say(self, text: str, style: str = "") -> None:
        self._console.print(printable(text), style=style, soft_wrap=True)

    def table(self, table: Table) -> None:
        self._console.print(table)

    def finding(self, finding: Finding) -> None:
        self.say(f"{finding.level} {finding.code}: {finding.message}", STYLES[finding.level])

    @contextmanager
    def bar(self, title: str, total: int) -> Iterator[None]:
        label, note = (
            TextColumn(f"{{task.{name}}}", markup=False) for name in ("description", "fields[note]")
        )
        columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), note
        hidden = self._console.quiet or not self._console.is_interactive
        with Progress(
            *columns, console=self._console, transient=True, refresh_per_second=2, disable=hidden
        ) as self._progress:
            self._progress.add_task(title, total=total, note="")
            yield

    def update(self, completed: int | None = None, note: str | None = None) -> None:
        if self._progress:
            notes = {} if note is None else {"note": note}
            self._progress.update(self._progress.task_ids[0], completed=completed, **notes)  # type: ignore[arg-type]
