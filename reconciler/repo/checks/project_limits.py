"""Whether a job is too large for its project's limit or quota ever to start. When in doubt, it is not."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

from reconciler.model.desired import Project, Reservation
from reconciler.model.jobs import Request, Terms
from reconciler.model.mig import least_share
from reconciler.model.value import MILLION
from reconciler.repo.checks.feasibility import Infeasibility
from reconciler.repo.resolve.projects import format_gpus

_TINY_SHARE = Fraction(1, MILLION)  # a share in bytes, of a GPU whose size isn't known


class _Bound(NamedTuple):
    millionths: int
    is_quota: bool
    project: str
    group: str  # empty: over all groups


class ProjectLimits:
    """The most that each project may use, with its departments' limits."""

    def __init__(self, projects: Mapping[str, Project], reservations: Iterable[Reservation]) -> None:
        self._projects = projects
        self._reserved: Counter[str] = Counter()
        for each in reservations:
            self._reserved[each.project] += each.gpus * MILLION
        self._children_quota: Counter[tuple[str, str]] = Counter()
        for project in projects.values():
            for group, quota in project.quota.items():
                self._children_quota[project.parent, group] += quota
        self.limited = {
            name
            for name in projects
            if any(each.limit is not None or each.group_limits for each in self._lineage(name))
        }

    def problem(self, project: str, terms: Terms, groups: Iterable[str]) -> Infeasibility | None:
        """A job runs in one of these groups, so the most generous of them decides."""
        need = _least_charge(terms.request) * terms.request.gpus * terms.replicas
        tightest = []
        for group in groups:
            bound = min(self._bounds(project, group, terms.preemptible), default=None)
            if bound is None or need <= bound.millionths:
                return None
            tightest.append(bound)
        most, is_quota, owner, group = max(tightest)
        gpus = "1 GPU" if int(need) == MILLION else f"{format_gpus(int(need))} GPUs"
        needs = f"it needs {gpus}" if need >= 1 else "it needs a share of a GPU"
        where = f" in the group {group!r}" if group else ""
        if is_quota:
            beside = ", beside its children's," if self._children_quota[owner, group] else ""
            reason = (
                f"it isn't preemptible, so it must fit in its project's quota; {needs},"
                f" and the quota of {owner!r}{where}{beside} is {format_gpus(most)}"
            )
            return Infeasibility(reason, "Raise the quota, or make it preemptible.", "preemptible")
        reason = f"{needs}, and the limit of {owner!r}{where} is {format_gpus(most)}"
        field = "replicas" if terms.replicas > 1 else "resources"
        return Infeasibility(reason, "Raise the limit, or ask for less.", field)

    def _bounds(self, name: str, group: str, preemptible: bool) -> Iterator[_Bound]:
        for project in self._lineage(name):
            if project.limit is not None:
                yield _Bound(project.limit, False, project.name, "")
            if group in project.group_limits:
                yield _Bound(project.group_limits[group], False, project.name, group)
        if not preemptible:
            own = self._projects[name].quota.get(group, 0) - self._children_quota[name, group]
            reserved = sum(self._reserved[each.name] for each in self._lineage(name))
            yield _Bound(max(own, 0) + reserved, True, name, group)

    def _lineage(self, name: str) -> Iterator[Project]:
        """The project and its departments."""
        while name:
            yield self._projects[name]
            name = self._projects[name].parent


def _least_charge(request: Request) -> Fraction | int:
    """In millionths, for one of its GPUs."""
    if profile := request.mig_profile:
        return least_share(profile) * MILLION
    if request.mode == "whole":
        return MILLION
    return max(request.gpu_memory_share, request.gpu_compute) or _TINY_SHARE
