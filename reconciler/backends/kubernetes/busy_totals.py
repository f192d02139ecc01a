"""The totals of busy GPU-time in a ConfigMap, since a server's Pod has no lasting disk."""

from math import inf

import msgspec

from reconciler.backends.kubernetes.api import KubeApi
from reconciler.backends.kubernetes.names import BUSY_TOTALS
from reconciler.backends.kubernetes.notifier_state import ConfigMapSlot
from reconciler.backends.notifier_state import StateSlot
from reconciler.model.use_history import Account
from reconciler.model.value import Value
from reconciler.store.use_history import BusyTotals, Reading
from reconciler.wire.versions import JsonFormat

FORMAT = JsonFormat()

_MOST_COUNTERS = 100_000  # over all readings; compressed, they fill at most half of a ConfigMap


class _Stored(Value, frozen=True):
    version: int
    accounts: list[Account]
    readings: list[tuple[float, list[int]]]  # in whole GPU-seconds


class TotalsCopy:
    """Where they are too many for a ConfigMap, it has fewer readings than the server."""

    def __init__(self, slot: StateSlot) -> None:
        self._slot = slot

    @classmethod
    def of(cls, api: KubeApi) -> "TotalsCopy":
        return cls(ConfigMapSlot(api, BUSY_TOTALS))

    def read(self) -> BusyTotals:
        try:
            stored = FORMAT.decode(self._slot.read(), _Stored, f"the ConfigMap {BUSY_TOTALS}")
        except (msgspec.DecodeError, UnicodeDecodeError):  # there is none yet, or it is damaged
            return BusyTotals([], [])
        return BusyTotals(stored.accounts, [Reading(*each) for each in stored.readings])

    def write(self, totals: BusyTotals) -> None:
        if totals.accounts and totals.readings:
            readings = _fewer(totals.readings, _MOST_COUNTERS // (2 * len(totals.accounts)))
            rounded = [(at, [round(each) for each in counters]) for at, counters in readings]
            self._slot.write(msgspec.json.encode(_Stored(FORMAT.version, totals.accounts, rounded)))


def _fewer(readings: list[Reading], count: int) -> list[Reading]:
    """Drops those whose loss leaves the shortest gap for their age, so that the recent ones stay close."""
    kept, now = list(readings), readings[-1].at

    def gap(place: int) -> float:
        return (kept[place + 1].at - kept[place - 1].at) / (now - kept[place].at + 3600)

    gaps = [inf, *map(gap, range(1, len(kept) - 1)), inf]
    while len(kept) > max(count, 2):
        place = gaps.index(min(gaps))
        del kept[place], gaps[place]
        for each in {place - 1, place} - {0, len(kept) - 1}:
            gaps[each] = gap(each)
    return kept
