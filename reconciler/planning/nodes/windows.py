"""When each pool's `rollout.window` is open."""

from math import inf

from reconciler.model.calendar import Calendar
from reconciler.model.desired import DesiredState, Pool
from reconciler.model.policy import Window
from reconciler.model.records import NodeRecord


class Windows:
    """The windows of one revision, at the time of the last `advance_to`."""

    def __init__(self, desired: DesiredState, calendar: Calendar, now: float) -> None:
        self._desired, self._calendar = desired, calendar
        self._openings: dict[Window, float] = {}  # the present one's, or else the next
        self.next_change = -inf
        self.advance_to(now)

    def advance_to(self, now: float) -> bool:
        """Whether a window may have opened or closed."""
        if now < self.next_change:
            return False
        zone, self._now = self._desired.cluster.time_zone, now
        windows = {pool.rollout.window for pool in self._desired.pools.values() if pool.rollout.window}
        self._openings = {
            each: self._calendar.next_time(each.cron, zone, now - each.duration) for each in windows
        }
        changes = (at if at > now else at + each.duration for each, at in self._openings.items())
        self.next_change = min(changes, default=inf)
        return True

    def pool_for(self, pool: Pool | None, record: NodeRecord | None) -> Pool | None:
        """Whose window a node that is bound for this pool keeps to: that of the pool it is in, if that has one."""
        if not self._openings:
            return None
        present = self._desired.pools.get(record.pool) if record else None
        return next((each for each in (present, pool) if each and each.rollout.window), None)

    def closed_until(self, pool: Pool | None) -> float:
        """0 where it is open, or there is none."""
        opens = self._openings[pool.rollout.window] if pool and pool.rollout.window else 0.0
        return opens if opens > self._now else 0.0
