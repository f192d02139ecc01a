"""Settings of the process that a large fleet needs."""

import ctypes
import gc
import resource
import sys
import threading
from contextlib import suppress

_ENOUGH = 1 << 16
_FEW = 4096
_MACOS_MOST = 10_240  # it may refuse more, whatever its hard limit says
_TURN_SECONDS = 0.0003
_YOUNG_OBJECTS = 200_000
_COLLECTION_SECONDS = 60


def tune_interpreter() -> None:
    # After each system call, the thread that answers agents waits out the turn of any thread that computes. At
    # Python's 5 ms it can't keep up with a thousand, which would then count as silent while a large repo loads.
    sys.setswitchinterval(_TURN_SECONDS)
    # A load and a waiting request make many objects and few cycles. At Python's pace they would grow old, and
    # keep setting off collections of the whole heap.
    gc.set_threshold(_YOUNG_OBJECTS, 1, 1)
    gc.freeze()  # the modules


def collect_cycles(stopping: threading.Event) -> None:
    """Or else the few that each commit leaves would pile up for hours, as would the holes in glibc's heaps."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while not stopping.wait(_COLLECTION_SECONDS):
        gc.collect()
        if trim:
            trim(ctypes.c_size_t(0))


def raise_open_files_limit() -> str:
    """It is often 1,024, and every agent keeps a connection open, at times two. Warns where it stays low."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return ""
    for wanted in (_ENOUGH, _MACOS_MOST):
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
            soft = max(soft, allowed)
    if soft >= _FEW:
        return ""
    return (
        f"this process may open {soft:,} files, which is enough for about {soft // 3:,} agents."
        " For more, raise its hard limit (`ulimit -Hn`, or LimitNOFILE in systemd)."
    )
