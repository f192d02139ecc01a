"""Tunes the server's process for a large fleet: thread switching, garbage collection and open files."""

import ctypes
import gc
import resource
import sys
import threading
from contextlib import suppress

_ENOUGH = 1 << 16
_FEW = 4096
_MACOS_MOST = 10_240  # it may refuse more, whatever its hard limit says
_SWITCH_INTERVAL = 0.0003
_YOUNG_OBJECTS = 200_000
_COLLECTION_SECONDS = 60


def tune_interpreter() -> None:
    # After each system call, the thread that answers agents waits for the GIL. At Python's default of 5 ms it
    # can't keep up with a thousand agents while a large repo loads, and their nodes would count as silent.
    sys.setswitchinterval(_SWITCH_INTERVAL)
    # Loading a repo and holding requests make many objects and few cycles. With the default thresholds they
    # would reach the oldest generation, and keep triggering full collections.
    gc.set_threshold(_YOUNG_OBJECTS, 1, 1)
    gc.freeze()  # the modules


def collect_cycles(stopping: threading.Event) -> None:
    """Every minute. With the raised thresholds, cycles and glibc's free blocks would pile up for hours."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while not stopping.wait(_COLLECTION_SECONDS):
        gc.collect()
        if trim:
            trim(ctypes.c_size_t(0))


def raise_open_files_limit() -> str:
    """Each agent keeps one or two connections open. Returns a warning if the limit stays low."""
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
