"""Failures of a thread beside the control loop, which has to go on whatever happens."""

import logging
from collections.abc import Callable

from reconciler.model.errors import ReconcilerError

_log = logging.getLogger("reconciler")


class Troubles:
    """Runs tasks, and remembers why each one failed until it next succeeds."""

    def __init__(self, worker: str) -> None:
        """`worker` names the thread in the log, like `the notifier`."""
        self._worker = worker
        self.by_task: dict[str, str] = {}

    def attempt(self, task: str, work: Callable[[], None]) -> None:
        try:
            work()
            self.by_task.pop(task, None)
        except ReconcilerError as error:
            self.by_task[task] = error.message
        except Exception:
            if task not in self.by_task:
                _log.exception(f"{self._worker} failed")
            self.by_task[task] = "the server's log has the cause"
