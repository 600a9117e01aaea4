"""A private in-memory SQLite database on which a model's SQL can run safely."""

import sqlite3
import threading
import time
from contextlib import closing
from typing import Any, Self

MAX_VALUE_BYTES = 10_000
PAGE_BYTES = 4096
PROCESS_HEAP_BYTES = 1 << 30
"""SQLite has only a limit for the whole process, and a sort can outgrow any database."""
_REFUSED = {sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_DETACH, sqlite3.SQLITE_CREATE_VTABLE}
_HARMLESS_PRAGMAS = {"table_info", "table_list", "foreign_key_list", "index_list"}


class Database:
    """`setup` is trusted SQL. What is given to `query` is not: it cannot touch a file."""

    def __init__(
        self, setup: str, *, seconds: float = 1.0, max_rows: int = 100, max_bytes: int = 16 << 20
    ) -> None:
        self.seconds, self.max_rows = seconds, max_rows
        self._lock = threading.Lock()
        self._deadline = 0.0
        self._connection = sqlite3.connect(
            ":memory:", check_same_thread=False, isolation_level=None
        )
        pages = max_bytes // PAGE_BYTES
        self._connection.executescript(
            f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA temp_store = MEMORY;"
            f"PRAGMA max_page_count = {pages}; PRAGMA temp.max_page_count = {pages};"
            f"PRAGMA hard_heap_limit = {PROCESS_HEAP_BYTES};"
        )
        self._connection.executescript(setup)
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, MAX_VALUE_BYTES)
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        self._connection.set_authorizer(_authorize)
        self._connection.set_progress_handler(lambda: time.monotonic() > self._deadline, 1000)

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        """One statement's rows. Raises ValueError for a mistake or a limit."""
        with self._lock:
            self._deadline = time.monotonic() + self.seconds
            try:
                with closing(self._connection.execute(sql)) as cursor:
                    rows = cursor.fetchmany(self.max_rows + 1)
            except (sqlite3.Error, MemoryError) as error:
                too_slow = time.monotonic() > self._deadline
                cause = (
                    f"it took over {self.seconds:g} s"
                    if too_slow
                    else str(error) or "out of memory"
                )
                raise ValueError(f"The query failed: {cause}.") from error
        if len(rows) > self.max_rows:
            raise ValueError(f"The query returns more than {self.max_rows} rows.")
        return rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._connection.close()


def _authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    refused = (
        action in _REFUSED
        or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() not in _HARMLESS_PRAGMAS)
        or (action == sqlite3.SQLITE_FUNCTION and second in ("load_extension", "fts3_tokenizer"))
    )
    return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK
