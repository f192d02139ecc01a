"""Deletes old uploads while a server runs."""

import logging
import threading
import time
from collections.abc import Callable

from reconciler.backends.protocol import Backend
from reconciler.control.serving.controller import Controller
from reconciler.control.serving.current import applied_and_records
from reconciler.model.errors import ReconcilerError

_FIRST_AFTER, _EVERY = 60.0, 3600.0
_log = logging.getLogger("reconciler")


def collect_uploads(
    controller: Controller, backend: Callable[[], Backend], stopping: threading.Event
) -> None:
    """Until the server stops."""
    pause = _FIRST_AFTER
    while not stopping.wait(pause):
        pause = _EVERY
        try:
            if current := controller.change(applied_and_records):
                backend().uploads.collect(current[1], time.time())
        except ReconcilerError as error:
            _log.warning(f"old uploads weren't deleted: {error.message}")
