"""Settings of the process that a large fleet needs."""

import gc
import resource
import sys
from contextlib import suppress

_ENOUGH = 1 << 16
_MACOS_MOST = 10_240  # it may refuse more, whatever its hard limit says
_TURN_SECONDS = 0.0003
_YOUNG_OBJECTS = 20_000


def tune_interpreter() -> None:
    # After each system call, the thread that answers agents waits out the turn of any thread that computes. At
    # Python's 5 ms it can't keep up with a thousand, which would then count as silent while a large repo loads.
    sys.setswitchinterval(_TURN_SECONDS)
    # At Python's pace, requests that wait grow old, and keep setting off collections of the whole heap.
    gc.set_threshold(_YOUNG_OBJECTS)
    gc.freeze()  # the modules


def raise_open_files_limit() -> None:
    """It is often 1,024, and every agent keeps a connection open, at times two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_ENOUGH, _MACOS_MOST):
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft == resource.RLIM_INFINITY or soft >= allowed:
            return
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return
