"""The notices that wait for one receiver, and when its next message is due.

The first notice goes at once. Those that come in the half minute after a message go together in the next. A message
that isn't taken is tried again for about two hours, and then dropped. So an outbox has a bounded size.
"""

from typing import get_args

import msgspec

from reconciler.control.notifying.notices import Level, Notice
from reconciler.model.names import counted

GAP = 30.0
RETRY_AFTER = (5.0, 30.0, 120.0, 600.0, 1800.0, 3600.0)
_MOST_LINES = 20
_LONGEST_TITLE = 120


class Message(msgspec.Struct):
    """The most urgent notices, and a count of the others."""

    notices: list[Notice] = []
    more: int = 0

    def add(self, notice: Notice) -> None:
        self.notices.append(notice)
        self.notices.sort(key=lambda each: get_args(Level).index(each.level))
        if len(self.notices) > _MOST_LINES:
            self.notices.pop()
            self.more += 1

    @property
    def level(self) -> Level:
        return self.notices[0].level

    def title(self, cluster: str) -> str:
        """A mail's subject."""
        others = len(self.notices) - 1 + self.more
        first = self.notices[0].text.partition(": ")
        title = f"{cluster}: {first[0]}: {first[2].partition(' (')[0]}"[:_LONGEST_TITLE]
        return title + (f", and {counted(others, 'other notice')}" if others else "")

    def body(self) -> str:
        more = [f"and {self.more:,} more, which `reconciler events` lists"] if self.more else []
        return "\n".join([*(each.text for each in self.notices), *more])


class Outbox(msgspec.Struct, rename="camel"):
    """Of one receiver: an address, which is known by its place in a secret."""

    project: str
    secret: str
    place: int
    waiting: Message = msgspec.field(default_factory=Message)
    sending: Message | None = None
    tries: int = 0
    not_before: float = 0.0

    @property
    def is_empty(self) -> bool:
        return self.sending is None and not self.waiting.notices

    def is_resting(self, now: float) -> bool:
        return 0 < self.not_before - now <= RETRY_AFTER[-1]  # any longer, and the clock was set back

    def begin(self, now: float) -> Message | None:
        """The message that is due. It counts as a failed try until `end`, so a server that crashes is no flood."""
        if self.is_resting(now):
            return None
        if self.tries > len(RETRY_AFTER):
            self.sending, self.tries = None, 0
        if self.sending is None and self.waiting.notices:
            self.sending, self.waiting = self.waiting, Message()
        if self.sending:
            self.not_before = now + (*RETRY_AFTER, GAP)[self.tries]
            self.tries += 1
        return self.sending

    def end(self, now: float) -> None:
        """The receiver has taken the message."""
        self.sending, self.tries, self.not_before = None, 0, now + GAP
