"""Reads a snapshot into a survey, with each node as its record has it, so that none needs a transition."""

from collections import Counter

from reconciler.model.desired import SimulatedMachine
from reconciler.model.names import natural_key
from reconciler.model.observed import Observed
from reconciler.model.policy import DEFAULT_COMPUTE_POLICY, NO_POLICY, Policy
from reconciler.model.records import NodeRecord
from reconciler.repo.importing.grouping import UnpooledNode, group_into_pools
from reconciler.repo.importing.running_jobs import survey_jobs
from reconciler.repo.importing.survey import (
    FoundNode,
    FoundPool,
    Survey,
    infer_policy_keys,
    known_schedule,
    plain_policy,
    policy_keys,
)

_HELD = "unfinished-transition"


def survey_snapshot(observed: Observed) -> Survey:
    records = observed.records.nodes
    survey = Survey(observed.target.cluster)
    if records:
        shown = ((each.labels, each.policy.schedule, each.policy.placement) for each in records.values())
        survey.keys = infer_policy_keys(shown)
        _survey_records(survey, observed)
    else:
        survey.keys = policy_keys(report.labels for report in observed.nodes.values())
        _survey_reports(survey, observed)
    for name, report in observed.nodes.items():
        # To the local back end, a SimulatedNode would take the place of the real machine.
        if report.hardware.simulated or observed.target.backend != "local":
            schedule = {key: value for key, value in report.labels.items() if key == survey.keys[0]}
            reported = {key: value for key, value in schedule.items() if known_schedule(value)}
            survey.machines[name] = SimulatedMachine(
                report.hardware, survey.settable(report.labels) | reported
            )
    survey_jobs(survey, observed)
    return survey


def _survey_records(survey: Survey, observed: Observed) -> None:
    """Nodes of one pool that differ, as in the middle of a rollout, go into pools of their own."""
    pools: dict[tuple[object, ...], FoundPool] = {}
    for name in sorted(observed.records.nodes, key=natural_key):
        record = observed.records.nodes[name]
        pool, policy, maintenance_id = record.pool or "imported", record.policy, record.maintenance_id
        if record.dirty is not None or not _can_be_written(policy):
            # A maintenance that is due but is only a placeholder leaves a node as it is.
            pool, maintenance_id = f"{pool}-held", f"{_HELD}-{observed.records.counters.serial}"
            policy = policy if _can_be_written(policy) else NO_POLICY
            survey.remark("nodes part-way through a transition are held in a pool of their own", name)
        elif not record.pool and policy == NO_POLICY and not record.cordoned:
            continue  # it is about to be released
        found = FoundPool(
            pool, policy, group=record.group, rollout=record.rollout, maintenance_id=maintenance_id
        )
        found = pools.setdefault((pool, policy, record.group, record.rollout, maintenance_id), found)
        state = _state(record)
        if state:
            survey.remark("nodes that are out of service stay so, by the `state` of their Node", name)
        found.nodes.append(FoundNode(name, survey.settable(record.labels), record.taints, state))
    survey.pools = sorted(pools.values(), key=lambda each: -len(each.nodes))  # the largest keeps the name
    for name, count in Counter(pool.name for pool in survey.pools).items():
        if count > 1:
            survey.remark("pools whose nodes differ in policy or maintenance are split", name)


def _can_be_written(policy: Policy) -> bool:
    """One that is known only by a node's label lacks what a GpuPolicy would fill in."""
    if policy.schedule in DEFAULT_COMPUTE_POLICY:
        return policy.compute_policy is not None
    return policy.schedule != "mig" or bool(policy.mig_profiles)


def _state(record: NodeRecord) -> str | None:
    if not record.cordoned or record.dirty is not None:
        return None
    return "drained" if record.phase == "drained" else "cordoned"


def _survey_reports(survey: Survey, observed: Observed) -> None:
    """For a cluster to which nothing has been applied."""
    (key, placement_key), nodes = survey.keys, []
    for name in sorted(observed.nodes, key=natural_key):
        report = observed.nodes[name]
        labels = report.labels | report.carried_labels
        schedule = known_schedule(labels.get(key) or "default")
        if schedule is None or schedule == "mig":
            survey.remark(f"{key}={labels[key]} doesn't say enough, so these are left in no pool", name)
        else:
            policy = plain_policy(schedule, labels.get(placement_key)) if key in labels else NO_POLICY
            nodes.append(UnpooledNode(FoundNode(name, {}, ()), report.hardware, policy))
    survey.pools = group_into_pools(nodes)
