"""Each project's use of each quota group, as a tree of departments."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import lcm

from reconciler.model.desired import Project
from reconciler.model.value import MILLION

Standing = tuple[int, int]
"""A tier (within quota; beyond it; beyond it with no weight), and a ratio scaled to a whole number."""


@dataclass(eq=False, slots=True)
class Limit:
    project: str
    most: int
    used: int = 0  # once every stop and every claim has gone through
    present: int = 0  # by processes that exist now


@dataclass(eq=False, slots=True)
class Account:
    """Jobs are charged to leaves. A department's own jobs have a leaf of the same name under it."""

    name: str
    group: str
    quota: int
    weight: int
    parent: "Account | None"
    children: "list[Account]" = field(default_factory=list)
    path: "tuple[Account, ...]" = ()  # from the top level down to itself
    own_limits: tuple[Limit, ...] = ()
    limits: tuple[Limit, ...] = ()  # its departments' too
    min_runtime: float = 0.0
    oversubscribed: bool = False  # its children's quotas add up to more than its own
    used: int = 0
    firm: int = 0  # the part used by jobs that aren't preemptible
    last_start: int = 0
    per_quota: int = 0
    per_weight: int = 0
    _borrowers: "list[tuple[Standing, Account]] | None" = None

    def standing(self, used: int) -> Standing:
        if used <= self.quota:
            return 0, used * self.per_quota
        return (1, (used - self.quota) * self.per_weight) if self.weight else (2, used - self.quota)

    def borrowers(self) -> "list[tuple[Standing, Account]]":
        """Its children that are over quota."""
        if self._borrowers is None:
            self._borrowers = [
                (each.standing(each.used), each) for each in self.children if each.used > each.quota
            ]
        return self._borrowers

    def charge(self, amount: int) -> None:
        account: Account | None = self
        while account:
            account.used += amount
            account._borrowers = None
            account = account.parent
        for limit in self.limits:
            limit.used += amount

    def headroom(self, preemptible: bool) -> int | None:
        """How much more a job may be charged; None for no bound."""
        if preemptible and not self.limits:
            return None
        bounds = [limit.most - limit.used for limit in self.limits]
        if not preemptible:
            bounds.append(self.quota - self.firm)
        return max(min(bounds), 0)

    def leaves(self) -> "Iterable[Account]":
        if not self.children:
            yield self
        for child in self.children:
            yield from child.leaves()


def parting(one: Account, other: Account) -> int:
    """The depth at which the paths of two different leaves part."""
    depth = 0
    while one.path[depth] is other.path[depth]:
        depth += 1
    return depth


class Accounts:
    def __init__(self, projects: Mapping[str, Project], groups: Iterable[str], unit: int) -> None:
        self._millionth = unit // MILLION
        self._children: dict[str, list[Project]] = {}
        for name in sorted(projects):
            self._children.setdefault(projects[name].parent, []).append(projects[name])
        self._overall = {
            name: Limit(name, project.limit * self._millionth)
            for name, project in projects.items()
            if project.limit is not None
        }
        self.roots = {group: Account("", group, 0, 0, None) for group in sorted(groups)}
        self.by_project: dict[str, dict[str, Account]] = {name: {} for name in projects}  # leaves, by group
        self.all: list[Account] = []
        for root in self.roots.values():
            for project in self._children.get("", ()):
                self._add(project, root)
        scale = lcm(*(n // self._millionth for each in self.all for n in (each.quota, each.weight) if n))
        for each in self.all:
            each.per_quota = scale * self._millionth // each.quota if each.quota else 0
            each.per_weight = scale * self._millionth // each.weight if each.weight else 0

    def _add(self, project: Project, parent: Account) -> None:
        account = self._open(project, parent, project.quota.get(parent.group, 0), project.weight)
        limits = [self._overall[project.name]] if project.name in self._overall else []
        if parent.group in project.group_limits:
            limits.append(Limit(project.name, project.group_limits[parent.group] * self._millionth))
        account.own_limits = tuple(limits)
        account.limits += account.own_limits
        if children := self._children.get(project.name):
            for child in children:
                self._add(child, account)
            unassigned = account.quota - sum(child.quota for child in account.children)
            account.oversubscribed = unassigned < 0
            account = self._open(project, account, max(unassigned, 0) // self._millionth, None)
        self.by_project[project.name][parent.group] = account

    def _open(self, project: Project, parent: Account, quota: int, weight: int | None) -> Account:
        weight = (quota or MILLION) if weight is None else weight
        account = Account(
            project.name, parent.group, quota * self._millionth, weight * self._millionth, parent
        )
        account.path = (*parent.path, account)
        account.limits = parent.limits
        account.min_runtime = project.min_runtime
        parent.children.append(account)
        self.all.append(account)
        return account

    def note_start(self, project: str, counter: int) -> None:
        for leaf in self.by_project.get(project, {}).values():
            for account in leaf.path:
                if counter > account.last_start:
                    account.last_start = counter

    def restore_starts(self, last_starts: Mapping[str, int], projects: Iterable[str]) -> None:
        """Takes back what was noted of these projects but not recorded."""
        for project in projects:
            for leaf in self.by_project.get(project, {}).values():
                leaf.last_start = last_starts.get(project, 0)
                for department in leaf.path[-2::-1]:
                    department.last_start = max(child.last_start for child in department.children)
