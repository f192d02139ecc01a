"""Plays a copy of a cluster forward with no new arrivals, and notes when each waiting job starts.

Nodes behave as in a forecast, and a job ends well once its run time has passed. The work is bounded by a count of
steps, starts and endings, never by a clock, so the same input gives the same result. Two things stretch it: after the
first instants, endings that are close together happen at once; and time in which only recurring jobs come and go is
skipped, as in an outage.
"""

from collections import Counter
from collections.abc import Callable, Collection
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from reconciler.model import events as e
from reconciler.model.calendar import Calendar
from reconciler.model.desired import DesiredState
from reconciler.model.jobs import Job
from reconciler.model.observed import Observed
from reconciler.model.records import JobAttempt
from reconciler.planning import queries
from reconciler.planning.jobs.endings import may_retry
from reconciler.planning.options import StepOptions
from reconciler.planning.predict import end_attempt, predict
from reconciler.planning.step import advance
from reconciler.planning.world import World

RunTime = Callable[[Job, float], float]
"""How much longer a job runs once it has run for so long. Infinite: until its timeout."""

_EXACT_PART = 0.3  # of the work; until then, everything happens on time
_LATENESS = 0.04  # after that, an ending may be put off by this part of the time that led up to it
_CLASSES_A_START = (
    15  # a step costs as much as one start, and one more for every so many unlike jobs that wait
)
_HORIZON = 10 * 365 * 86400.0  # nothing is said of what comes later
_IDLE_INSTANTS = 30  # in which only recurring jobs start and end, before time is first skipped
_IDLE_INSTANTS_AGAIN = 4
_MOST_IDLE_INSTANTS = 100  # after so many, the planner's own timers are taken to recur as well


def remaining_of(job: Job, run_time: RunTime, elapsed: float) -> float:
    """Until it gives up its room for good."""
    return inf if job.restart == "always" else run_time(job, elapsed)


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
    records.counters = replace(records.counters, jobs_since_mix=0, oldest_removal=None)
    nodes = {
        name: replace(
            report,
            replicas=tuple(
                replace(each, starting=False, began_at=world.now) if each.starting else each
                for each in report.replicas
            ),
        )
        for name, report in observed.nodes.items()
    }
    desired = replace(world.desired, jobs=jobs, content_hash=world.content_hash)
    return desired, replace(observed, nodes=nodes, paused="")


class _Moment(NamedTuple):
    """Something that is to happen to a job."""

    at: float
    job: str
    serial: int  # of the attempt that it is for; 0 while the job has none
    is_ending: bool
    at_latest: float


class _Future(World):
    """Tells a playback of each alarm, so that it can pass over those that no longer matter."""

    def __init__(self, desired: DesiredState, observed: Observed, now: float, calendar: Calendar) -> None:
        self.moments: list[_Moment] = []
        super().__init__(desired, observed, now, calendar)

    def attempt(self, job_id: str) -> JobAttempt | None:
        record = self.records.jobs.get(job_id)
        return record.attempt if record else None

    def began_at(self, attempt: JobAttempt) -> float:
        """When its last command began, which is what a timeout counts from."""
        nodes = [
            (each.node, rank) for rank, each in enumerate(attempt.placements) if each.node in self.reports
        ]
        statuses = (self.replica(node, attempt.serial, rank) for node, rank in nodes)
        return max([attempt.started_at, *(each.began_at or 0 for each in statuses if each)])

    def set_alarm(self, job_id: str, at: float) -> None:
        super().set_alarm(job_id, at)
        self.expect(job_id, at, is_ending=False)

    def expect(self, job_id: str, at: float, *, is_ending: bool) -> None:
        attempt = self.attempt(job_id)
        serial, lateness = (attempt.serial, _LATENESS * (at - self.now)) if attempt else (0, 0)
        heappush(self.moments, _Moment(at, job_id, serial, is_ending, at + lateness))

    def take_moments(self, until: float) -> list[_Moment]:
        taken = []
        while self.moments and self.moments[0].at <= until:
            taken.append(heappop(self.moments))
        return list(filter(self.still_matters, taken))

    def still_matters(self, moment: _Moment) -> bool:
        attempt = self.attempt(moment.job)
        return not moment.serial or (attempt is not None and attempt.serial == moment.serial)


class Played(NamedTuple):
    starts: dict[str, float]
    cut_off: World | None  # as it was when the work ran out; None where the other jobs never start


class Playback:
    """One future of a cluster."""

    def __init__(
        self,
        desired: DesiredState,
        observed: Observed,
        calendar: Calendar,
        run_time: RunTime | None,
    ) -> None:
        """With no `run_time`, jobs take as long as they may: their timeouts, grace periods and retries."""
        self._world = _Future(desired, observed, observed.at, calendar)
        self._run_time = run_time
        self._options = StepOptions(retry_up_to=observed.records.counters.serial)
        self._starts: dict[str, float] = {}
        self._runs = Counter[str]()  # of the jobs with `cron`, and of services
        self._outlasting: set[str] = set()  # jobs that have run for longer than their like, and may restart
        self._work = self._idle_instants = 0

    def play(self, wanted: Collection[str], most_work: int, pause: Callable[[], None]) -> Played:
        """Until these jobs have started. `pause` is called between steps."""
        world, patience = self._world, _IDLE_INSTANTS
        horizon, self._waiting = world.now + _HORIZON, set(wanted)
        predict(world, lingering={job_id for job_id in world.records.jobs if self._lingers(job_id)})
        for job_id in world.records.jobs:
            self._expect_end(job_id)
        while True:
            self._settle(pause)
            self._idle_instants += 1
            if self._idle_instants > patience:
                at, patience = self._next_news(), _IDLE_INSTANTS_AGAIN
            else:
                is_bound = self._run_time is None  # a change of order could break it
                at = self._next_instant(is_exact=is_bound or self._work < _EXACT_PART * most_work)
            if not self._waiting or at > horizon:
                return Played(self._starts, None)
            due = world.take_moments(until=at)
            if self._work + len(due) >= most_work:
                return Played(self._starts, world)
            world.heard_at = max(at, world.now)
            world.advance_to(world.heard_at)
            for job_id in dict.fromkeys(each.job for each in due if each.is_ending):
                self._end(job_id)

    def _next_instant(self, *, is_exact: bool) -> float:
        """The last of the moments that can be taken together."""
        world, taken = self._world, []
        limit = world.wake_at
        while world.moments and world.moments[0].at <= limit:
            if world.still_matters(moment := heappop(world.moments)):
                taken.append(moment)
                limit = min(limit, moment.at if is_exact else moment.at_latest)
        for moment in taken:
            heappush(world.moments, moment)
        return taken[-1].at if taken else world.wake_at

    def _next_news(self) -> float:
        world = self._world
        times = (each.at for each in world.moments if self._runs[each.job] < 2 and world.still_matters(each))
        timer = world.wake_at if self._idle_instants < _MOST_IDLE_INSTANTS else inf
        return min(timer, min(times, default=inf))

    def _expect_end(self, job_id: str) -> None:
        world = self._world
        job, attempt = world.jobs.get(job_id), world.attempt(job_id)
        if not (job and attempt) or attempt.stop:
            return
        began = world.began_at(attempt)
        if self._run_time is None:
            at = job.latest_end(began)
        else:
            at = inf if job.terms.timeout is None else began + job.terms.timeout
            if job.restart != "always" and job_id not in self._outlasting:
                elapsed = max(world.now - began, 0)
                remaining = self._run_time(job, elapsed)
                if elapsed and not job.cron and remaining >= (job.terms.timeout or inf) - elapsed:
                    self._outlasting.add(job_id)
                at = min(at, world.now + remaining)
        if at < inf:
            world.expect(job_id, max(at, world.now), is_ending=True)

    def _end(self, job_id: str) -> None:
        """One that reaches its timeout on its last try succeeds just in time, so that its children get a start."""
        job, record = self._world.jobs.get(job_id), self._world.records.jobs[job_id]
        is_stopped = record.attempt is not None and record.attempt.stop not in (None, "timeout")
        times_out = not (is_stopped or self._run_time) and job is not None and may_retry(job, record)
        end_attempt(self._world, job_id, interrupted=is_stopped or times_out, timed_out=times_out)

    def _settle(self, pause: Callable[[], None]) -> None:
        world = self._world
        while True:
            pause()
            self._work += 1 + queries.unlike_queued_jobs(world) // _CLASSES_A_START
            if not (events := advance(world, self._options)[0]):
                return
            for event in events:
                if isinstance(event, e.Started):
                    self._started(event.job)
                elif isinstance(event, e.Ended):
                    self._ended(event.job)
            stopped = (each.job for each in events if isinstance(each, e.StopOrdered))
            predict(world, events, lingering=set(filter(self._lingers, stopped)))

    def _started(self, job_id: str) -> None:
        job = self._world.jobs[job_id]
        self._work += 1
        self._starts.setdefault(job_id, self._world.now)
        self._waiting.discard(job_id)
        self._expect_end(job_id)
        if job.cron or job.restart == "always":
            self._runs[job_id] += 1
        if self._runs[job_id] < 2:
            self._idle_instants = 0

    def _ended(self, job_id: str) -> None:
        self._work += 1
        if self._runs[job_id] < 2:
            self._idle_instants = 0

    def _lingers(self, job_id: str) -> bool:
        """Whether it is stopping, and takes its time. Its end is then expected."""
        world, attempt = self._world, self._world.attempt(job_id)
        if self._run_time or not (attempt and attempt.stop):
            return False
        world.expect(job_id, max(attempt.stopped_at + attempt.grace_period, world.now), is_ending=True)
        return True
