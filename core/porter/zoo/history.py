"""Store past results in SQLite."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from porter.support.errors import PorterError
from porter.zoo.result import Result

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"PRTR")
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY, started TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS results (
    run INTEGER NOT NULL REFERENCES runs, entry TEXT NOT NULL, target TEXT NOT NULL, status TEXT NOT NULL,
    kind TEXT, message TEXT, first_divergence TEXT, source_error REAL, target_error REAL, tolerance REAL,
    seconds REAL, versions TEXT, made TEXT, weights_sha256 TEXT, reference_sha256 TEXT,
    PRIMARY KEY (entry, target, run)
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""
_COLUMNS = [field.name for field in fields(Result)]
_AS_JSON = ("versions", "made")
Past = list[tuple[str, Result]]


class History:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.started = datetime.now(UTC).isoformat(timespec="seconds")
        self._run = database.execute("INSERT INTO runs (started) VALUES (?)", [self.started]).lastrowid

    def add(self, result: Result) -> None:
        """Store a result and commit at once, so that an interrupted run keeps it."""
        storable = [_stored(column, getattr(result, column)) for column in _COLUMNS]
        marks = ", ".join("?" * len(_COLUMNS))
        self._database.execute(
            f"INSERT INTO results (run, {', '.join(_COLUMNS)}) VALUES (?, {marks})", [self._run, *storable]
        )

    def before(self, entry: str, target: str, weights_sha256: str) -> Past:
        """List (start time, result) for each earlier run of this case, oldest first. An empty target matches any."""
        rows = self._database.execute(
            f"SELECT started, {', '.join(_COLUMNS)} FROM results JOIN runs ON run = id "
            "WHERE entry = :entry AND run < :run AND status != 'skipped' "
            "AND (:target = '' OR target = :target AND weights_sha256 = :weights) ORDER BY run",
            {"entry": entry, "run": self._run, "target": target, "weights": weights_sha256},
        )
        return [(started, _restored(row)) for started, *row in rows]


def _stored(column: str, value: object) -> object:
    if column in _AS_JSON:
        return json.dumps(value)
    if isinstance(value, str):
        # SQLite refuses the lone surrogates of a file name that is not UTF-8.
        return value.encode(errors="backslashreplace").decode()
    return value


def _restored(row: Sequence[Any]) -> Result:
    values = dict(zip(_COLUMNS, row, strict=True))
    for column in _AS_JSON:
        values[column] = json.loads(values[column])
    return Result(**values)


@contextmanager
def opened(path: Path) -> Iterator[History]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PorterError(f"cannot write the history {path}: {error.strerror}. Choose a file with --history.") from None
    try:
        with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as database:
            owner, version, tables = database.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
            ).fetchone()
            if tables and owner != _APPLICATION_ID:
                raise PorterError(f"{path} is a database, but not porter's history. Choose another with --history.")
            if version > VERSION:
                raise PorterError(f"{path} is a history of version {version}. Upgrade porter to use it.")
            database.executescript(_SCHEMA)
            yield History(database)
    except sqlite3.Error as error:
        raise PorterError(f"cannot use the history {path}: {error}. Choose another file with --history.") from None
