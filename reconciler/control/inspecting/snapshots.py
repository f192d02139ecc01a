"""The observed state as a file that can be shared: it holds no commands, env, output or names of secrets."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from reconciler.control.versioned_files import parse_versioned, read_file
from reconciler.model.desired import AppliedRevision
from reconciler.model.errors import ReconcilerError
from reconciler.model.folders import TOO_LARGE, TOO_MANY_FILES
from reconciler.model.jobs import Job
from reconciler.model.node_reports import CheckResult, NodeReport, ResetStatus
from reconciler.model.observed import Observed, Target
from reconciler.model.policy import Maintenance, Policy, redact
from reconciler.model.prerequisites import Prerequisites
from reconciler.model.records import JobRecord, NodeRecord, Records, ResetOrder
from reconciler.wire.versions import JsonFormat, additions_only

FORMAT = JsonFormat(additions_only, additions_only, version_field="formatVersion")
_SEE_STATUS = "`reconciler status` says why."
_KIND = "snapshot"
_HINT = "Write one with `reconciler snapshot > FILE` or `reconciler plan --after FILE`."


class Snapshot(msgspec.Struct, rename="camel"):
    """What `snapshot` prints, and `plan --observed` reads in the place of a cluster."""

    kind: str
    format_version: int
    target: Target
    at: float
    nodes: dict[str, NodeReport]
    records: Records
    prerequisites: Prerequisites = Prerequisites()

    def observed(self) -> Observed:
        return Observed(self.target, self.at, self.nodes, self.records, prerequisites=self.prerequisites)


def snapshot_of(observed: Observed) -> Snapshot:
    records = observed.records.copy()
    records.nodes = {name: _shareable_record(record) for name, record in records.nodes.items()}
    records.jobs = {name: _without_messages(job) for name, job in records.jobs.items()}
    records.removed_jobs = {
        key: replace(each, record=_without_messages(each.record))
        for key, each in records.removed_jobs.items()
    }
    records.submissions = {
        name: replace(each, job=_shareable_job(each.job)) for name, each in records.submissions.items()
    }
    nodes = {
        name: replace(
            report,
            replicas=tuple(
                replace(
                    each, message="", folder_stays=each.folder_stays and shareable_cause(each.folder_stays)
                )
                for each in report.replicas
            ),
            reset=_shareable_status(report.reset),
            checks=report.checks and _shareable_results(report.checks),
        )
        for name, report in observed.nodes.items()
    }
    return Snapshot(
        _KIND, FORMAT.version, observed.target, observed.at, nodes, records, observed.prerequisites
    )


def read_snapshot(path: Path, cluster: str | None = None) -> Observed:
    return parse_snapshot(read_file(path, _HINT), str(path), cluster)


def parse_snapshot(data: bytes, source: str, cluster: str | None = None) -> Observed:
    """`source` names it in messages. With `cluster`, another cluster's snapshot is refused."""
    snapshot = parse_versioned(data, source, Snapshot, _KIND, FORMAT, _HINT)
    if cluster is not None and snapshot.target.cluster != cluster:
        raise ReconcilerError(
            f"{source} is a snapshot of the cluster {snapshot.target.cluster!r}, but the repo is for {cluster!r}",
            _HINT,
        )
    if problem := _inconsistency(snapshot):
        raise ReconcilerError(f"{source} is damaged: {problem}", _HINT)
    return snapshot.observed()


def shareable_state(accepted: AppliedRevision) -> AppliedRevision:
    """The applied repo for a reader: enough to plan against, with no command or env."""
    desired = accepted.desired
    pools = {
        name: replace(
            pool,
            policy=_shareable_policy(pool.policy),
            maintenance=_shareable_maintenance(pool.maintenance),
            health_checks=tuple(replace(each, run=redact(each.run)) for each in pool.health_checks),
        )
        for name, pool in desired.pools.items()
    }
    policies = {name: _shareable_policy(policy) for name, policy in desired.policies.items()}
    jobs = {name: _shareable_job(job) for name, job in desired.jobs.items()}
    held_back = tuple(replace(each, reason=_SEE_STATUS) for each in accepted.held_back)  # it may quote a file
    return replace(
        accepted, desired=replace(desired, pools=pools, policies=policies, jobs=jobs), held_back=held_back
    )


def shareable_cause(cause: str) -> str:
    """Why a working folder stays where it is. A node's own words may name a file in it."""
    return cause if cause in ("", TOO_LARGE, TOO_MANY_FILES) else "it can't be moved"


def _without_messages(record: JobRecord) -> JobRecord:
    """A node's message may quote the command."""
    if not (record.message or record.folder_stays or record.before_edit):
        return record
    return replace(
        record,
        message="",
        folder_stays=shareable_cause(record.folder_stays),
        before_edit=record.before_edit and _without_messages(record.before_edit),
    )


def _shareable_job(job: Job) -> Job:
    return replace(job, launch=job.launch.redacted())


def _shareable_maintenance(maintenance: Maintenance | None) -> Maintenance | None:
    return maintenance and replace(maintenance, run=redact(maintenance.run))


def _inconsistency(snapshot: Snapshot) -> str:
    for job_id, job in snapshot.records.jobs.items():
        if job.attempt and not job.attempt.placements:
            return f"{job_id} runs on no node"
    for name, node in snapshot.records.nodes.items():
        in_reset = node.phase in ("resetting", "failed")
        if in_reset and not (node.order and node.order.undo and (node.failure or node.phase != "failed")):
            return f"{name} is {node.phase}, but its reset is not described"
    return ""


def _shareable_record(record: NodeRecord) -> NodeRecord:
    return replace(
        record,
        policy=_shareable_policy(record.policy),
        dirty=record.dirty and tuple(map(_shareable_policy, record.dirty)),
        order=record.order and _shareable_order(record.order),
        failure=_shareable_status(record.failure),
        failed_checks=_shareable_results(record.failed_checks),
    )


def _shareable_results(results: tuple[CheckResult, ...]) -> tuple[CheckResult, ...]:
    return tuple(replace(each, output="") for each in results)


def _shareable_order(order: ResetOrder) -> ResetOrder:
    return replace(
        order,
        undo=tuple(replace(each, policy=_shareable_policy(each.policy)) for each in order.undo),
        target=_shareable_policy(order.target),
        maintenance=_shareable_maintenance(order.maintenance),
    )


def _shareable_policy(policy: Policy) -> Policy:
    return replace(
        policy, setup=redact(policy.setup), reset=redact(policy.reset), verify=redact(policy.verify)
    )


def _shareable_status(status: ResetStatus | None) -> ResetStatus | None:
    if status is None or status.state != "failed":
        return status
    return replace(status, message=f"the {status.stage} step failed", output="")
