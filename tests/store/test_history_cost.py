"""Reports on recent history: the same answers as from the whole log, at a cost that older history doesn't raise."""

import sqlite3
import sys
import time
from contextlib import closing, suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchmarks.history import EXAMPLE, write_history
from reconciler.backends.fleet import Fleet
from reconciler.cli.main import main
from reconciler.model import events as e
from reconciler.model import log_summary
from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs import Request, Terms
from reconciler.model.log_summary import LogSummary
from reconciler.model.policy import NO_POLICY, Rollout
from reconciler.model.records import Placement, Records
from reconciler.store.store import SqliteStore
from tests.upgrade.recordings import RECORDINGS, load_databases, usage_from

JOBS, NODES, GROUPS, TERMS = ("a/1", "a/2", "b/1"), ("n0", "n1"), ("x", "y"), Terms(Request(1))


@st.composite
def logs(draw):
    """Jobs start and end by turns. All else is arbitrary: clocks are set back, and the beginning may be gone."""

    def one(*choices):
        return draw(st.sampled_from(choices))

    log, running, stranded, at = [], set(), set(), 100.0
    for serial in range(1, draw(st.integers(2, 40))):
        at, job = at + one(1, 1, 1, 0, 5, -3), one(*JOBS)
        match one(
            "turn",
            "turn",
            "turn",
            "submit",
            "stop",
            "forget",
            "node",
            "node",
            "repo",
            "lose",
            "lose",
            "undo",
            "ask",
        ):
            case "turn" if job in running:
                event = e.Ended(job, 1, "stopped", one("finish", "retry", "requeue"), at + one(0, -2, 4))
            case "turn":
                event = e.Started(
                    job, 1, TERMS, (Placement(one(*NODES), ()),), 1, one(*GROUPS), 1, owner=one("", "ann")
                )
            case "lose" if job in running:
                event = e.Adopted(job) if job in stranded else e.Stranded(job, "")
                stranded ^= {job}
            case "undo" if job not in running:
                event = one(e.Restored(job, ""), e.Restored(job, "", "failed"), e.EditUndone(job))
            case "ask":
                event = one(e.Cancelled(job, "ann"), e.Retried(job, "ann"))
            case "stop":
                event = one(e.StopOrdered(job, "removed"), e.StopOrdered(job, "reclaim", "b/1"))
            case "forget" if job not in running:
                event = e.Forgotten(job)
            case "node":
                event = e.Noted(one(*NODES), NO_POLICY, None, one(*GROUPS), Rollout())
            case "repo":
                quotas = one(None, *({"a": e.Entitlement({"x": quota})} for quota in (10**6, 2 * 10**6)))
                event = e.RepoChanged("", quotas, one((), JOBS[:1], JOBS[1:]))
            case _:
                event = e.Submitted(job, "", TERMS)
        running ^= {job} if isinstance(event, (e.Started, e.Ended)) else set()
        stranded &= running
        log.append(e.LoggedEvent(serial, at, event))
    return log[one(0, 0, len(log) // 3) :]


@settings(max_examples=400, deadline=None)
@example(  # the start of the attempt that ends is gone, and the job's new run waits
    [
        e.LoggedEvent(5, 1, e.Submitted("a/1", "", TERMS)),
        e.LoggedEvent(6, 1, e.Ended("a/1", 1, "failed", "finish", 1)),
    ],
    2,
)
@given(logs(), st.integers(1, 9))
def test_a_summary_gives_the_usage_that_the_whole_log_does(log, interval):
    summary = LogSummary()
    for end in range(interval, len(log) + 1, interval):
        summary = summary.extended(log[end - interval : end])
        since = summary.latest + 0.5
        assert usage_from(summary.window(log[end:]), since) == usage_from(LogSummary().window(log), since)


def test_an_earlier_releases_log_gives_the_same_usage_before_and_after_it_is_summarised(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(log_summary, "INTERVAL", 3)
    load_databases(RECORDINGS / "8d0534a" / "fleet" / "server", tmp_path)
    store = SqliteStore(tmp_path / "state.db", "lab", "agents")
    whole = LogSummary().window(store.events("", "", 0, None))
    moments = sorted({each.at + offset for each in whole.events for offset in (-0.001, 0, 0.001)})
    assert store.events_since(moments[-1]) == whole
    with closing(store.database):
        store.upgrade()
    assert len(store.events_since(moments[-1]).events) < len(whole.events)
    for since in moments:
        assert usage_from(store.events_since(since), since) == usage_from(whole, since)


def test_a_damaged_old_event_stops_no_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(log_summary, "INTERVAL", 2)
    store = SqliteStore(tmp_path / "state.db", "lab")
    with closing(store.database):
        with store.database.write() as connection:
            connection.execute("INSERT INTO events VALUES (1, NULL, NULL, '[')")
        store.commit(Records(), Records(), [logged := e.LoggedEvent(2, 0.0, e.RepoChanged("x"))], [])
    assert store.events("", "", 1, None) == [logged]
    with pytest.raises(ReconcilerError, match="damaged"):
        store.events_since(1.0)


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_summary, "INTERVAL", 200)
        folders = [write_history(tmp_path_factory.mktemp("state"), jobs) for jobs in (500, 5000)]
    for folder in folders:  # remembered jobs are records, not history: a read loads them until they expire
        store, now = SqliteStore(folder / "state.db", ""), time.time()
        with closing(store.database):
            fleet = Fleet(store)
            fleet.commit([e.RemovalsExpired(now - 7200)], now, fleet.records.counters.serial)
    return folders


@pytest.mark.parametrize(
    "command", ["usage --since 2h", "events -n 20", "events --job team/job-3-3", "events --node gpu-0 -n 5"]
)
def test_ten_times_the_history_costs_sqlite_no_more(states, command, monkeypatch, capsys):
    """It counts the instructions that SQLite runs, which also shows rows that are scanned and not returned."""
    connect, costs, lines = sqlite3.connect, [], []

    def count():
        costs[-1] += 1

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(count, 1)
        return connection

    monkeypatch.setattr(sqlite3, "connect", counting)
    for state in states:
        costs.append(0)
        monkeypatch.setattr(
            sys, "argv", ["reconciler", *command.split(), str(EXAMPLE), f"--state-dir={state}"]
        )
        with suppress(SystemExit):
            main()
        printed = capsys.readouterr()
        assert printed.out and not printed.err
        lines.append(printed.out.count("\n"))
    assert 0 < costs[1] < 1.5 * costs[0] and lines[0] == lines[1]
