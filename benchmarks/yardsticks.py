"""Three plain policies to measure the scheduler against. They share no code with it.

    fixed    a team never uses more than its quota, except for one job that alone is larger
    greedy   anyone takes what is free and keeps it: no guarantee, so no work is lost
    borrow   quota is guaranteed by displacing the borrowed jobs that lose least; beyond quota a job displaces only
             where that loses at most a GPU-hour, or its team has gone a day with a quota's worth less than another

Teams have equal quotas. No policy is told how long a job will run, and a displaced job starts again from nothing.
"""

import bisect
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

from benchmarks.bench import expect
from benchmarks.clusters import GPUS_A_NODE
from benchmarks.philly import TraceJob, equal_quotas

POLICIES = ("fixed", "greedy", "borrow")
LARGE = 8  # GPUs
LITTLE_WORK = 3600  # GPU-seconds
PATIENCE = 86400  # seconds
ENDS, ARRIVES = 0, 1  # in this order, within an instant


class SharingFigures(NamedTuple):
    """Delay is a job's time from arrival to its end, less its own duration."""

    delay: int  # the mean, in seconds
    large_delay: int  # the same, of the large jobs; 0 if there is none
    lost: float  # the percentage of all GPU time that was in displaced attempts


def figures(jobs: Sequence[TraceJob], ends: Sequence[float], lost_gpu_seconds: float) -> SharingFigures:
    delays = [end - job.arrival - job.duration for job, end in zip(jobs, ends, strict=True)]
    large = [delay for job, delay in zip(jobs, delays, strict=True) if job.size >= LARGE]
    spent = lost_gpu_seconds + sum(job.size * job.duration for job in jobs)
    return SharingFigures(
        round(mean(delays)), round(mean(large or [0])), round(100 * lost_gpu_seconds / spent, 2)
    )


class YardstickAttempt(NamedTuple):
    start: int
    nodes: list[int]  # one for each replica


class YardstickHold(NamedTuple):
    job: TraceJob
    nodes: list[int]


class Clearing(NamedTuple):
    """A way to make room for one replica. The least of them is the best."""

    work: int
    node: int
    victims: list[TraceJob]


class Yardstick:
    """One replay of the jobs under one policy."""

    def __init__(self, jobs: Sequence[TraceJob], nodes: int, policy: str) -> None:
        quotas = equal_quotas(jobs, nodes)
        self.jobs, self.policy = jobs, policy
        (self.quota,) = set(quotas.values())
        self.now = self.lost = 0
        self.events = [(job.arrival, ARRIVES, job) for job in jobs]  # a heap, as they are in order
        self.used = dict.fromkeys(quotas, 0)
        self.free = [GPUS_A_NODE] * nodes
        self.on: list[list[TraceJob]] = [[] for _ in range(nodes)]
        self.queues: dict[tuple[str, int], list[TraceJob]] = defaultdict(
            list
        )  # by team and size, oldest first
        self.running: dict[TraceJob, YardstickAttempt] = {}
        self.ends: dict[TraceJob, int] = {}
        self.holds: dict[str, YardstickHold] = {}  # by team
        self.behind_since: dict[str, int] = {}

    def run(self) -> SharingFigures:
        while self.events:
            self.now = self.events[0][0]
            while self.events and self.events[0][0] == self.now:
                _, kind, job = heapq.heappop(self.events)
                if kind == ARRIVES:
                    self.enqueue(job)
                elif job in self.running and self.running[job].start + job.duration == self.now:
                    self.release(job)
                    self.ends[job] = self.now
            self.schedule()
            self.note_who_is_behind()
        expect(f"jobs that end under `{self.policy}`", len(self.ends), len(self.jobs))
        return figures(self.jobs, [self.ends[job] for job in self.jobs], self.lost)

    def enqueue(self, job: TraceJob) -> None:
        bisect.insort(self.queues[job.team, job.size], job)

    def begin(self, job: TraceJob, nodes: list[int]) -> None:
        self.queues[job.team, job.size].remove(job)
        self.used[job.team] += job.size
        self.running[job] = YardstickAttempt(self.now, nodes)
        for node in nodes:
            self.free[node] -= job.gpus
            self.on[node].append(job)
        if job.team in self.holds and self.holds[job.team].job is job:
            del self.holds[job.team]
        heapq.heappush(self.events, (self.now + job.duration, ENDS, job))

    def release(self, job: TraceJob) -> None:
        self.used[job.team] -= job.size
        for node in self.running.pop(job).nodes:
            self.free[node] += job.gpus
            self.on[node].remove(job)

    def work(self, job: TraceJob) -> int:
        return (self.now - self.running[job].start) * job.size

    def note_who_is_behind(self) -> None:
        most = max(self.used.values())
        waiting = {team for (team, _), queue in self.queues.items() if queue}
        behind = (team for team in waiting if self.used[team] + self.quota <= most)
        self.behind_since = {team: self.behind_since.get(team, self.now) for team in behind}

    def schedule(self) -> None:
        """Each team offers its oldest job of a size that hasn't failed, and the team that would use least goes."""
        failed: set[tuple[str, int]] = set()
        while offers := self.oldest_jobs(but=failed):
            job = min(offers, key=lambda job: (self.used[job.team] + job.size, job.number))
            if nodes := self.room_for(job):
                self.begin(job, nodes)
            else:
                failed.add((job.team, job.size))
                self.hold(job)

    def oldest_jobs(self, but: set[tuple[str, int]]) -> list[TraceJob]:
        oldest: dict[str, TraceJob] = {}
        for (team, size), queue in self.queues.items():
            if queue and (team, size) not in but:
                oldest[team] = min(queue[0], oldest.get(team, queue[0]))
        return list(oldest.values())

    def room_for(self, job: TraceJob) -> list[int] | None:
        within = self.used[job.team] + job.size <= self.quota
        if self.policy == "fixed" and not within and self.used[job.team]:
            return None
        return self.best_fit(job, within) or (self.reclaim(job, within) if self.policy == "borrow" else None)

    def held(self, but: TraceJob | None = None) -> set[int]:
        return {node for hold in self.holds.values() if hold.job is not but for node in hold.nodes}

    def hold(self, job: TraceJob) -> None:
        """A job of several GPUs, of a team that uses about least, has the emptiest nodes kept from borrowers."""
        uses_least = self.used[job.team] <= min(self.used.values()) + self.quota // 4
        if job.size > 1 and uses_least and job.team not in self.holds:
            others = set(range(len(self.free))) - self.held()
            emptiest = sorted(others, key=lambda node: (-self.free[node], node))
            self.holds[job.team] = YardstickHold(job, emptiest[: math.ceil(job.size / GPUS_A_NODE)])

    def best_fit(self, job: TraceJob, within: bool) -> list[int] | None:
        held, gpus = self.held(but=job), job.gpus
        tightest = sorted(
            (node in held, free, node)
            for node, free in enumerate(self.free)
            if free >= gpus and (within or node not in held)
        )
        nodes = [node for _, free, node in tightest for _ in range(free // gpus)][: job.replicas]
        return nodes if len(nodes) == job.replicas else None

    def reclaim(self, job: TraceJob, within: bool) -> list[int] | None:
        """Clears the cheapest node for each replica in turn."""
        floor = max(self.quota, self.used[job.team] + job.size)
        if max(self.used.values()) <= floor:
            return None
        used, free = dict(self.used), list(self.free)
        victims: list[TraceJob] = []
        nodes: list[int] = []

        def clearing(node: int) -> Clearing | None:
            lacking, chosen = job.gpus - free[node], []
            taken: Counter[str] = Counter()
            for each in sorted(dict.fromkeys(self.on[node]), key=self.work):
                has, attempt = used[each.team] - taken[each.team], self.running[each]
                can_spare = has > floor if within else has - each.size >= floor
                if lacking > 0 and can_spare and attempt.start < self.now and each not in victims:
                    chosen.append(each)
                    taken[each.team] += each.size
                    lacking -= each.gpus * attempt.nodes.count(node)
            return None if lacking > 0 else Clearing(sum(map(self.work, chosen)), node, chosen)

        for _ in range(job.replicas):
            cheapest = min(filter(None, map(clearing, range(len(free)))), default=None)
            if cheapest is None:
                return None
            for each in cheapest.victims:
                victims.append(each)
                used[each.team] -= each.size
                for node in self.running[each].nodes:
                    free[node] += each.gpus
            free[cheapest.node] -= job.gpus
            nodes.append(cheapest.node)
        work = sum(map(self.work, victims))
        is_overdue = self.now - self.behind_since.get(job.team, self.now) >= PATIENCE
        if not (within or work <= LITTLE_WORK or is_overdue):
            return None
        for each in victims:
            self.release(each)
            self.enqueue(each)
        self.lost += work
        return nodes
