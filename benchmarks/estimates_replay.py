"""Plays a trace through the planner, and keeps the cluster as it was when some of the jobs that waited arrived."""

import random
from collections import defaultdict, deque
from collections.abc import Sequence
from heapq import heappop, heappush
from math import inf
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.bench import expect
from benchmarks.philly import TraceJob
from reconciler.calendars import CALENDAR
from reconciler.model import events as e
from reconciler.model.desired import DesiredState
from reconciler.model.jobs import Job, Launch, Request, Terms
from reconciler.model.observed import Observed, Target
from reconciler.model.records import Records
from reconciler.planning.options import StepOptions
from reconciler.planning.predict import end_attempt, predict, with_simulated_nodes
from reconciler.planning.step import advance
from reconciler.planning.world import World

RECENT_WAITS = 20


class Question(NamedTuple):
    """A job that has just arrived and has to wait, with all that is known by then."""

    job: str
    desired: DesiredState
    observed: Observed
    recent_wait: float  # the mean, of its project's last jobs to start
    recent_wait_if_any: float  # the same, of those that had to wait


def as_job(job: TraceJob) -> Job:
    """Neither its name nor anything else says how long it runs."""
    terms = Terms(Request(job.gpus), job.replicas)
    return Job(job.team, f"j{job.number}", terms, Launch(("true",)), "run")


class Replay:
    """As in `simulate`, a job that is displaced exits at once, and later runs from its beginning."""

    def __init__(self, desired: DesiredState, jobs: Sequence[TraceJob], most_questions: int) -> None:
        empty = Observed(Target(desired.cluster.name, "local", ""), 0.0, {}, Records())
        self._world = World(desired, with_simulated_nodes(empty, desired), 0.0, CALENDAR)
        self._most_questions, self._chance = most_questions, random.Random(1)
        self._endings: list[tuple[float, str, int]] = []
        self._waits: defaultdict[str, list[float]] = defaultdict(list)  # by project, in order of starting
        self.jobs = {as_job(each).id: each for each in jobs}
        self.starts: dict[str, float] = {}
        self.questions: list[Question] = []  # an even sample of the jobs that waited
        self.waited = 0

    def play(self) -> None:
        world, arrivals, endings = self._world, deque(self.jobs.values()), self._endings
        self._settle()
        while len(self.starts) < len(self.jobs):
            now = min(arrivals[0].arrival if arrivals else inf, endings[0][0] if endings else inf)
            if (now := min(now, world.next_wake())) == inf:
                break
            world.advance_to(now)
            while endings and endings[0][0] <= now:
                _, job_id, serial = heappop(endings)
                if (attempt := world.records.jobs[job_id].attempt) and attempt.serial == serial:
                    end_attempt(world, job_id, interrupted=False)
            new = []
            while arrivals and arrivals[0].arrival <= now:
                new.append(as_job(arrivals.popleft()))
            if new:
                world.change_jobs(new, (), f"commit at {now}")
            self._settle()
            for job in new:
                if job.id not in self.starts:
                    self._sample(job)
        expect("jobs that started", len(self.starts), len(self.jobs))

    def _settle(self) -> None:
        world = self._world
        while events := advance(world, StepOptions())[0]:
            for event in events:
                if isinstance(event, e.Started) and (attempt := world.records.jobs[event.job].attempt):
                    job = self.jobs[event.job]
                    heappush(self._endings, (world.now + job.duration, event.job, attempt.serial))
                    if event.job not in self.starts:
                        self.starts[event.job] = world.now
                        self._waits[job.team].append(world.now - job.arrival)
            predict(world, events)

    def _sample(self, job: Job) -> None:
        """Reservoir sampling."""
        self.waited += 1
        if len(self.questions) < self._most_questions:
            self.questions.append(self._question(job))
        elif (at := self._chance.randrange(self.waited)) < self._most_questions:
            self.questions[at] = self._question(job)

    def _question(self, job: Job) -> Question:
        world, waits = self._world, self._waits[job.project]
        desired = replace(world.desired, jobs=dict(world.jobs), content_hash=world.content_hash)
        means = (fmean(each[-RECENT_WAITS:] or [0]) for each in (waits, list(filter(None, waits))))
        return Question(job.id, desired, world.observed(), *means)
