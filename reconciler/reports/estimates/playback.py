"""Plays a copy of a cluster forward with no new arrivals, and notes when each waiting job starts.

Nodes behave as in a forecast, and a job ends well once its run time has passed. The work is bounded by a number of
starts and endings, never by a clock, so the same input gives the same result.
"""

from collections.abc import Callable, Collection
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from reconciler.model import events as e
from reconciler.model.desired import DesiredState
from reconciler.model.jobs import Job
from reconciler.model.observed import Observed
from reconciler.planning.options import StepOptions
from reconciler.planning.predict import end_attempt, predict
from reconciler.planning.step import advance
from reconciler.planning.world import World

RunTime = Callable[[Job, float], float]
"""How much longer a job runs once it has run for so long. Infinite: until it is stopped."""

_EXACT_INSTANTS = 200
_COARSE_STEP = 0.02  # after those, what is this close together, as a part of the time played, happens at once
_IDLE_INSTANTS = 300  # in which only recurring jobs start and end; after so many, nothing else ever will


def unfinished_part(world: World) -> tuple[DesiredState, Observed]:
    """A cluster with the same future, and without its history. Every job in it counts as the repo's."""
    observed, parents = world.observed(), world.parents.names()
    records = observed.records
    jobs = {
        job_id: job
        for job_id, job in world.jobs.items()
        if not ((record := records.jobs.get(job_id)) and record.is_over and record.run_hash == job.run_hash)
        or job_id in parents
        or job.matrix in parents
    }
    records.jobs = {job_id: each for job_id, each in records.jobs.items() if job_id in jobs or each.attempt}
    records.removed_jobs, records.submissions = {}, {}
    nodes = {
        name: replace(report, replicas=tuple(replace(each, starting=False) for each in report.replicas))
        for name, report in observed.nodes.items()
    }
    desired = replace(world.desired, jobs=jobs, content_hash=world.content_hash)
    return desired, replace(observed, nodes=nodes, paused="")


class Played(NamedTuple):
    starts: dict[str, float]
    cut_off: World | None  # as it was when the work ran out; None where the other jobs never start


class Playback:
    """One future of a cluster. It changes the world that it is given."""

    def __init__(self, world: World, run_time: RunTime, *, stops_take_grace: bool = False) -> None:
        """With `stops_take_grace`, a job that is told to stop uses its whole `gracePeriod`."""
        self._world, self._run_time, self._stops_take_grace = world, run_time, stops_take_grace
        self._options = StepOptions(retry_up_to=world.records.counters.serial)
        self._endings: list[tuple[float, str, int]] = []  # with the attempt's serial
        self._starts: dict[str, float] = {}
        self._work = self._idle_instants = 0

    def play(self, wanted: Collection[str], most_work: int, pause: Callable[[], None]) -> Played:
        """Until these jobs have started. `pause` is called between steps."""
        world, began, instants = self._world, self._world.now, 0
        self._waiting = set(wanted)
        predict(world)
        for job_id in world.records.jobs:
            self._expect_end(job_id)
        while True:
            self._settle(pause)
            at = min(self._endings[0][0] if self._endings else inf, world.next_wake())
            if not self._waiting or at == inf or self._idle_instants > _IDLE_INSTANTS:
                return Played(self._starts, None)
            if self._work >= most_work:
                return Played(self._starts, world)
            instants, self._idle_instants = instants + 1, self._idle_instants + 1
            gap = _COARSE_STEP * (world.now - began) if instants > _EXACT_INSTANTS else 0
            world.advance_to(max(at, world.now + gap))
            self._end_due_jobs()

    def _expect_end(self, job_id: str) -> None:
        world = self._world
        job, attempt = world.jobs.get(job_id), world.records.jobs[job_id].attempt
        if job and attempt and not attempt.stop and job.restart != "always":
            remaining = self._run_time(job, max(world.now - attempt.started_at, 0))
            if remaining < inf:
                heappush(self._endings, (world.now + remaining, job_id, attempt.serial))

    def _end_due_jobs(self) -> None:
        world = self._world
        while self._endings and self._endings[0][0] <= world.now:
            _, job_id, serial = heappop(self._endings)
            record = world.records.jobs.get(job_id)
            if record and record.attempt and record.attempt.serial == serial:
                end_attempt(world, job_id, interrupted=record.attempt.stop not in (None, "timeout"))

    def _settle(self, pause: Callable[[], None]) -> None:
        world = self._world
        while events := advance(world, self._options)[0]:
            for event in events:
                if isinstance(event, e.Started):
                    self._started(event.job)
                elif isinstance(event, e.Ended):
                    self._ended(event)
            predict(world, [each for each in events if not self._takes_its_grace(each)])
            pause()

    def _started(self, job_id: str) -> None:
        self._work += 1
        self._starts.setdefault(job_id, self._world.now)
        self._waiting.discard(job_id)
        self._expect_end(job_id)

    def _ended(self, event: e.Ended) -> None:
        self._work += 1
        if event.then == "finish" and not ((job := self._world.jobs.get(event.job)) and job.cron):
            self._idle_instants = 0

    def _takes_its_grace(self, event: e.Event) -> bool:
        if not (self._stops_take_grace and isinstance(event, e.StopOrdered)):
            return False
        if attempt := self._world.records.jobs[event.job].attempt:
            heappush(self._endings, (self._world.now + attempt.grace_period, event.job, attempt.serial))
        return True
