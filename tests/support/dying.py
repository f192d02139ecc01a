"""The real command, which kills itself with SIGKILL at its Nth write: `python dying.py N ARGUMENTS`.

Accepting a revision and committing a step each count twice: just before, and just after it is durable.
"""

import os
import signal
import sys

from reconciler.cli.main import main
from reconciler.store.store import SqliteStore

left = int(sys.argv.pop(1))


def tick():
    global left
    left -= 1
    if not left:
        os.kill(os.getpid(), signal.SIGKILL)


def mortal(write):
    def run(*arguments, **options):
        tick()
        result = write(*arguments, **options)
        tick()
        return result

    return run


SqliteStore.accept, SqliteStore.commit = mortal(SqliteStore.accept), mortal(SqliteStore.commit)
main()
