"""The runs of a job with `cron`, from its events. A run has several attempts if it was retried or displaced."""

from collections.abc import Iterable, Iterator

from reconciler.model import events as e
from reconciler.model.records import Outcome
from reconciler.model.views import CronRun


def finished_runs(log: Iterable[e.LoggedEvent]) -> Iterator[CronRun]:
    """Oldest first. A run that was cancelled before it started has no attempt, and is left out."""
    first = last = 0
    began = 0.0
    for entry in log:
        match event := entry.event:
            case e.Started():
                first, began = (first, began) if first else (event.attempt, entry.at)
                last = event.attempt
            case e.RunDue():
                first = 0
            case e.Cancelled() if first:
                yield CronRun("cancelled", first, last, None, began, entry.at)
                first = 0
            case e.Ended(then="finish") if first:
                outcome: Outcome = "succeeded" if event.how == "succeeded" else "failed"
                yield CronRun(outcome, first, last, event.exit_code, began, event.at)
                first = 0
