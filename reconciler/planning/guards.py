"""What the guards need to know of a revision: what it reaches, which nodes it releases, and what runs now."""

from collections.abc import Mapping
from functools import cached_property

from msgspec.structs import replace

from reconciler.model.desired import DesiredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.membership import Membership
from reconciler.model.node_reports import NodeReport
from reconciler.model.observed import Observed
from reconciler.model.plan import Stop
from reconciler.model.policy import redact
from reconciler.planning.nodes.goals import GoalFinder


class RevisionReach:
    """The jobs and nodes that a revision changes. Where the last revision isn't known, that is all of them."""

    def __init__(self, desired: DesiredState, last: DesiredState | None, observed: Observed) -> None:
        self._desired, self._last, self._reports = desired, last, observed.nodes

    def has_node(self, name: str) -> bool:
        return name in self._nodes

    def has_caused(self, stop: Stop) -> bool:
        """False for a stop that was coming anyway, as from a rollout under way or a silent node."""
        if self._last is None:
            return stop.is_chosen
        if stop.reason == "lost":  # a simulated machine is given fewer GPUs
            return any(
                self._last.machines.get(each) != self._desired.machines.get(each) for each in stop.nodes
            )
        old, new = self._last.jobs.get(stop.job), self._desired.jobs.get(stop.job)
        is_edited = (old and old.terms) != (new and new.terms)
        return is_edited or (stop.reason == "drain" and not self._nodes.isdisjoint(stop.nodes))

    @cached_property
    def _nodes(self) -> set[str]:
        if self._last is None:
            return set(self._reports)
        before, after = (_wanted_of(each, self._reports) for each in (self._last, self._desired))
        return {name for name in self._reports if before[name] != after[name]}


def _wanted_of(desired: DesiredState, reports: Mapping[str, NodeReport]) -> dict[str, object]:
    """By node, all that bears on whether it drains and what it takes afterwards. Hooks may have been redacted."""
    membership = Membership(desired.pools.values())
    of_pool = {
        name: (
            (name, pool.labels, pool.taints, pool.quota_group, pool.rollout.on_timeout),
            (pool.policy.schedule, pool.policy.compute_policy, pool.policy.mig_profiles),
            (redact(pool.policy.setup), pool.maintenance and pool.maintenance.id),
        )
        for name, pool in desired.pools.items()
    }
    return {
        name: (
            [of_pool[each] for each in membership.pools_of(name, report.own_labels())],
            desired.nodes.get(name),
            desired.machines.get(name),
        )
        for name, report in reports.items()
    }


def released_nodes(desired: DesiredState, last: DesiredState | None, observed: Observed) -> tuple[int, int]:
    """How many nodes the revision takes out of all pools, and of how many."""
    managed = (
        _staying(last, observed) if last else {n for n, node in observed.records.nodes.items() if node.pool}
    )
    return len(managed - _staying(desired, observed)), len(managed)


def running_jobs(observed: Observed) -> set[str]:
    """Those that haven't been told to stop, and haven't ended unnoticed."""
    return {job_id for job_id in observed.records.jobs if _is_running(observed, job_id)}


def _is_running(observed: Observed, job_id: str) -> bool:
    attempt = observed.records.jobs[job_id].attempt
    if attempt is None or attempt.stop or attempt.stranded:
        return False
    ended = {
        replica.rank
        for node in {placement.node for placement in attempt.placements} & observed.nodes.keys()
        for replica in observed.nodes[node].replicas
        if replica.serial == attempt.serial and replica.state != "running"
    }
    return len(ended) < len(attempt.placements)


def _staying(desired: DesiredState, observed: Observed) -> set[str]:
    """The managed nodes that this desired state keeps."""
    goals, staying = GoalFinder(desired), set()
    for name, record in observed.records.nodes.items():
        if (report := observed.nodes.get(name)) is None:
            continue
        if observed.target.backend == "local" and report.hardware.simulated and desired.machines:
            machine = desired.machines.get(name)
            report = replace(report, retired=False, labels=machine.labels) if machine else None
        if report and ((goal := goals.of(name, report, record)).pool or goal.problem):
            staying.add(name)
    return staying


def refuse_mig_change(desired: DesiredState, observed: Observed) -> None:
    """For a snapshot, which has no earlier repo to compare with."""
    for record in observed.records.nodes.values():
        pool = desired.pools.get(record.pool)
        if (
            pool
            and not record.cordoned
            and (pool.policy.schedule == "mig") != (record.policy.schedule == "mig")
        ):
            raise ReconcilerError(
                f"the pool {pool.name!r} changes from {record.policy.schedule} to {pool.policy.schedule},"
                " but a pool never changes to or from mig",
                "Delete the pool and declare another, with a new name.",
            )
