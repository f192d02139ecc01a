"""What the control loop needs of a cluster, wherever its nodes and its state are.

A back end stores intent and makes nodes follow it. It never decides anything, and the results of a commit
come only through `observe`, any time later.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from reconciler.backends.uploads import UploadStore
from reconciler.model.desired import AppliedRevision, LastSeenRevision
from reconciler.model.events import Event, LoggedEvent
from reconciler.model.folders import FolderReport, JobFolder
from reconciler.model.log_summary import LogWindow
from reconciler.model.observed import Observed, Target
from reconciler.model.samples import NodeSample
from reconciler.model.secret_mask import SecretMask
from reconciler.wire.logs import LogChunk
from reconciler.wire.streams import Stream, StreamRequest


class Backend(Protocol):
    """A cluster's nodes and its stored state. Every failure that a user can fix is a ReconcilerError.

    Stored state belongs to one cluster name, and refuses another. Opened with the name "", a back end takes
    the stored name, or else that of the first `accept`; `target` follows.
    """

    @property
    def target(self) -> Target: ...

    @property
    def uploads(self) -> UploadStore:
        """The folders that `run` has sent."""

    def lease(self) -> AbstractContextManager[None]:
        """Makes the caller the only writer, or fails and names the holder. It lapses when its holder dies.

        `accept`, `save_last_seen`, `commit`, `wait` and `forget` need it.
        """

    def accepted(self) -> AppliedRevision | None: ...

    def accept(self, accepted: AppliedRevision, replacing: str) -> None:
        """Stores a desired state, if the stored one has the content hash `replacing` ("" for none)."""

    def attempted(self) -> LastSeenRevision | None: ...

    def save_last_seen(self, attempted: LastSeenRevision) -> None:
        """Stores the last revision that was looked at, and its verdict. It changes nothing else."""

    def observe(self, *, needs_removed_jobs: bool = True) -> Observed:
        """Fresh reports, and records that the caller may keep. It changes nothing, and needs no lease.

        A replica that is in the records and in no report has not started yet. The prerequisites hold
        only what is sure, and a change of them ends a `wait`. Removed jobs may be many, so a back end that would have
        to read them leaves them out where they aren't needed.
        """

    def now(self) -> float:
        """By the clock of its events and samples, which may not be this machine's. From any thread."""

    def samples(self) -> dict[str, NodeSample]:
        """The latest use of each node of which it is known. From any thread, and with no lease.

        A new sample ends no `wait`, and a silent node's expires. Under the lease it returns at once. Without it,
        it may take a moment to measure.
        """

    def commit(self, events: Sequence[Event], now: float, based_on: int) -> None:
        """Records all of the events or none, if `counters.serial` is `based_on`. Then lets the nodes act.

        After a `NodeForgotten`, `observe` leaves that node out until it is heard from again.
        """

    def wait(self, timeout: float) -> None:
        """Makes every node match its assignment, and returns when there may be news or at the timeout."""

    def interrupt(self) -> None:
        """From any thread: makes the `wait` in progress return, or else the next one."""

    def events(
        self, job: str = "", node: str = "", after: int = 0, limit: int | None = None, before: int = 0
    ) -> list[LoggedEvent]:
        """Those with a serial above `after` and below any `before`, oldest first. With a limit, the newest ones."""

    def events_since(self, at: float) -> LogWindow:
        """What a report on the time from `at` on needs of the log. Its cost doesn't grow with older history."""

    def read_log(self, job: str, attempt: int, rank: int, offset: int) -> LogChunk:
        """A bounded piece of a replica's output, empty at its end. Read on from the piece's `next_offset`.

        The job is the one that has this id now, or else the last one that had it.
        """

    def open_stream(self, request: StreamRequest) -> Stream:
        """From any thread, and with no lease. A refusal is raised here, or comes as the stream's END."""

    def secret_mask(self, project: str) -> SecretMask:
        """For the present and former values of a project's secrets, or of every project's for "".

        `read_log` gives output as it was printed, so show it only through `control.inspecting.masking`.
        """

    def old_folders(self) -> FolderReport:
        """What the jobs that the records no longer keep, even as removed, have left. It needs no lease."""

    def remove_folders(self, folders: Sequence[JobFolder]) -> FolderReport:
        """Deletes those of them that `old_folders` would list, and returns what it deleted. It needs no lease."""

    def forget(self) -> None:
        """Stops every job and hook, waits until they are gone, and deletes the state. A server's refuses."""
