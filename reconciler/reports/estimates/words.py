"""Start estimates in words, which read on from "Expected start:". Where there is none, they say why."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from math import ceil

from reconciler.model.jobs import Job
from reconciler.model.plan import StartEstimate
from reconciler.planning.blockers import Blockers
from reconciler.planning.jobs.placeholders import is_placeholder
from reconciler.planning.world import World
from reconciler.reports.deferral_reasons import has_failed, unmet_parents

NOW = "now"
SOON = "within a minute"
NOT_READY = "still being worked out"
ASK_EXPLAIN = "not worked out for a list in so large a cluster; ask `reconciler explain JOB`"
TOO_LARGE = "not worked out in so large a cluster"
_NEEDS_A_CHANGE = "not until the job or the cluster changes"
_NOTHING_TO_GO_ON = "unknown, with nothing to go on; a `timeout` on the jobs ahead of it would help"

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_SCALES = (  # the length up to which each is used, its unit, and its step in that unit
    (15 * _MINUTE, _MINUTE, "minute", 1),
    (55 * _MINUTE, _MINUTE, "minute", 5),
    (10 * _HOUR, _HOUR, "hour", 0.5),
    (2 * _DAY, _HOUR, "hour", 1),
    (10 * _DAY, _DAY, "day", 0.5),
)
_SLACK = _MINUTE  # so that a grace period doesn't turn a bound of 3 hours into 3.5


def _rough(seconds: float, rounded: Callable[[float], int] = round) -> str:
    _, unit, name, step = next((each for each in _SCALES if seconds <= each[0]), (0, _DAY, "day", 1))
    count = rounded(seconds / unit / step) * step
    return f"{count:,g} {name}{'s' * (count != 1)}"


def describe_wait(seconds: float) -> str:
    return NOW if seconds <= 0 else SOON if seconds <= _MINUTE else f"in about {_rough(seconds)}"


def describe_range(earliest: float | None, likely: float, latest: float | None, now: float) -> str:
    usual = describe_wait(max(likely - now, 1))
    if latest is None:
        return f"{usual}, but perhaps later"
    if latest - now <= _MINUTE or earliest == latest:
        return usual
    bound = latest - now
    most = _rough(bound - _SLACK if bound > _HOUR / 2 else bound, ceil)
    return f"{usual} at the latest" if usual == f"in about {most}" else f"{usual}; by {most} at the latest"


class EstimateWords:
    """For the pending jobs of a world that has just stepped."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._blockers = Blockers(world)
        self._obstacles: dict[str, str] = {}  # by the id of a child, or of its matrix

    def of(self, job: Job, start: StartEstimate) -> str:
        if start.likely is not None:
            return describe_range(start.earliest, start.likely, start.latest, self._world.now)
        if job.after and (obstacle := self._obstacle(job)):
            return obstacle
        if start.earliest is None or self._is_stuck(job):
            return _NEEDS_A_CHANGE
        return _NOTHING_TO_GO_ON if self._without_timeouts - {job.id} else _NEEDS_A_CHANGE

    def _is_stuck(self, job: Job) -> bool:
        """Whether it would wait even if every other job ended."""
        record = self._world.records.jobs[job.id]
        if job.suspend or (record.stopped_idle and not job.cron) or is_placeholder(job.launch.command):
            return True
        if record.is_deferred or record.attempt or record.outcome or record.claim or record.not_before:
            return False
        blocker = self._blockers.of(job.id, job, record)
        if blocker.limit:
            return not blocker.limit.used
        return blocker.cause == "nodes" and not blocker.reserved_for

    def _obstacle(self, job: Job) -> str:
        if (name := job.matrix or job.id) not in self._obstacles:
            self._obstacles[name] = next(self._obstacles_above(job), "")
        return self._obstacles[name]

    def _obstacles_above(self, job: Job) -> Iterator[str]:
        """The parents, and theirs, that need somebody's help."""
        world, children, seen = self._world, [job], set()
        while children:
            record = world.records.jobs.get((child := children.pop()).id)
            for parent in unmet_parents(child, record) if record and record.awaits_parents else ():
                found = world.jobs.get(parent.job) or self._matrices.get(parent.job)
                if found is None:
                    yield _NEEDS_A_CHANGE
                elif has_failed(world, parent) and not found.cron:
                    yield f"not until {parent.job} has run again and succeeded"
                elif found.id in world.records.jobs and self._is_stuck(found):
                    yield f"not until {parent.job} can start"
                elif (known := self._obstacles.get(found.matrix or found.id)) is not None:
                    yield from filter(None, [known])
                elif parent.job not in seen:
                    seen.add(parent.job)
                    children.append(found)

    @cached_property
    def _matrices(self) -> dict[str, Job]:
        """One job of each."""
        return {job.matrix: job for job in self._world.jobs.values() if job.matrix}

    @cached_property
    def _without_timeouts(self) -> set[str]:
        """Two of the unfinished jobs that could have one, so that one is another job. A service isn't meant to end."""
        records = self._world.records.jobs
        found = (
            job_id
            for job_id, job in self._world.jobs.items()
            if job.terms.timeout is None and job.restart != "always"
            if job_id in records and not records[job_id].is_over
        )
        return set(islice(found, 2))
