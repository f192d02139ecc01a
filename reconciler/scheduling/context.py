"""What one pass of the scheduler is given, such as the time and the approved stops, and what it notes on the way."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from reconciler.scheduling.booking import Booking
from reconciler.scheduling.queue import QueuedJob


class PassContext(Struct):
    now: float
    epoch: int
    serial: int  # no record has a higher one
    below_share_since: Mapping[str, float]  # by account
    as_displaced: Callable[[Booking], QueuedJob]  # a running job, as it would queue again
    approved: frozenset[str] | None = None  # the only running jobs that may be stopped
    no_hold_for: frozenset[str] = frozenset()
    shares_were_edited: bool = False  # in this epoch
    times_displaced: dict[str, int] = {}  # by job, in this pass
    alarms: dict[float, int] = {}  # when a job on these nodes becomes displaceable
