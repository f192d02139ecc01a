"""The event log in SQLite, and its summaries (see `model.log_summary`). The caller holds the transaction."""

from collections.abc import Sequence
from sqlite3 import Connection

import msgspec
from msgspec.json import decode, encode

from reconciler.model.events import LoggedEvent
from reconciler.model.log_summary import LogSummary, LogWindow

LARGEST = 2**63 - 1


def append(connection: Connection, log: Sequence[LoggedEvent]) -> None:
    for each in log:
        job, node = getattr(each.event, "job", None), getattr(each.event, "node", None)
        connection.execute("INSERT INTO events VALUES (?, ?, ?, ?)", (each.serial, job, node, encode(each)))
    add_summaries(connection)


def select(
    connection: Connection,
    job: str = "",
    node: str = "",
    after: int = 0,
    limit: int | None = None,
    up_to: int = LARGEST,
) -> list[LoggedEvent]:
    """Oldest first. With a limit, the newest ones."""
    sql = (
        f"SELECT body FROM events WHERE serial > :after AND serial <= :up_to{' AND job = :job' if job else ''}"
        f"{' AND node = :node' if node else ''} ORDER BY serial DESC LIMIT :limit"
    )
    count = -1 if limit is None else storable(limit)
    values = {"after": storable(after), "up_to": up_to, "job": job, "node": node, "limit": count}
    decoder = msgspec.json.Decoder(LoggedEvent)
    return [decoder.decode(body) for (body,) in connection.execute(sql, values)][::-1]


def window(connection: Connection, since: float) -> LogWindow:
    summary = _last_summary(connection, before=since)
    return summary.window(select(connection, after=summary.serial))


def add_summaries(connection: Connection) -> None:
    """All that are due. A log from before there were summaries gets its whole series."""
    row = connection.execute("SELECT next_due FROM summaries ORDER BY serial DESC LIMIT 1").fetchone()
    due, summary = row[0] if row else LogSummary().next_due, None
    # Not `due` itself: a restore leaves a gap in the serials.
    while end := connection.execute("SELECT min(serial) FROM events WHERE serial >= ?", (due,)).fetchone()[0]:
        try:
            summary = summary or _last_summary(connection, before=float("inf"))
            summary = summary.extended(select(connection, after=summary.serial, up_to=end))
        except (msgspec.DecodeError, UnicodeDecodeError):
            return  # damaged history must not stop the cluster; whoever reads it gets the error
        due = summary.next_due
        connection.execute(
            "INSERT INTO summaries VALUES (?, ?, ?, ?)",
            (summary.serial, summary.latest, due, encode(summary)),
        )


def storable(number: int) -> int:
    """A number from a user, within what SQLite can compare."""
    return max(0, min(number, LARGEST))


def _last_summary(connection: Connection, before: float) -> LogSummary:
    sql = "SELECT body FROM summaries WHERE latest < ? ORDER BY serial DESC LIMIT 1"
    row = connection.execute(sql, (before,)).fetchone()
    return decode(row[0], type=LogSummary) if row else LogSummary()
