"""Upgrades a store, and kills itself with SIGKILL at its Nth step: `python -m tests.upgrade.killed N WHAT PATH`.

On SQLite every statement is a step. On Kubernetes every write is two: before it is sent, and once it is answered.
"""

import os
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from reconciler.model import log_summary
from reconciler.store import access_file, database

steps_left = 0


def step(*_):
    global steps_left
    steps_left -= 1
    if not steps_left:
        os.kill(os.getpid(), signal.SIGKILL)


def rewrite(table):
    """A later release's migration. It is too large for the cache, so it reaches the disk before its commit."""

    def migration(connection):
        connection.execute("PRAGMA cache_size = 1")
        connection.execute(f"CREATE TABLE copy AS SELECT *, zeroblob(200000) FROM {table}")
        connection.execute(f"ALTER TABLE {table} RENAME TO renamed")

    return migration


def trace_statements():
    connect = sqlite3.connect

    def traced(name, **options):
        connection = connect(name, **options)
        if name and "mode=ro" not in name and "immutable" not in name:
            connection.set_trace_callback(step)
        return connection

    sqlite3.connect = traced


def upgrade_state(path):
    from reconciler.store.store import SqliteStore

    database.FORMAT.migrations += (rewrite("jobs"),)
    trace_statements()
    store = SqliteStore(Path(path), "lab", "agents")
    with closing(store.database):
        store.upgrade()
        step()


def upgrade_access(path):
    access_file.FORMAT.migrations += (rewrite("secrets"),)
    trace_statements()
    with access_file.AccessFile(Path(path)).write():
        pass
    step()


def upgrade_kubernetes(kubeconfig):
    from reconciler.backends.kubernetes.api import KubeApi
    from reconciler.backends.kubernetes.credentials import Credentials
    from reconciler.backends.kubernetes.state import ConfigMapStore

    class MortalApi(KubeApi):
        def send(self, method, *arguments, **options):
            if method == "GET":
                return super().send(method, *arguments, **options)
            step()
            answer = super().send(method, *arguments, **options)
            step()
            return answer

    ConfigMapStore(MortalApi(Credentials(kubeconfig=kubeconfig))).take_over("the new release")


if __name__ == "__main__":
    steps_left, log_summary.INTERVAL = int(sys.argv[1]), 4
    {"state": upgrade_state, "access": upgrade_access, "kubernetes": upgrade_kubernetes}[sys.argv[2]](
        sys.argv[3]
    )
