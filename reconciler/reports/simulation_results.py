"""The results of a simulation: what became of each job, summed by project."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil

from msgspec.structs import replace

from reconciler.model.events import Started, StopOrdered
from reconciler.model.jobs import project_of
from reconciler.model.names import natural_key
from reconciler.model.records import Placement
from reconciler.model.simulation import PlayedJob, PlayedProject, PlayedState
from reconciler.model.workload import Arrival


def displaces(stop: StopOrdered) -> bool:
    """Whether the job has to make way, for another job or for its node's transition."""
    return bool(stop.claimant) or stop.reason in ("drain", "taint")


@dataclass(slots=True)
class JobResult:
    """What has become of one job so far, or of one run of a job with `cron`."""

    arrival: Arrival
    run: int = 0
    awaits_parents: bool = False
    _eligible: float | None = None
    _attempts: int = 0
    start: float | None = None
    due: float | None = None  # when its duration will be over
    _outcome: PlayedState | None = None
    _end: float | None = None
    _last: Started | None = None
    _running_since: float | None = None
    _displaced: int = 0
    _used: float = 0.0  # GPU-seconds, in attempts that have ended
    _lost: float = 0.0
    _saved: float = 0.0  # seconds of its duration that a checkpoint has
    _displaced_work: float = 0.0  # the GPU-seconds in that checkpoint that displaced attempts did

    @property
    def is_service(self) -> bool:
        return self.arrival.job.restart == "always"

    @property
    def remaining(self) -> float | None:
        """Of its duration, for an attempt that starts now."""
        return None if self.arrival.duration is None else max(self.arrival.duration - self._saved, 0.0)

    def next_run(self, now: float) -> "JobResult":
        return JobResult(replace(self.arrival, at=now), self.run + 1)

    def check_parents(self, now: float, *, are_unmet: bool) -> None:
        if self.start is None:
            self._eligible = now if self.awaits_parents and not are_unmet else self._eligible
            self.awaits_parents = are_unmet

    def begin_attempt(self, event: Started, now: float, folders_follow: bool) -> None:
        if (
            self._saved
            and self._last
            and not (folders_follow or self.arrival.job.launch.has_outside_storage)
            and ([each.node for each in event.placements] != [each.node for each in self._last.placements])
        ):
            self._lose_checkpoint()
        self.start = now if self.start is None else self.start
        self._last, self._running_since = event, now
        self._attempts += 1

    def end_attempt(self, now: float) -> None:
        self._used += self._used_by_attempt(now)
        self._running_since = None

    def stop(self, event: StopOrdered, now: float) -> None:
        assert self._last and self._running_since is not None
        ran, every = now - self._running_since, event.checkpoint_every
        saved = ran // every * every if every else 0.0
        self._saved += saved
        if displaces(event):
            self._displaced += 1
            self._lost += self._last.gpus * (ran - saved)
            self._displaced_work += self._last.gpus * saved

    def _lose_checkpoint(self) -> None:
        self._lost += self._displaced_work
        self._saved = self._displaced_work = 0.0

    def finish(self, outcome: PlayedState, now: float) -> None:
        self._outcome, self._end = outcome, now

    def drop(self) -> None:
        self._outcome = "dropped"

    def gpu_seconds(self, now: float) -> float:
        return self._used + self._used_by_attempt(now)

    def _used_by_attempt(self, now: float) -> float:
        if self._last is None or self._running_since is None:
            return 0.0
        return self._last.gpus * (now - self._running_since)

    def played(self, now: float, reason: str) -> PlayedJob:
        job = self.arrival.job
        idle: PlayedState = "suspended" if job.suspend else "pending"
        placements: tuple[Placement, ...] = self._last.placements if self._last else ()
        return PlayedJob(
            job=job.id,
            state=self._outcome or (idle if self._running_since is None else "running"),
            arrival=self.arrival.at,
            start=self.start,
            end=self._end,
            attempts=self._attempts,
            displaced=self._displaced,
            gpu_hours=round(self.gpu_seconds(now) / 3600, 6),
            lost_gpu_hours=round(self._lost / 3600, 6),
            placements=placements,
            reason="" if self._outcome else reason,
            owner=job.owner,
            run=self.run,
            eligible=self._eligible,
        )


def by_project(jobs: Iterable[PlayedJob]) -> tuple[PlayedProject, ...]:
    grouped: defaultdict[str, list[PlayedJob]] = defaultdict(list)
    for job in jobs:
        grouped[project_of(job.job)].append(job)
    return tuple(_summed(name, grouped[name]) for name in sorted(grouped, key=natural_key))


def _summed(name: str, jobs: list[PlayedJob]) -> PlayedProject:
    waits = sorted(
        round(job.start - (job.eligible or job.arrival), 3) for job in jobs if job.start is not None
    )
    states = Counter(job.state for job in jobs)
    return PlayedProject(
        name=name,
        jobs=len(jobs),
        started=len(waits),
        succeeded=states["succeeded"],
        failed=states["failed"],
        dropped=states["dropped"],
        pending=states["pending"],
        mean_wait=round(sum(waits) / len(waits), 3) if waits else None,
        p95_wait=waits[ceil(len(waits) * 95 / 100) - 1] if waits else None,
        max_wait=waits[-1] if waits else None,
        displaced=sum(job.displaced for job in jobs),
        gpu_hours=round(sum(job.gpu_hours for job in jobs), 6),
        lost_gpu_hours=round(sum(job.lost_gpu_hours for job in jobs), 6),
    )
