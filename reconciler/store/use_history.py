"""`use.db`: the history of sampled use. No decision depends on it, so it is a file of its own that may be lost.

An attempt has one row, with a point for each step of time. The step doubles whenever the points would be more than
`MOST_POINTS`, and only the most recently written attempts are kept.

Busy GPU-time is kept as *readings* of counters that only rise, two for each account. The use in a period is the
difference between the readings at its ends, which are interpolated. So thinning is deleting readings: it changes no
total, and only makes the ends of an old period less exact.
"""

import os
import sqlite3
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import groupby, zip_longest
from math import inf, isnan, nan
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec.structs import astuple

from reconciler.model.errors import ReconcilerError
from reconciler.model.use_history import Account, AttemptHistory, GpuTime, UsePoint, merged, step_for
from reconciler.store.schema import SqliteFormat, disk_errors

T = TypeVar("T")

FILE = "use.db"
FILES = (FILE, f"{FILE}-wal", f"{FILE}-shm")
FORMAT = SqliteFormat(
    application_id=0x52434E48,
    version_1=(
        "CREATE TABLE attempts (serial INTEGER PRIMARY KEY, job TEXT NOT NULL, number INTEGER NOT NULL,"
        " started_at REAL NOT NULL, written_at REAL NOT NULL, simulated INTEGER NOT NULL, points BLOB NOT NULL)",
        "CREATE INDEX attempts_by_job ON attempts (job, number)",
        "CREATE INDEX attempts_by_age ON attempts (written_at)",
        "CREATE TABLE accounts (place INTEGER PRIMARY KEY, project TEXT NOT NULL, owner TEXT NOT NULL,"
        " quota_group TEXT NOT NULL, simulated INTEGER NOT NULL)",
        "CREATE TABLE readings (at REAL NOT NULL UNIQUE, counters BLOB NOT NULL)",
    ),
)

ENDED_ATTEMPTS_KEPT = 20_000
_HOUR, _DAY = 3600, 86400
# Up to each age, one reading is kept for each so many seconds.
_READINGS_KEPT = ((_HOUR, 60), (_DAY, 600), (8 * _DAY, _HOUR), (35 * _DAY, 6 * _HOUR), (730 * _DAY, _DAY))
_POINT = struct.Struct("<9f")  # times count from the attempt's start, and NaN is unknown
_SETTINGS = ("journal_mode = WAL", "synchronous = NORMAL", "journal_size_limit = 8388608")


class DamagedHistory(ReconcilerError):
    """The file is of no more use."""


class NewPoint(NamedTuple):
    """An attempt's use since it was last written."""

    serial: int
    job: str
    number: int
    started_at: float
    simulated: bool
    point: UsePoint


class Reading(NamedTuple):
    at: float
    counters: Sequence[float]  # the measured and the busy GPU-seconds of each account so far, in their order


class BusyTotals(NamedTuple):
    accounts: list[Account]  # only ever added to
    readings: list[Reading]  # oldest first

    def between(self, since: float, until: float) -> dict[Account, GpuTime]:
        ends = zip_longest(self._counters_at(since), self._counters_at(until), fillvalue=0.0)
        rises = [max(last - first, 0.0) for first, last in ends]
        times = map(GpuTime, rises[::2], rises[1::2])
        return {account: time for account, time in zip(self.accounts, times, strict=False) if time.measured}

    def _counters_at(self, at: float) -> Sequence[float]:
        before = next((each for each in reversed(self.readings) if each.at <= at), None)
        after = next((each for each in self.readings if each.at > at), None)
        if before is None or after is None:
            return nearest.counters if (nearest := before or after) else ()
        part = (at - before.at) / (after.at - before.at)
        pairs = zip_longest(before.counters, after.counters, fillvalue=0.0)
        return [old + (new - old) * part for old, new in pairs]


class UseStore:
    """One thread writes. Any thread or process may read, and a missing file reads as an empty one."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / FILE
        self._writer: sqlite3.Connection | None = None

    def attempt(self, job: str, number: int, job_serial: int = 0) -> AttemptHistory | None:
        """The attempts from before `job_serial` are those of an earlier job of its name."""
        query = (
            "SELECT simulated, points, started_at FROM attempts WHERE job = ? AND number = ? AND serial >= ?"
            " ORDER BY serial DESC"
        )
        row = self._read(lambda db: db.execute(query, (job, number, job_serial)).fetchone())
        return AttemptHistory(number, bool(row[0]), tuple(_points(*row[1:]))) if row else None

    def between(self, since: float, until: float) -> dict[Account, GpuTime]:
        around = (
            "(SELECT max(at) FROM readings WHERE at <= ?{0}), (SELECT min(at) FROM readings WHERE at > ?{0})"
        )
        return self._totals(f"at IN ({around.format(1)}, {around.format(2)})", since, until).between(
            since, until
        )

    def totals(self) -> BusyTotals:
        return self._totals("true")

    def latest_totals(self) -> BusyTotals:
        return self._totals("at = (SELECT max(at) FROM readings)")

    def _totals(self, condition: str, *values: float) -> BusyTotals:
        def query(db: sqlite3.Connection) -> BusyTotals:
            accounts = db.execute(
                "SELECT project, owner, quota_group, simulated FROM accounts ORDER BY place"
            )
            readings = db.execute(f"SELECT at, counters FROM readings WHERE {condition} ORDER BY at", values)
            return BusyTotals(
                [Account(project, owner, group, bool(flag)) for project, owner, group, flag in accounts],
                [Reading(at, array("d", counters)) for at, counters in readings],
            )

        return self._read(query) or BusyTotals([], [])

    def add_points(self, new: Iterable[NewPoint]) -> None:
        with self._transaction() as db:
            for (serial, job, number, started_at, simulated), group in groupby(new, lambda each: each[:-1]):
                query = "SELECT points FROM attempts WHERE serial = ? AND started_at = ?"
                row = db.execute(query, (serial, started_at)).fetchone()
                points = [each.point for each in group]
                packed = _extended(row[0] if row else b"", points, started_at)
                values = (serial, job, number, started_at, points[-1].end, simulated, packed)
                db.execute("INSERT OR REPLACE INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?)", values)

    def add_totals(self, totals: BusyTotals, *, replacing: bool = False) -> None:
        with self._transaction() as db:
            if replacing:
                db.execute("DELETE FROM accounts")
                db.execute("DELETE FROM readings")
            (known,) = db.execute("SELECT count(*) FROM accounts").fetchone()
            accounts = ((place, *each) for place, each in enumerate(totals.accounts[known:], known))
            db.executemany("INSERT INTO accounts VALUES (?, ?, ?, ?, ?)", accounts)
            (oldest,) = db.execute("SELECT min(at) FROM readings").fetchone()
            for at, counters in totals.readings:
                if oldest is not None and at < oldest:  # a clock that is far out must not delete them all
                    continue
                db.execute("DELETE FROM readings WHERE at >= ?", (at,))  # the clock may have been set back
                db.execute("INSERT INTO readings VALUES (?, ?)", (at, array("d", counters).tobytes()))

    def thin(self, now: float, running: int) -> None:
        """`running` attempts are kept besides the ended ones."""
        with self._transaction() as db:
            oldest = "SELECT serial FROM attempts ORDER BY written_at DESC LIMIT -1 OFFSET ?"
            db.execute(f"DELETE FROM attempts WHERE serial IN ({oldest})", (ENDED_ATTEMPTS_KEPT + running,))
            times = [at for (at,) in db.execute("SELECT at FROM readings ORDER BY at")]
            db.executemany("DELETE FROM readings WHERE at = ?", zip(_spare(times, now)))

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def delete(self) -> None:
        self.close()
        with self._explained():
            for name in FILES:
                self.path.with_name(name).unlink(missing_ok=True)

    def _read(self, query: Callable[[sqlite3.Connection], T]) -> T | None:
        with self._explained():
            if not self.path.exists():
                return None
            address = f"{self.path.absolute().as_uri()}?mode=rw"
            with closing(sqlite3.connect(address, uri=True, isolation_level=None)) as connection:
                return FORMAT.read(connection, self.path, query)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._explained(), self._connected() as connection:
            connection.execute("BEGIN IMMEDIATE")
            FORMAT.upgrade(connection, self.path)
            yield connection

    def _connected(self) -> sqlite3.Connection:
        if self._writer and not self.path.exists():  # someone has deleted it, to free the space
            self.delete()
        if self._writer is None:
            with suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            self._writer = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
            try:
                FORMAT.stored_version(self._writer, self.path)
                for setting in _SETTINGS:
                    self._writer.execute(f"PRAGMA {setting}")
            except Exception:
                self.close()
                raise
        return self._writer

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with disk_errors(f"use {self.path}", "Jobs don't depend on it."):
                yield
        except (sqlite3.DatabaseError, struct.error) as error:
            hint = "Delete it. Jobs don't depend on it."
            raise DamagedHistory(f"{self.path} is damaged: {error}", hint) from error


def _spare(times: Sequence[float], now: float) -> Iterator[float]:
    """The first in each slot of time stays, as do the newest, and the last before a pause."""
    for before, at, after in zip([-inf, *times], times, times[1:], strict=False):
        step = next((step for age, step in _READINGS_KEPT if now - at < age), None)
        if step is None or (at // step == before // step and after - at <= 2 * step):
            yield at


def _extended(packed: bytes, new: list[UsePoint], began: float) -> bytes:
    """Only the last point is unpacked, unless the step has just doubled."""
    step = step_for(new[-1].end - began)
    last = _points(packed[-_POINT.size :], began)
    kept = len(packed) - _POINT.size if last and step_for(last[0].end - began) == step else 0
    points = [*(last if kept else _points(packed, began)), *new]
    slots = groupby(points, lambda each: (each.start - began) // step)
    return packed[:kept] + b"".join(_packed(merged(list(within)), began) for _, within in slots)


def _packed(point: UsePoint, began: float) -> bytes:
    start, end, *rest = astuple(point)
    return _POINT.pack(start - began, end - began, *(nan if each is None else each for each in rest))


def _points(packed: bytes, began: float) -> list[UsePoint]:
    return [
        UsePoint(began + start, began + end, seconds, *(None if isnan(each) else each for each in figures))
        for start, end, seconds, *figures in _POINT.iter_unpack(packed)
    ]
