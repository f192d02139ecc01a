"""Each project's use of each quota group, as a tree of departments, and the limits on it."""

from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import chain
from math import inf
from operator import attrgetter, or_
from typing import Literal

from msgspec import Struct, field

from reconciler.model.desired import Project
from reconciler.model.jobs import Job
from reconciler.model.value import MILLION
from reconciler.scheduling.by_standing import ByStanding
from reconciler.scheduling.capacity import Node

_NO_WEIGHT = 1e15  # above every standing of an account that has a weight
_WEIGHT_SCALE = 1000  # past use lowers a weight by thousandths, and it stays whole
_leaves = attrgetter("leaves")


class Limit(Struct, eq=False):
    """A bound on what may run: a project's `limit`, its `quota` for jobs that aren't preemptible, or a matrix's."""

    field: Literal["limit", "quota", "maxParallel"]
    owner: str  # a project or a matrix
    most: int
    used: int = 0  # once every stop and every claim has gone through
    present: int = 0  # by processes that exist now

    def amount(self, charge: int) -> int:
        """What a job with this charge counts for."""
        return 1 if self.field == "maxParallel" else charge

    def excess(self, charge: int) -> int:
        """By how much one more job would pass it. Zero or less where it wouldn't."""
        amount = self.amount(charge)
        return amount and self.used + amount - self.most


class CheapJobs(dict[object, int]):
    """Those of a project's jobs that would lose at most `maxWorkLost`, each with its nodes."""

    __slots__ = ("_is_exact", "_nodes")

    def __init__(self) -> None:
        self._nodes, self._is_exact = 0, True

    def add(self, job: object, nodes: int) -> None:
        self[job] = nodes
        self._nodes |= nodes

    def remove(self, job: object) -> None:
        del self[job]
        self._is_exact = False

    def nodes(self) -> int:
        """At least theirs: it is not worth going through many jobs to leave out a few nodes."""
        if not self._is_exact and len(self) <= 64:
            self._nodes, self._is_exact = reduce(or_, self.values(), 0), True
        return self._nodes


class Account(Struct, eq=False):
    """A project's or department's use of one quota group. A department's own jobs are charged to a child account."""

    name: str
    group: str
    quota: int
    stated_weight: int
    parent: "Account | None"
    key: str = ""  # its name in the records
    weight: int = 0  # less than the stated one where past use has lowered it
    children: "list[Account]" = []
    leaves: "list[Account]" = []
    in_all_groups: "tuple[Account, ...]" = ()  # of a leaf: its project's leaves
    path: "tuple[Account, ...]" = ()  # from the top level down to itself
    own_limits: tuple[Limit, ...] = ()
    limits: tuple[Limit, ...] = ()  # its departments' too
    quotas: tuple[Limit, ...] = ()  # for jobs that aren't preemptible, one for each account on its path
    min_runtime: float = 0.0
    idle_timeout: float = inf
    oversubscribed: bool = False  # its children's quotas add up to more than its own
    used: int = 0
    promised: int = 0  # the part of that for jobs that haven't started
    last_start: int = 0
    gpus_on: dict[int, int] = {}  # of a leaf, by the node's index
    gpu_nodes: int = 0  # those nodes
    gpuless_nodes: int = 0  # any that has had a job of its with no GPU
    cheap: CheapJobs = field(default_factory=CheapJobs)  # of a leaf
    with_cheap_jobs: "set[Account]" = set()  # the group's leaves with a cheap job; its accounts share it
    borrowers: ByStanding = field(default_factory=ByStanding)  # its children beyond quota

    _above: "dict[tuple[float, bool], set[Account]]" = {}
    _highest: dict[bool, float] = {}

    def standing(self, used: int, weight: int | None = None) -> float:
        """From -1 to 0 within quota, and above 0 beyond it. Division is exactly rounded, so equals tie."""
        if (over := used - self.quota) <= 0:
            return over and over / self.quota
        weight = self.weight if weight is None else weight
        return over / weight if weight else _NO_WEIGHT * over

    def count_on(self, node: Node, charge: int) -> None:
        if not charge:
            self.gpuless_nodes |= node.bit
        elif left := self.gpus_on.get(node.index, 0) + charge:
            self.gpus_on[node.index] = left
            if left == charge:
                self.gpu_nodes |= node.bit
        else:
            del self.gpus_on[node.index]
            self.gpu_nodes ^= node.bit

    def nodes(self) -> int:
        """At least those on which it has jobs."""
        return reduce(or_, [each.gpu_nodes | each.gpuless_nodes for each in self.leaves], 0)

    def note_standing(self) -> None:
        assert self.parent
        self.parent._above.clear()
        self.parent._highest.clear()
        self.parent.borrowers.changes[self] = self.standing(self.used) if self.used > self.quota else None

    def borrowers_above(self, standing: float, only_cheap: bool) -> "set[Account]":
        """The projects under those of its children that stand higher. `only_cheap`: and that have a cheap job."""
        if (found := self._above.get((standing, only_cheap))) is None:
            above, is_flat = self.borrowers.above(standing), len(self.leaves) == len(self.children)
            leaves = above if is_flat else chain.from_iterable(map(_leaves, above))
            found = self.with_cheap_jobs.intersection(leaves) if only_cheap else set(leaves)
            self._above[standing, only_cheap] = found
        return found

    def highest_borrower(self, only_cheap: bool) -> float:
        """The standing below which `borrowers_above` finds any."""
        if (found := self._highest.get(only_cheap)) is None:
            found = -inf
            for theirs, each in self.borrowers.highest_first():
                if not only_cheap or not self.with_cheap_jobs.isdisjoint(each.leaves):
                    found = theirs
                    break
            self._highest[only_cheap] = found
        return found

    def has_quota_for(self, charge: int) -> bool:
        return self.used + charge <= self.quota > 0

    def is_owed(self, charge: int, depth: int) -> bool:
        """Whether a job of this leaf is within quota, as seen from outside the account at that depth of its path.

        A project's quota holds even while another project takes its department beyond quota, unless the
        department has promised more than it has.
        """
        is_owed = False
        for account in reversed(self.path[depth:]):
            is_owed = account.has_quota_for(charge) or (is_owed and not account.oversubscribed)
        return is_owed

    def quota_depth(self, charge: int) -> int:
        """How deep on its path the last account is that has the quota for a job; -1 where none has."""
        account = self
        while account.parent:
            if account.used + charge <= account.quota > 0:
                return len(account.path) - 1
            account = account.parent
        return -1


def parting(one: Account, other: Account) -> int:
    """The depth at which two leaves are compared: where their paths part, or else the last."""
    depth = 0
    while one.path[depth] is other.path[depth] is not one:
        depth += 1
    return depth


class Accounts:
    """Every account of a cluster, by group, project and key."""

    def __init__(self, projects: Mapping[str, Project], groups: Iterable[str], unit: int) -> None:
        self._millionth = unit // MILLION
        self._children: dict[str, list[Project]] = {}
        for name in sorted(projects):
            self._children.setdefault(projects[name].parent, []).append(projects[name])
        self._overall = {
            name: Limit("limit", name, project.limit * self._millionth)
            for name, project in projects.items()
            if project.limit is not None
        }
        self._matrices: dict[tuple[str, int], Limit] = {}
        self.roots = {group: Account("", group, 0, 0, None, group) for group in sorted(groups)}
        self.by_project: dict[str, dict[str, Account]] = {name: {} for name in projects}  # leaves, by group
        self.all: list[Account] = []
        for root in self.roots.values():
            for project in self._children.get("", ()):
                self._add(project, root)
        for leaves in self.by_project.values():
            in_all_groups = tuple(leaves.values())
            for leaf in in_all_groups:
                leaf.in_all_groups = in_all_groups
        self.has_departments = len(self._children) > 1
        self.by_key = {account.key: account for account in self.all}

    def _add(self, project: Project, parent: Account) -> None:
        account = self._open(project, parent, project.quota.get(parent.group, 0), project.weight)
        limits = [self._overall[project.name]] if project.name in self._overall else []
        if parent.group in project.group_limits:
            limits.append(Limit("limit", project.name, project.group_limits[parent.group] * self._millionth))
        account.own_limits = tuple(limits)
        account.limits += account.own_limits
        if children := self._children.get(project.name):
            for child in children:
                self._add(child, account)
            unassigned = account.quota - sum(child.quota for child in account.children)
            account.oversubscribed = unassigned < 0
            account = self._open(project, account, max(unassigned, 0) // self._millionth, None)
        self.by_project[project.name][parent.group] = account
        for each in (self.roots[parent.group], *account.path):
            each.leaves.append(account)

    def _open(self, project: Project, parent: Account, quota: int, weight: int | None) -> Account:
        weight = ((quota or MILLION) if weight is None else weight) * self._millionth * _WEIGHT_SCALE
        key = f"{parent.group}/{project.name}{'/own' if parent.name == project.name else ''}"
        account = Account(project.name, parent.group, quota * self._millionth, weight, parent, key, weight)
        account.path = (*parent.path, account)
        account.limits, account.with_cheap_jobs = parent.limits, parent.with_cheap_jobs
        account.quotas = (*parent.quotas, Limit("quota", project.name, account.quota))
        account.min_runtime, account.idle_timeout = project.min_runtime, project.idle_timeout or inf
        parent.children.append(account)
        self.all.append(account)
        return account

    def matrix_limit(self, job: Job) -> Limit | None:
        if not job.max_parallel:
            return None
        limit = Limit("maxParallel", job.matrix, job.max_parallel)
        return self._matrices.setdefault((job.matrix, job.max_parallel), limit)

    def limits_on(self, job: Job, account: Account) -> tuple[Limit, ...]:
        limits = account.limits if job.terms.preemptible else account.limits + account.quotas
        return (matrix, *limits) if job.max_parallel and (matrix := self.matrix_limit(job)) else limits
