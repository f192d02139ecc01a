"""Whose turn it is.

Projects rank by the standing that they would have with their smallest waiting job, lowest first. Ties go to
the one that least recently started a job, then by name. Two projects are compared where their paths through the
departments part, and the groups compete as one.

Within a project and a priority, owners rank the same way: the one that uses the fewest GPUs of the group comes first,
and ties go to the one that least recently started a job there. Jobs with no GPU are reckoned apart, by their number,
so that a sweep of either kind can't starve a teammate's jobs of the other. The repo's jobs count as one owner's.
That order changes with every start, so the queue doesn't keep it: it is worked out for each turn, and only in a
project where a submitted job waits.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from heapq import heapify, heappop, heapreplace
from itertools import count
from math import inf, nextafter
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from reconciler.model.records import owner_key
from reconciler.scheduling.accounts import Account
from reconciler.scheduling.queue import JobClass, Order, QueuedJob

WITHIN_QUOTA = nextafter(0, 1)  # a standing below this is within quota
_standing = attrgetter("standing")


class Rank(Struct, order=True):
    standing: float
    last_start: int
    name: str
    group: str
    charge: int  # of its smallest waiting job, which the standing includes


class Ranking:
    """The projects that have jobs waiting, in the order of their turns."""

    def __init__(self, has_departments: bool) -> None:
        self._has_departments = has_departments
        self.of: dict[Account, Rank] = {}
        self.not_borrowing: set[Account] = set()  # those that use no more than their quota
        self._children: defaultdict[Account | None, tuple[list[Rank], list[Account]]] = defaultdict(
            lambda: ([], [])
        )

    def update(self, leaf: Account, charge: int | None) -> None:
        """`charge` is that of its smallest waiting job; None where it has none."""
        if charge is not None and leaf.used <= leaf.quota:
            self.not_borrowing.add(leaf)
        else:
            self.not_borrowing.discard(leaf)
        for account in reversed(leaf.path):
            ranks, siblings = self._children[account.parent if len(account.path) > 1 else None]
            if old := self.of.pop(account, None):
                at = 0 if ranks[0] is old else bisect_left(ranks, old)
                del ranks[at], siblings[at]
            if charge is not None:
                standing = account.standing(account.used + charge)
                rank = self.of[account] = Rank(
                    standing, account.last_start, account.name, account.group, charge
                )
                ranks.insert(at := bisect_left(ranks, rank), rank)
                siblings.insert(at, account)
            charge = ranks[0].charge if ranks else None  # a department goes by its first project's job

    def below(self, standing: float) -> list[Account]:
        """The projects that would stand lower than this. With departments, only all or none can be named."""
        if self._has_departments:
            return self.projects() if standing == inf else []
        ranks, projects = self._children[None]
        if not ranks or ranks[0].standing >= standing:
            return []
        return projects[: bisect_left(ranks, standing, key=_standing)]

    def within_quota(self) -> list[Account]:
        """The projects whose smallest waiting job is within their quota, or a department's."""
        if self._has_departments:
            return [each for each in self.projects() if each.quota_depth(self.of[each].charge) >= 0]
        return self.below(WITHIN_QUOTA)

    def projects(self, parent: Account | None = None) -> list[Account]:
        """Those that have jobs waiting, in order."""
        children = self._children[parent][1]
        if not self._has_departments:
            return children
        return [leaf for each in children for leaf in (self.projects(each) if each.children else [each])]


class Contender(NamedTuple):
    """One owner's jobs with GPUs, or its jobs with none."""

    owner: str
    has_gpus: bool

    @staticmethod
    def of(job_class: JobClass, account: Account) -> "Contender":
        return Contender(job_class.owner, job_class.charges[account] > 0)


class OwnerRanking:
    """The order of turns among the owners of each project."""

    def __init__(self, recorded_starts: Mapping[str, int], unit: int) -> None:
        """`recorded_starts` is the records' own `owner_starts`, which changes as events are applied."""
        self._recorded_starts = recorded_starts
        self._unit = unit
        self._drafted: dict[tuple[Account, Contender], int] = {}  # in the pass in progress
        # The repo's GPUs are what is left of the account's use, so a cluster with no owners counts nothing here.
        self._used: defaultdict[Account, Counter[Contender]] = defaultdict(Counter)
        self._owners_gpus: Counter[Account] = Counter()

    def count(self, account: Account, owner: str, charge: int, sign: int) -> None:
        """A job has booked room, or released it. It has an owner, or no GPU."""
        self._used[account][Contender(owner, charge > 0)] += sign * (charge or self._unit)
        self._owners_gpus[account] += sign * charge

    def note_draft(self, account: Account, contender: Contender, serial: int) -> None:
        self._drafted[account, contender] = serial

    def end_pass(self) -> None:
        self._drafted.clear()

    def rank(self, account: Account, contender: Contender) -> tuple[int, int]:
        """What it uses, and the serial of its latest start. The lowest has the next turn."""
        owner, has_gpus = contender
        is_the_rest = has_gpus and not owner
        used = account.used - self._owners_gpus[account] if is_the_rest else self._used[account][contender]
        # The repo's starts go unrecorded until a submitted job has run. They then count as long ago.
        unrecorded = 0 if owner else min(account.last_start, 1)
        recorded = self._recorded_starts.get(
            owner_key(account.name, owner, account.group, has_gpus), unrecorded
        )
        return used, self._drafted.get((account, contender), recorded)

    def ranks(self, account: Account, classes: Collection[JobClass]) -> dict[Contender, tuple[int, int]]:
        return {each: self.rank(account, each) for each in {Contender.of(one, account) for one in classes}}

    def in_order(self, account: Account, classes: list[JobClass]) -> list[JobClass]:
        """Of a backlog's classes: by priority, then by the owner's rank, and then as they are."""
        if len({each.owner for each in classes}) < 2:
            return classes
        ranks = self.ranks(account, classes)
        return sorted(classes, key=lambda each: (-each.terms.priority, ranks[Contender.of(each, account)]))

    def coming_turns(self, account: Account, classes: Collection[JobClass]) -> Iterator[QueuedJob]:
        """The jobs of these classes in the order in which they would start, if each found room and none ended."""
        ranks = self.ranks(account, classes)
        lines: defaultdict[Contender, list[tuple[QueuedJob, int]]] = defaultdict(list)  # with their charges
        has_owners = len({each.owner for each in ranks}) > 1
        for job_class in classes:
            contender = Contender.of(job_class, account) if has_owners else next(iter(ranks))
            lines[contender] += ((job, job_class.charges[account]) for job in job_class.jobs)
        for line in lines.values():
            line.sort(key=lambda each: each[0].order, reverse=True)

        def next_of(
            contender: Contender, rank: tuple[int, int]
        ) -> tuple[int, tuple[int, int], Order, Contender]:
            first = lines[contender][-1][0]
            return -first.job.terms.priority, rank, first.order, contender

        heapify(heads := [next_of(each, ranks[each]) for each in lines])
        serials = count(max((serial for _, serial in ranks.values()), default=0) + 1)
        while heads:
            _, (used, _), _, contender = heads[0]
            job, charge = lines[contender].pop()
            yield job
            if lines[contender]:
                heapreplace(heads, next_of(contender, (used + (charge or self._unit), next(serials))))
            else:
                heappop(heads)
