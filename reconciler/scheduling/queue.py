"""Pending jobs, in classes: jobs of one project that the scheduler can't tell apart, and that fail together."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from functools import lru_cache
from operator import attrgetter
from types import MappingProxyType

from msgspec import Struct
from msgspec.structs import replace

from reconciler.model.jobs import Job, Terms
from reconciler.model.names import natural_key
from reconciler.scheduling.accounts import Account, Accounts, Limit
from reconciler.scheduling.nodes import NodeIndex, node_terms

Order = str
"""Sorts by priority, then by when the job was first seen, then by name. One string compares quicker than a tuple."""

order_of = attrgetter("order")
_NO_CHARGES: Mapping[Account, int] = MappingProxyType({})


@lru_cache(256)
def order_from(priority: int, first_seen: int = 0) -> Order:
    """Sorts before any job that has this priority and was first seen then. A priority has at most 32 bits."""
    return f"{2**32 - priority:09x}{first_seen:012x}"


class EarlierAttempts(Struct, frozen=True, cache_hash=True):
    """What a job's earlier attempts mean for its next start."""

    displaced: bool = False  # in this epoch
    on_probation: bool = False  # it is likely to fail, so it takes only free room
    refused_by: tuple[str, ...] = ()  # nodes
    # By rank, the nodes that it waits for, as only they have its checkpoint.
    checkpoint_on: tuple[str, ...] = ()
    needs_a_fill: bool = False  # with an upload or a checkpoint, which some node's agent is too old to fetch


FIRST_ATTEMPT = EarlierAttempts()


class QueuedJob(Struct, frozen=True):
    id: str
    order: Order  # within its project, until owners take turns
    job: Job
    first_seen: int
    past: EarlierAttempts
    folder_on: tuple[str, ...]  # by rank, the nodes that have its working folder

    @staticmethod
    def of(
        job_id: str, job: Job, first_seen: int, past: EarlierAttempts, folder_on: tuple[str, ...]
    ) -> "QueuedJob":
        order = order_from(job.terms.priority, first_seen) + natural_key(job.name)
        return QueuedJob(job_id, order, job, first_seen, past, folder_on)


class JobClass(Struct, eq=False):
    """Once it has no job, it is never used again."""

    key: tuple[Hashable, ...]
    jobs: list[QueuedJob]  # in order
    terms: Terms
    matrix_limit: Limit | None
    owner: str
    failed_in: tuple[Account, ...] = ()  # where its first job has had a turn, and couldn't start
    # As it was last put into the backlogs:
    order: Order = ""
    first_seen: int = 0
    family: "_Family | None" = None
    charges: Mapping[Account, int] = _NO_CHARGES
    is_large: bool = False  # one job that ends might not free enough for it
    startable: int = 0  # jobs, within its matrix's limit


class Backlog(Struct):
    """What waits for one account."""

    classes: list[JobClass] = []  # in the order of their first jobs
    orders: list[Order] = []  # theirs
    charges: dict[int, int] = {}  # how many of the classes have each
    least_charge: int | None = None
    demand: int = 0
    large: int = 0  # classes
    submitted: int = 0  # classes that have an owner

    def add(self, job_class: JobClass, charge: int) -> None:
        at = bisect_right(self.orders, job_class.order)
        self.orders.insert(at, job_class.order)
        self.classes.insert(at, job_class)
        self.charges[charge] = self.charges.get(charge, 0) + 1
        if self.least_charge is None or charge < self.least_charge:
            self.least_charge = charge
        self.demand += charge * job_class.startable
        if job_class.is_large:
            self.large += 1
        if job_class.owner:
            self.submitted += 1

    def remove(self, job_class: JobClass, charge: int) -> None:
        classes = self.classes
        at = (
            0
            if classes[0] is job_class
            else classes.index(job_class, bisect_left(self.orders, job_class.order))
        )
        del classes[at], self.orders[at]
        if others := self.charges[charge] - 1:
            self.charges[charge] = others
        else:
            del self.charges[charge]
            if charge == self.least_charge:
                self.least_charge = min(self.charges) if self.charges else None
        self.demand -= charge * job_class.startable
        if job_class.is_large:
            self.large -= 1
        if job_class.owner:
            self.submitted -= 1


class _Family(Struct):
    """The classes with the same `node_terms`, which a change of nodes affects together."""

    terms: Terms
    outline: Hashable
    classes: set[JobClass]


class _MeasuredTerms(Struct):
    """What the classes with the same terms have in common, while the nodes stay as they are."""

    family: _Family
    is_large: bool
    charges: tuple[tuple[str, int], ...]  # by group


class Queue:
    """The pending jobs, and each account's backlog of them."""

    def __init__(self, nodes: NodeIndex, accounts: Accounts) -> None:
        self._nodes = nodes
        self._accounts = accounts
        self._classes: dict[Hashable, JobClass] = {}
        self._jobs: dict[str, tuple[JobClass, QueuedJob]] = {}
        self._families: dict[Hashable, _Family] = {}
        self._in_matrix: defaultdict[Limit, set[JobClass]] = defaultdict(set)
        self._stale: dict[JobClass, Job] = {}
        self._node_updates = -1
        self._last_arrival = 0  # an epoch
        self._plain_terms: dict[Terms, Terms] = {}
        self._measured: dict[Terms, _MeasuredTerms] = {}
        self._charges: dict[Hashable, dict[Account, int]] = {}  # by project and charges, to share
        self.priorities_seen: set[int] = set()  # of any job, running ones too
        self.has_had_gpuless_jobs = False
        self.backlogs = {
            leaf: Backlog() for leaves in accounts.by_project.values() for leaf in leaves.values()
        }

    def __len__(self) -> int:
        return len(self._jobs)

    def classes(self) -> Collection[JobClass]:
        return self._classes.values()

    def get(self, job_id: str) -> QueuedJob | None:
        found = self._jobs.get(job_id)
        return found[1] if found else None

    def class_of(self, job_id: str) -> JobClass:
        return self._jobs[job_id][0]

    def add(self, queued: QueuedJob) -> None:
        """Replaces the queued job with the same id, if that differs."""
        job = queued.job
        if known := self._jobs.get(queued.id):
            if known[1] == queued:
                return
            self.discard(queued.id)
        if queued.first_seen > self._last_arrival:
            self._last_arrival = queued.first_seen
        terms, matrix = job.terms, self._accounts.matrix_limit(job) if job.max_parallel else None
        storage = terms.checkpoint_every and job.launch.has_outside_storage
        key = job.project, terms, matrix, job.grace_period, storage, queued.past, job.owner
        if (job_class := self._classes.get(key)) is None:
            job_class = self._classes[key] = JobClass(key, [queued], terms, matrix, job.owner)
            self.priorities_seen.add(terms.priority)
            if not terms.request.gpus or terms.request.gpu_compute:
                self.has_had_gpuless_jobs = True
            if matrix:
                self._in_matrix[matrix].add(job_class)
        elif queued.order > job_class.jobs[-1].order:
            job_class.jobs.append(queued)
        else:
            insort(job_class.jobs, queued, key=order_of)
            if job_class.jobs[0] is queued:
                job_class.failed_in = ()
        self._jobs[queued.id] = job_class, queued
        self._stale[job_class] = job

    def shape_of(self, job_class: JobClass) -> Hashable:
        """A key that is equal for the classes that differ only in project, CPU and memory."""
        terms = job_class.terms
        if (plain := self._plain_terms.get(terms)) is None:
            plain = self._plain_terms[terms] = replace(terms, request=replace(terms.request, cpu=0, memory=0))
        return plain, job_class.key[2:]

    def discard(self, job_id: str) -> None:
        if (found := self._jobs.pop(job_id, None)) is None:
            return
        job_class, queued = found
        jobs = job_class.jobs
        del jobs[0 if jobs[0] is queued else bisect_left(jobs, queued.order, key=order_of)]
        self._stale[job_class] = queued.job
        if jobs and queued.first_seen < jobs[0].first_seen == self._last_arrival:
            job_class.failed_in = ()  # a job that has just arrived has the better claim
        if not jobs:
            del self._classes[job_class.key]
            if job_class.matrix_limit:
                self._in_matrix[job_class.matrix_limit].remove(job_class)

    def note_use(self, limit: Limit) -> None:
        for job_class in self._in_matrix.get(limit, ()):
            self._stale[job_class] = job_class.jobs[0].job

    def update_backlogs(self, changed: set[Account], untried: set[Account]) -> None:
        """Adds the accounts whose backlog has changed, and those that now have a class that has had no turn."""
        if self._node_updates != self._nodes.updates:
            self._take_in_nodes()
        if not self._stale:
            return
        for job_class, job in self._stale.items():
            for account, charge in job_class.charges.items():
                self.backlogs[account].remove(job_class, charge)
                changed.add(account)
            self._measure(job_class, job)
            for account, charge in job_class.charges.items():
                self.backlogs[account].add(job_class, charge)
                changed.add(account)
                if account not in job_class.failed_in:
                    untried.add(account)
        self._stale.clear()

    def _take_in_nodes(self) -> None:
        self._node_updates = self._nodes.updates
        self._measured.clear()
        self._families = {key: family for key, family in self._families.items() if family.classes}
        for family in self._families.values():
            if (outline := self._nodes.outline(family.terms)) != family.outline:
                family.outline = outline
                self._stale.update((each, each.jobs[0].job) for each in family.classes if each.jobs)
                family.classes.clear()  # so they are measured afresh

    def _measure(self, job_class: JobClass, job: Job) -> None:
        jobs, matrix, family = job_class.jobs, job_class.matrix_limit, job_class.family
        job_class.startable = min(len(jobs), matrix.most - matrix.used) if matrix else len(jobs)
        if job_class.startable <= 0:
            if family:
                family.classes.discard(job_class)
            job_class.charges = _NO_CHARGES
            job_class.failed_in = ()
            return
        job_class.order, job_class.first_seen = jobs[0].order, jobs[0].first_seen
        if family is None or job_class not in family.classes:
            measured = self._measured.get(job.terms) or self._measure_terms(job.terms)
            measured.family.classes.add(job_class)
            job_class.family, job_class.is_large = measured.family, measured.is_large
            if (charges := self._charges.get(key := (job.project, measured.charges))) is None:
                leaves = self._accounts.by_project[job.project]
                charges = self._charges[key] = {leaves[group]: charge for group, charge in measured.charges}
            job_class.charges = charges

    def _measure_terms(self, terms: Terms) -> _MeasuredTerms:
        if (family := self._families.get(key := node_terms(terms))) is None:
            family = self._families[key] = _Family(terms, self._nodes.outline(terms), set())
        scopes = self._nodes.scopes(terms).values()
        is_one_gpu = terms.replicas == terms.request.gpus == 1 and terms.request.mode in ("whole", "mig")
        is_large = not is_one_gpu or any(scope.modest_on != scope.mask for scope in scopes)
        charges = tuple((each.group, each.charge) for each in scopes)
        self._measured[terms] = _MeasuredTerms(family, is_large, charges)
        return self._measured[terms]
