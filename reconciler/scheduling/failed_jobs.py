"""An index of the waiting jobs that have failed to start, by what they ask, to look up those that fit some room."""

from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from itertools import count, islice
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from reconciler.model.jobs import Terms
from reconciler.scheduling.accounts import Account
from reconciler.scheduling.capacity import Node
from reconciler.scheduling.queue import JobClass
from reconciler.scheduling.resources import FreeResources, NodeType, Slots
from reconciler.scheduling.state import SchedulerState

_Entry = tuple[int, int, int, JobClass]  # CPU, memory and a tiebreak
_SLOTS_REMEMBERED = 10_000

LONG_SCAN = 128
"""Classes whose CPU fits some room. With more, it pays to see whether fewer fit its memory."""


class _AlikeInGpus(Struct, eq=False):
    """Failed classes that ask for the same but for CPU and memory. Each list is sorted."""

    terms: Terms
    may_borrow: bool  # held room, for its timeout or its checkpoints
    entries: list[_Entry] = []
    by_account: dict[Account, list[_Entry]] = {}
    by_memory: list[_Entry] | None = None  # the entries with memory first, once that has been needed

    def add(self, entry: _Entry, account: Account) -> None:
        insort(self.entries, entry)
        insort(self.by_account.setdefault(account, []), entry)
        if self.by_memory is not None:
            insort(self.by_memory, _memory_first(entry))

    def within(self, cpu: int, memory: int) -> Iterator[JobClass]:
        if len(self.entries) > LONG_SCAN and (by_cpu := bisect_right(self.entries, (cpu, inf))) > LONG_SCAN:
            if self.by_memory is None:
                self.by_memory = sorted(map(_memory_first, self.entries))
            if bisect_right(self.by_memory, (memory, inf)) < by_cpu:
                return _within(self.by_memory, memory, cpu)
        return _within(self.entries, cpu, memory)


def _memory_first(entry: _Entry) -> _Entry:
    return entry[1], entry[0], entry[2], entry[3]


class FailedJobs:
    """Classes are indexed at the next lookup. The index is rebuilt once many of them have no job left."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._alike: dict[tuple[Terms, bool], _AlikeInGpus] = {}
        # Of the first so many, those that fit in these slots, by the nodes that admit them:
        self._by_slots: dict[
            tuple[NodeType, Slots], tuple[int, dict[int, list[tuple[_AlikeInGpus, int]]]]
        ] = {}
        self._node_updates = -1
        self._indexed: set[tuple[JobClass, Account]] = set()
        self._unindexed: list[tuple[JobClass, Account]] = []
        self._serials = count()

    def add(self, job_class: JobClass, account: Account) -> None:
        self._unindexed.append((job_class, account))

    def vacancies(self) -> "Vacancies":
        return Vacancies(self, {})

    def with_gpus_in(self, node: Node, free: FreeResources) -> list[tuple[_AlikeInGpus, int]]:
        """Those that may use the node and find their GPUs there, each with the least that it would be charged."""
        if self._unindexed:
            self._index()
        if self._node_updates != self._state.nodes.updates or len(self._by_slots) > _SLOTS_REMEMBERED:
            self._node_updates = self._state.nodes.updates
            self._by_slots.clear()
        seen, by_nodes = self._by_slots.get((node.type, free.slots)) or (0, {})
        if seen < len(self._alike):
            self._by_slots[node.type, free.slots] = len(self._alike), by_nodes
            for alike in islice(self._alike.values(), seen, None):
                if node.type.fit_gpus(free.slots, request := alike.terms.request):
                    gpus = 0 if request.gpu_compute else node.type.charges(request)[0]
                    by_nodes.setdefault(self._state.nodes.admitting(alike.terms)[0], []).append((alike, gpus))
        return [each for nodes, found in by_nodes.items() if node.bit & nodes for each in found]

    def _index(self) -> None:
        if len(self._indexed) > 1.5 * len(self._state.queue.classes()) * len(self._state.accounts.roots) + 16:
            self._unindexed += self._indexed
            self._indexed.clear()
            self._alike.clear()
            self._by_slots.clear()
        known: dict[Terms, _AlikeInGpus] = {}
        for job_class, account in self._unindexed:
            if job_class.jobs and (job_class, account) not in self._indexed:
                self._indexed.add((job_class, account))
                terms = job_class.terms
                alike = known.get(terms) or known.setdefault(terms, self._alike_to(terms))
                alike.add((terms.request.cpu, terms.request.memory, next(self._serials), job_class), account)
        self._unindexed.clear()

    def _alike_to(self, terms: Terms) -> _AlikeInGpus:
        gpus = Terms(replace(terms.request, cpu=0, memory=0), 1, "", terms.constraints, terms.tolerations)
        if (key := (gpus, bool(terms.timeout or terms.checkpoint_every))) not in self._alike:
            self._alike[key] = _AlikeInGpus(*key)
        return self._alike[key]


class Vacancies(Struct):
    """Room that some nodes have, or would have with victims gone, and the failed jobs of which a replica fits in it."""

    _failed: FailedJobs
    _rooms: dict[_AlikeInGpus, list[tuple[int, int, float]]]  # CPU, memory and `below`

    def __bool__(self) -> bool:
        return bool(self._rooms)

    def add(
        self,
        node: Node,
        free: FreeResources,
        *,
        if_lent: FreeResources | None = None,
        most_gpus: float = inf,
        below: float = inf,
    ) -> None:
        """`if_lent` is for jobs that may borrow held room. The room is only for a project that stands `below`."""
        for room, may_borrow in ((free, False), (if_lent, True)) if if_lent else ((free, None),):
            if not (found := self._failed.with_gpus_in(node, room)):
                continue
            new = cpu, memory, _ = max(room.cpu, 0), max(room.memory, 0), below
            for alike, gpus in found:
                if gpus <= most_gpus and may_borrow in (None, alike.may_borrow):
                    rooms = self._rooms.setdefault(alike, [])
                    for other in rooms:
                        if cpu <= other[0] and memory <= other[1] and below <= other[2]:
                            break
                    else:
                        rooms.append(new)

    def accounts(self) -> set[Account]:
        """Every account with a failed job whose GPUs fit, and perhaps others."""
        return set[Account]().union(*[alike.by_account for alike in self._rooms])

    def fitting(self) -> Iterator[JobClass]:
        """Whatever their projects stand at."""
        for alike, rooms in self._rooms.items():
            for cpu, memory, _ in rooms:
                yield from alike.within(cpu, memory)

    def fitting_of(self, accounts: Iterable[Account]) -> Iterator[JobClass]:
        for alike, rooms in self._rooms.items():
            for account in filter(alike.by_account.__contains__, accounts):
                entries = alike.by_account[account]
                for cpu, memory, below in rooms:
                    for job_class in (
                        _within(entries, cpu, memory) if entries and entries[0][0] <= cpu else ()
                    ):
                        charge = job_class.charges.get(account)
                        if charge is not None and account.standing(account.used + charge) < below:
                            yield job_class
                if not entries:
                    del alike.by_account[account]


def _within(entries: list[_Entry], first: int, second: int) -> Iterator[JobClass]:
    """The classes that ask for no more of either. Those that have no job left are deleted from `entries` on the way."""
    at = 0
    while at < len(entries) and (entry := entries[at])[0] <= first:
        if entry[1] <= second:
            if not entry[-1].jobs:
                del entries[at]
                continue
            yield entry[-1]
        at += 1
