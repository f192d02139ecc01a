"""The real command, which kills itself with SIGKILL at its Nth write: `python dying.py N ARGUMENTS`.

Accepting a revision and committing a step each count twice: just before, and just after it is durable. With
`EVENT:N`, only the commits that have an event of that type count.
"""

import os
import signal
import sys

from reconciler.cli.main import main
from reconciler.store.store import SqliteStore

only, _, count = sys.argv.pop(1).rpartition(":")
left = int(count)


def tick():
    global left
    left -= 1
    if not left:
        os.kill(os.getpid(), signal.SIGKILL)


def mortal(write):
    def run(*arguments, **options):
        if only and f"{only}(" not in repr(arguments[3:4]):
            return write(*arguments, **options)
        tick()
        result = write(*arguments, **options)
        tick()
        return result

    return run


SqliteStore.accept, SqliteStore.commit = mortal(SqliteStore.accept), mortal(SqliteStore.commit)
main()
