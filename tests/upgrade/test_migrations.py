"""Each format runs its migrations in order, once, and all or not at all."""

import shutil
import sqlite3
from contextlib import closing
from itertools import count

import msgspec
import pytest

from reconciler.backends import backups
from reconciler.control.applying import saved_plans
from reconciler.control.inspecting import snapshots
from reconciler.model.errors import ReconcilerError
from reconciler.store import access_file, database
from reconciler.store.access import AccessStore
from reconciler.store.store import SqliteStore
from reconciler.wire.versions import JsonFormat
from tests.backends.harness import accepted
from tests.upgrade.recordings import RECORDINGS, SECRET, is_killed_upgrading, load_databases

RECORDING = RECORDINGS / "8d0534a" / "fleet"


@pytest.fixture
def folder(tmp_path):
    load_databases(RECORDING / "server", tmp_path / "old")
    return tmp_path / "old"


def contents(path, query=""):
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        return version, list(connection.execute(query) if query else connection.iterdump())


def add_migration(monkeypatch, module, migration):
    monkeypatch.setattr(module.FORMAT, "migrations", (*module.FORMAT.migrations, migration))


@pytest.mark.parametrize("name", ["state", "access"])
def test_a_process_killed_at_any_statement_leaves_the_old_database_or_the_new(folder, tmp_path, name):
    def copy(step):
        return shutil.copytree(folder, tmp_path / str(step)) / f"{name}.db"

    finished = copy(0)
    assert not is_killed_upgrading(0, name, finished)
    old, new, outcomes = contents(folder / f"{name}.db"), contents(finished), []
    assert old[0] < new[0]
    for step in count(1):
        if not is_killed_upgrading(step, name, path := copy(step)):
            break
        # On a copy, so that recovering from the kill is left to the next upgrade.
        outcomes.append(
            [old, new].index(contents(shutil.copytree(path.parent, tmp_path / f"{step}-") / path.name))
        )
        assert not is_killed_upgrading(0, name, path)
        assert contents(path) == new
    assert outcomes == [0] * (len(outcomes) - 1) + [1] and len(outcomes) > 10


def test_an_upgraded_state_has_the_tables_of_a_new_one(folder, tmp_path):
    old, new = SqliteStore(folder / "state.db", "lab", "agents"), SqliteStore(tmp_path / "new.db", "lab")
    with closing(old.database), closing(new.database):
        old.upgrade()
        new.accept(accepted(), "", {})
    query = "SELECT sql FROM sqlite_master ORDER BY name"
    assert contents(old.database.path, query) == contents(new.database.path, query)


def test_a_reader_sees_the_migrated_state_and_leaves_the_file_alone(folder, monkeypatch):
    add_migration(monkeypatch, database, lambda db: db.execute("UPDATE jobs SET name = name || '!'"))
    store, before = SqliteStore(folder / "state.db", "lab", "agents"), (folder / "state.db").read_bytes()
    migrated = {"team-a/running!", "team-a/waiting!", "team-b/finished!"}
    assert store.contents().records.jobs.keys() == migrated
    assert (folder / "state.db").read_bytes() == before
    with closing(store.database):
        store.upgrade()
        store.upgrade()
    assert store.contents().records.jobs.keys() == migrated


def test_a_migration_that_fails_changes_nothing(folder, monkeypatch):
    add_migration(monkeypatch, access_file, lambda db: db.execute("DELETE FROM secrets"))
    add_migration(monkeypatch, access_file, lambda db: db.execute("DELETE FROM missing"))
    before = contents(folder / "access.db")
    with pytest.raises(ReconcilerError, match="no such table: missing"):
        AccessStore(folder).create_token("read")
    assert contents(folder / "access.db") == before


def test_the_access_database_is_migrated_for_a_reader_and_stored_by_a_writer(folder, monkeypatch):
    add_migration(monkeypatch, access_file, lambda db: db.execute("UPDATE secrets SET value = value || '!'"))
    access = AccessStore(folder)
    assert (access.secret("team-a", "key"), contents(access.path)[0]) == (f"{SECRET}!", 1)
    access.create_token("read")
    assert access.secret("team-a", "key") == f"{SECRET}!"
    assert contents(access.path)[0] == access_file.FORMAT.version


@pytest.mark.parametrize(
    ("module", "field", "load"),
    [
        (snapshots, "at", lambda _: snapshots.read_snapshot(RECORDING / "snapshot.json")),
        (backups, "at", lambda folder: backups.restore(RECORDING / "backup.tar.gz", folder)),
        (
            saved_plans,
            "commit",
            lambda _: saved_plans.read_saved_plan(RECORDING / "plan-without-running.json"),
        ),
    ],
    ids=["snapshot", "backup", "saved plan"],
)
def test_a_file_is_migrated_as_it_is_read(module, field, load, monkeypatch, tmp_path):
    value = {"at": 7.0, "commit": "migrated"}[field]
    add_migration(monkeypatch, module, lambda document: document.update({field: value}))
    assert getattr(load(tmp_path), field) == value


class Word(msgspec.Struct):
    version: int
    text: str


WORDS = JsonFormat(
    lambda word: word.update(text=word.pop("oldName") + "2"),
    lambda word: word.update(text=word["text"] + "3"),
)


@pytest.mark.parametrize(
    "stored",
    ['{"version": 1, "oldName": "1"}', '{"version": 2, "text": "12"}', '{"version": 3, "text": "123"}'],
)
def test_only_the_later_migrations_run_and_in_order(stored):
    assert WORDS.decode(stored, Word, "it") == Word(3, "123")


def test_a_newer_version_is_refused_and_a_damaged_older_one_is_reported_as_damaged():
    with pytest.raises(ReconcilerError, match="the word has format version 4"):
        WORDS.decode('{"version": 4}', Word, "the word")
    with pytest.raises(msgspec.DecodeError, match="oldName"):
        WORDS.decode('{"version": 1}', Word, "the word")
