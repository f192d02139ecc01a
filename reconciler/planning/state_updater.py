"""Keeps the scheduler's state equal to what the records and the nodes say of a job."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Literal

from msgspec.structs import replace

from reconciler.model.jobs import Job, Launch, Request, Terms
from reconciler.model.node_reports import NodeReport, ReplicaStatus
from reconciler.model.prerequisites import Prerequisites
from reconciler.model.records import JobAttempt, JobRecord, Placement, Records
from reconciler.planning.apply_event import after_running, folder_nodes
from reconciler.planning.jobs.checkpoints import Checkpoints
from reconciler.planning.jobs.endings import has_ended
from reconciler.planning.jobs.placeholders import is_placeholder
from reconciler.scheduling.booking import Booking
from reconciler.scheduling.capacity import ReplicaPlacement
from reconciler.scheduling.queue import FIRST_ATTEMPT, EarlierAttempts, QueuedJob
from reconciler.scheduling.state import SchedulerState

REQUEUEING_STOPS = ("changed", "suspended", "drain", "taint", "lost", "reclaim", "priority", "folder")


def is_pending(job: Job, record: JobRecord) -> bool:
    running = record.attempt is not None and not (record.attempt.stop or record.attempt.stranded)
    return not (job.suspend or record.outcome or record.stopped_idle or running)


@dataclass(slots=True)
class StateUpdater:
    """Updates the scheduler's state for a job from its record and reports. It shares its fields with the `World`."""

    state: SchedulerState
    jobs: Mapping[str, Job]
    records: Records
    reports: Mapping[str, NodeReport]
    replicas: Mapping[str, Mapping[tuple[int, int], ReplicaStatus]]
    checkpoints: Checkpoints
    prerequisites: Prerequisites

    def unconfirmed(self, attempt: JobAttempt) -> tuple[Placement, ...]:
        """The replicas whose end no node has reported, other than those on lost nodes."""
        return tuple([each for each in self._unended(attempt) if not self._is_lost(each.node)])

    def lost_nodes(self, attempt: JobAttempt) -> list[str]:
        """Those that are still away, and may run a replica of this attempt."""
        return sorted({each.node for each in self._unended(attempt) if self._is_lost(each.node)})

    def _is_lost(self, name: str) -> bool:
        return not self.reports[name].ready and name in self.records.nodes and self.records.nodes[name].lost

    def _unended(self, attempt: JobAttempt) -> list[Placement]:
        return [
            placement
            for rank, placement in enumerate(attempt.placements)
            if placement.node in self.reports
            and not has_ended(self.replicas[placement.node].get((attempt.serial, rank)))
        ]

    def silent_nodes(self, attempt: JobAttempt) -> list[str]:
        """Where a stop of this attempt couldn't be confirmed for now."""
        for placement in attempt.placements:
            if (report := self.reports.get(placement.node)) and not report.ready:
                return sorted(
                    {at.node for at in self.unconfirmed(attempt) if not self.reports[at.node].ready}
                )
        return []

    def wants_room(self, job: Job | None, record: JobRecord) -> bool:
        """A job that is stopping and will run again queues at once, so that it keeps its place."""
        attempt = record.attempt
        return (
            job is not None
            and record.outcome is None
            and (attempt is None or self._makes_way(attempt))
            and not job.suspend
            and not is_placeholder(job.launch.command)
            and job.run_hash == record.run_hash
            and job.uid == record.uid
            and record.not_before is None
            and not (record.is_deferred or record.stopped_idle)
        )

    def _makes_way(self, attempt: JobAttempt) -> bool:
        return (attempt.stranded or attempt.stop in REQUEUEING_STOPS) and not self.silent_nodes(attempt)

    def update(self, job_id: str) -> None:
        state, job, record = self.state, self.jobs.get(job_id), self.records.jobs.get(job_id)
        if stopping := state.stopping.get(job_id):
            state.drop_stopping(stopping)
        has_room = record and (record.attempt or record.claim) and self._sync_room(job_id, job, record)
        if not has_room and job_id in state.bookings:
            state.release(state.bookings[job_id])
        if not (job and record and self.enqueue(job_id, job, record)):
            state.queue.discard(job_id)
        if record and record.hold:
            state.holds[job_id] = record.hold
        else:
            state.holds.pop(job_id, None)

    def enqueue(self, job_id: str, job: Job, record: JobRecord) -> bool:
        """Whether it belongs in the queue."""
        if record.claim or not self.wants_room(job, record):
            return False
        self.state.queue.add(self.queued(job_id, job, record))
        return True

    def queued(self, job_id: str, job: Job, record: JobRecord) -> QueuedJob:
        has_old_agents = bool(self.state.nodes.old_agents)
        if not (record.attempts or self.prerequisites.unmet(job) or (has_old_agents and job.launch.upload)):
            return QueuedJob.of(job_id, job, record.first_seen, FIRST_ATTEMPT, ())
        if record.attempt and self.state.keeps_folders:
            folder_on, longest_run = after_running(record, record.attempt, record.attempt.stopped_at)
        else:
            folder_on, longest_run = self.folder_on(record), record.longest_run
        past = EarlierAttempts(
            record.displaced_in == self.records.counters.epoch,
            bool((record.probation and record.probation.until) or self.prerequisites.unmet(job)),
            record.refused_by,
            self.checkpoints.waits_for(job, folder_on, longest_run),
            has_old_agents and self.checkpoints.needs_a_fill(job, folder_on, longest_run),
        )
        return QueuedJob.of(job_id, job, record.first_seen, past, folder_on)

    def folder_on(self, record: JobRecord) -> tuple[str, ...]:
        return folder_nodes(record) if self.state.keeps_folders else ()

    def as_displaced(self, booking: Booking, now: float) -> QueuedJob:
        record = self.records.jobs[booking.id]
        assert record.attempt
        stopped = replace(record.attempt, stopped_at=now)
        return self.queued(
            booking.id,
            booking.job,
            replace(record, attempt=stopped, displaced_in=self.records.counters.epoch),
        )

    def _sync_room(self, job_id: str, job: Job | None, record: JobRecord) -> bool:
        """Whether the job has room booked."""
        if attempt := record.attempt:
            silent = self.silent_nodes(attempt)
            staying = attempt.placements
            if attempt.stop or attempt.stranded:
                # Nothing may count on an exit that a silent node has to confirm.
                staying, leaving = (), self.unconfirmed(attempt)
                if silent:
                    staying = tuple(each for each in leaving if each.node in silent)
                    leaving = tuple(each for each in leaving if each.node not in silent)
                if stopping := self._booking(job_id, record, attempt.request, leaving, "stopping"):
                    self.state.add_stopping(stopping)
            if staying:
                booking = self._booked(job_id, staying, "running") or self._booking(
                    job_id, record, attempt.request, staying, "running"
                )
                if booking:
                    self.confirm_running(booking, job, attempt, protected=bool(silent) or job is None)
                return booking is not None
        if not (job and (claim := record.claim)):
            return False
        booking = self._booked(job_id, claim.placements, "claimed") or self._booking(
            job_id, record, job.terms.request, claim.placements, "claimed"
        )
        if booking:
            booking.queued = self.queued(job_id, job, record)
            booking.was_held, booking.yields_to = claim.was_held, claim.yields_to
            self.state.confirm(booking, "claimed", claim.serial, claim.displacing)
        return booking is not None

    def confirm_running(
        self, booking: Booking, job: Job | None, attempt: JobAttempt, *, protected: bool
    ) -> None:
        interval = inf
        if job and job.terms.checkpoint_every:
            interval = self.checkpoints.interval(job, [each.node for each in booking.placements()])
        booking.epoch = attempt.epoch
        booking.was_held, booking.yields_to = attempt.was_held, attempt.yields_to
        # A mark from before the timeout was raised counts for nothing, in a plan too.
        is_idle = booking.account.idle_timeout <= attempt.idle_for and booking.job.terms.preemptible
        self.state.confirm(
            booking, "running", attempt.serial, protected, attempt.started_at, interval, is_idle
        )

    def _booked(
        self, job_id: str, placements: tuple[Placement, ...], state: Literal["running", "claimed"]
    ) -> Booking | None:
        """The job's booking, if it can go on as this. Any other is released."""
        if booking := self.state.bookings.get(job_id):
            if booking.placements() == placements and (state == "running" or booking.state != "running"):
                return booking
            self.state.release(booking)
        return None

    def _booking(
        self,
        job_id: str,
        record: JobRecord,
        request: Request,
        placements: tuple[Placement, ...],
        state: Literal["running", "claimed", "stopping"],
    ) -> Booking | None:
        """None where none of its nodes is ours any more."""
        nodes = self.state.nodes.by_name
        replicas = [
            ReplicaPlacement(node, node.type.allocation_at(request, placement))
            for placement in placements
            if (node := nodes.get(placement.node)) and node.group is not None
        ]
        if not replicas:
            return None
        if (job := self.jobs.get(job_id)) is None:
            project, _, name = job_id.partition("/")
            job = Job(project, name, Terms(request), Launch(()), record.run_hash)
        account = self.state.accounts.by_project[job.project][replicas[0].node.group or ""]
        return Booking(job_id, job, account, replicas, state, 0)
