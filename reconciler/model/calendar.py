"""What the planner needs of a calendar. It is given one, as it is given the time: `reconciler.calendars` has it."""

from typing import Protocol


class Calendar(Protocol):
    """Times are seconds since 1970, and `zone` is a name like `Europe/Berlin`. It never reads a clock."""

    def next_time(self, cron: str, zone: str, after: float) -> float:
        """The first time that the expression names, strictly after this one."""

    def describe(self, at: float, zone: str) -> str:
        """Like `Sat 2027-01-02 22:00 CET`."""
