"""Jobs that arrive over time, for a simulation to play."""

from reconciler.model.jobs import Job
from reconciler.model.value import Value


class Arrival(Value, frozen=True):
    job: Job
    at: float  # seconds from the start
    duration: float | None  # seconds of running; None: it never ends
    origin: float | None = None  # when that start really was, in seconds since 1970
