"""Records who opens a shell or a port in a job."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from reconciler.backends.local.folder import StateFolder
from reconciler.backends.local.sessions import leave_note
from reconciler.backends.protocol import Backend
from reconciler.control.inside.targets import StreamTarget
from reconciler.model.errors import AnotherWriter, ReconcilerError
from reconciler.model.events import SessionOpened

_PORT_SECONDS = 600.0
_log = logging.getLogger("reconciler")


class SessionLog:
    """A browser opens many connections, so one person's use of one port is recorded once in a while. Thread-safe."""

    def __init__(self, record: Callable[[SessionOpened], None]) -> None:
        self._record = record
        self._lock = threading.Lock()
        self._ports: dict[tuple[SessionOpened, int], float] = {}  # with the attempt's serial: when

    def add(self, target: StreamTarget) -> None:
        if target.event is None:
            return
        if not target.event.port:
            self._record(target.event)
            return
        with self._lock:
            now, key = time.monotonic(), (target.event, target.request.serial)
            self._ports = {each: at for each, at in self._ports.items() if at > now - _PORT_SECONDS}
            if key not in self._ports:
                self._record(target.event)
                self._ports[key] = now


def commit_session(backend: Backend, event: SessionOpened) -> None:
    observed = backend.observe()
    backend.commit([event], observed.at, observed.records.counters.serial)


def record_without_a_server(backend: Backend, event: SessionOpened) -> None:
    """Whoever has the state needs no `exec` to get into a job, so a failure to record it stops nothing."""
    try:
        if backend.target.backend == "local":
            leave_note(StateFolder(Path(backend.target.location)), event)
        else:
            with backend.lease():
                commit_session(backend, event)
    except AnotherWriter:
        _log.warning("this isn't recorded in `events`, since another process has the lease")
    except ReconcilerError as error:
        _log.warning(f"this isn't recorded in `events`: {error.message}")
    except OSError as error:
        _log.warning(f"this isn't recorded in `events`: {error.strerror}")
