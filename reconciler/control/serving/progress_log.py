"""What a server's loop has done lately, numbered, for `apply --server` to follow."""

from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from operator import itemgetter

from reconciler.model.progress import Progress, StepSummary

_KEPT_ACTIONS = 100_000
_KEPT_TALLIES = 64  # one may list every node, and the next outdates it


class ProgressLog:
    """The most recent progress items, in memory. A cursor is the number of the last item that was read."""

    def __init__(self) -> None:
        self.cursor = 0
        self._actions: deque[tuple[int, Progress]] = deque(maxlen=_KEPT_ACTIONS)
        self._tallies: deque[tuple[int, Progress]] = deque(maxlen=_KEPT_TALLIES)

    def add(self, progress: Iterable[Progress]) -> None:
        for each in progress:
            self.cursor += 1
            (self._tallies if isinstance(each, StepSummary) else self._actions).append((self.cursor, each))

    def since(self, cursor: int) -> tuple[Progress, ...]:
        found = (
            entry
            for kept in (self._actions, self._tallies)
            for entry in takewhile(lambda entry: entry[0] > cursor, reversed(kept))
        )
        return tuple(each for _, each in sorted(found, key=itemgetter(0)))
