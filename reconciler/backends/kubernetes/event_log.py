"""The event log on Kubernetes: recent events in the head ConfigMap, and older ones in a bounded number of blobs.

Two things derived from the segments keep a reader from fetching them all. The *index* tells which segments
mention a job or a node. A *summary* (see `model.log_summary`) stands for all segments up to one of them.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from reconciler.backends.kubernetes.blobs import Blobs
from reconciler.backends.kubernetes.head import Head, Segment, StoredSummary
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import LoggedEvent
from reconciler.model.log_summary import LogSummary, LogWindow

_Index = dict[int, bytes]
"""By a segment's last serial, the hashes of the names in it, joined. A false match only costs a read."""


class EventLog:
    """Reads events from the head ConfigMap and its blobs, and prepares the log for the head's next write."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    def select(
        self, head: Head, job: str, node: str, after: int, limit: int | None, before: int = 0
    ) -> list[LoggedEvent]:
        """Oldest first. With a limit, the newest ones."""
        segments = [each for each in head.history if each.last_serial > after]
        if before:
            del segments[sum(each.last_serial < before for each in segments) + 1 :]
        if segments and (job or node):
            index, wanted = self._index(head), _hash(job or node)
            segments = [each for each in segments if wanted in index.get(each.last_serial, wanted)]
        matching = (
            each
            for each in self._newest_first(segments, head.recent)
            if each.serial > after
            and (not before or each.serial < before)
            and (not job or getattr(each.event, "job", None) == job)
            and (not node or getattr(each.event, "node", None) == node)
        )
        count = None if limit is None else max(0, min(limit, head.counters.serial))
        return list(islice(matching, count))[::-1]

    def window(self, head: Head, since: float) -> LogWindow:
        summary = self._last_summary([each for each in head.summaries if each.latest < since])
        return summary.window(self.select(head, "", "", summary.serial, None))

    def sealed(self, head: Head, kept: int) -> Head:
        """The head with its recent events in a new segment, and only the newest `kept` segments."""
        new = [Segment(head.counters.serial, self._blobs.write(head.recent))] if head.recent else []
        history = (*head.history, *new)
        dropped = history[-kept - 1].last_serial if len(history) > kept else 0
        head = self.indexed(replace(head, history=history, recent=()), dropped)
        summaries = tuple(each for each in head.summaries if each.serial >= dropped)
        return replace(head, history=history[-kept:], summaries=summaries)

    def indexed(self, head: Head, dropped: int = 0) -> Head:
        """The head with a full index and all summaries that are due, before the events up to `dropped` go."""
        try:
            return self._indexed(head, dropped)
        except ReconcilerError:  # damaged history must not stop the cluster; whoever reads it gets the error
            return head

    def _indexed(self, head: Head, dropped: int) -> Head:
        summaries = list(head.summaries)
        for end, _ in head.history:
            start, _, due, _ = summaries[-1] if summaries else (0, 0, LogSummary().next_due, ())
            if end >= due or start < end == dropped:
                covered = [each for each in head.history if start < each.last_serial <= end]
                new = self._last_summary(summaries).extended(list(self._newest_first(covered))[::-1])
                summaries.append(StoredSummary(end, new.latest, new.next_due, self._blobs.write(new)))
        old = self._index(head)
        index = {
            each.last_serial: old.get(each.last_serial) or _hashes(self._newest_first([each]))
            for each in head.history
        }
        blob = head.index if index.keys() <= old.keys() else self._blobs.write(index)
        return replace(head, summaries=tuple(summaries), index=blob)

    def _newest_first(
        self, segments: Sequence[Segment], recent: Sequence[LoggedEvent] = ()
    ) -> Iterator[LoggedEvent]:
        """A segment is fetched only once it is reached."""
        yield from reversed(recent)
        for each in reversed(segments):
            yield from reversed(self._blobs.read(each.blob, "segment", tuple[LoggedEvent, ...]))

    def _index(self, head: Head) -> _Index:
        return self._blobs.read(head.index, "index", _Index) if head.index else {}

    def _last_summary(self, stored: Sequence[StoredSummary]) -> LogSummary:
        return self._blobs.read(stored[-1].blob, "summary", LogSummary) if stored else LogSummary()


def _hashes(log: Iterable[LoggedEvent]) -> bytes:
    names = {getattr(each.event, "job", "") or getattr(each.event, "node", "") for each in log}
    return b"".join(map(_hash, sorted(names)))


def _hash(name: str) -> bytes:
    return zlib.crc32(name.encode(errors="surrogatepass")).to_bytes(4)
