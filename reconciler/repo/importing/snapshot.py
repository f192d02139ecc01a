"""Reads a snapshot into a survey, with each node as its record has it, so that none needs a transition."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

from reconciler.model import mig
from reconciler.model.desired import DEFAULT_GROUP
from reconciler.model.errors import BadValue
from reconciler.model.hardware import DETECTED_LABELS
from reconciler.model.jobs import Request, project_of
from reconciler.model.names import natural_key
from reconciler.model.observed import Observed
from reconciler.model.policy import DEFAULT_COMPUTE_POLICY, NO_POLICY, PLACEHOLDER, Policy
from reconciler.model.quantities import format_cpu, format_duration, format_percent
from reconciler.model.records import JobAttempt
from reconciler.model.selector_syntax import parse_selector
from reconciler.model.value import MILLION
from reconciler.repo.documents.job import JobSpec
from reconciler.repo.importing.grouping import UnpooledNode, group_into_pools
from reconciler.repo.importing.survey import FoundNode, FoundPool, Survey, plain_policy
from reconciler.repo.writing.yaml_text import DocumentData, as_number, document, section, size_text

_HELD = "unfinished-transition"
_HUNDREDTHS = 100


def survey_snapshot(observed: Observed) -> Survey:
    records = observed.records.nodes
    survey = Survey(observed.target.cluster, observed.target.backend)
    if records:
        shown = ((each.labels, each.policy.schedule, each.policy.placement) for each in records.values())
        survey.infer_keys(shown)
        _survey_records(survey, observed)
    else:
        survey.detect_ack_keys(report.labels for report in observed.nodes.values())
        _survey_reports(survey, observed)
    for name, report in observed.nodes.items():
        # To the local back end, a SimulatedNode would take the place of the real machine.
        if report.hardware.simulated or observed.target.backend != "local":
            survey.add_machine(name, report.hardware, report.labels)
    _survey_jobs(survey, observed)
    for name in observed.records.counters.reservations:
        survey.remark("reservations are left out", name)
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
        settings = pool, policy, record.group, record.rollout, maintenance_id
        found, state = pools.setdefault(settings, FoundPool(*settings)), None
        if record.cordoned and record.dirty is None:
            state = "drained" if record.phase == "drained" else "cordoned"
            survey.remark("nodes that are out of service stay so, by the `state` of their Node", name)
        found.nodes.append(FoundNode(name, survey.settable(record.labels), record.taints, state))
    survey.pools = sorted(pools.values(), key=lambda each: -len(each.nodes))  # the largest keeps the name
    for pool in sorted({x.pool for name, x in observed.records.nodes.items() if _has_checks(observed, name)}):
        survey.remark("a snapshot has no `healthChecks`: add them to these pools", pool)
    for each in survey.pools:
        if each.rollout.window:
            survey.remark(
                "a snapshot has no `timeZone`: add it, or these pools' windows are in UTC", each.name
            )
    for name, count in Counter(pool.name for pool in survey.pools).items():
        if count > 1:
            survey.remark("pools whose nodes differ in policy or maintenance are split", name)


def _has_checks(observed: Observed, name: str) -> bool:
    report = observed.nodes.get(name)
    return bool(observed.records.nodes[name].failed_checks or (report and report.checks))


def _can_be_written(policy: Policy) -> bool:
    """One that is known only by a node's label lacks what a GpuPolicy would fill in."""
    if policy.schedule in DEFAULT_COMPUTE_POLICY:
        return policy.compute_policy is not None
    return policy.schedule != "mig" or bool(policy.mig_profiles)


def _survey_reports(survey: Survey, observed: Observed) -> None:
    """For a cluster to which nothing has been applied."""
    (key, placement_key), nodes = survey.keys, []
    for name in sorted(observed.nodes, key=natural_key):
        report = observed.nodes[name]
        labels = report.labels | report.carried_labels
        if (policy := plain_policy(labels.get(key) or "default", labels.get(placement_key))) is None:
            survey.remark(f"{key}={labels[key]} doesn't say enough, so these are left in no pool", name)
        else:
            policy = policy if key in labels else NO_POLICY
            nodes.append(UnpooledNode(FoundNode(name, {}, ()), report.hardware, policy))
    survey.pools = group_into_pools(nodes)


def _survey_jobs(survey: Survey, observed: Observed) -> None:
    """A placeholder can't start again. So none is preemptible, and each quota is what its project uses."""
    used: defaultdict[str, defaultdict[str, Fraction]] = defaultdict(lambda: defaultdict(Fraction))
    for job_id in sorted(observed.records.jobs, key=natural_key):
        record, project = observed.records.jobs[job_id], project_of(job_id)
        amounts = used[project]
        attempt = record.attempt if record.attempt and not record.attempt.stop else None
        for group, amount in _charges(observed, attempt) if attempt else ():
            amounts[group] += amount
        if job_id in observed.records.submissions:
            survey.remark("jobs from `reconciler run` are left out, since an apply leaves them alone", job_id)
        elif attempt:
            survey.jobs.setdefault(project, []).append(_job(survey, observed, job_id, attempt))
        elif record.is_over:
            survey.remark("finished jobs are left out, and stay finished if put back within 30 days", job_id)
        else:
            survey.remark("jobs that aren't running are left out", job_id)
    spare = _capacity(survey, observed)
    for project, amounts in used.items():
        quota = {}
        for group, amount in sorted(amounts.items()):
            if hundredths := min(math.ceil(amount * _HUNDREDTHS), spare[group]):
                spare[group] -= hundredths
                quota[group] = Decimal(hundredths) / _HUNDREDTHS
        stated = quota[DEFAULT_GROUP] if list(quota) == [DEFAULT_GROUP] else quota
        survey.projects.append(document("Project", project, {"quota": stated}))
    if used:
        survey.remark("a snapshot has no quotas, so each project's is what it uses now")
    if observed.records.submissions:
        survey.remark("a snapshot has no `members`: add them, or people lose access to their jobs")


def _job(survey: Survey, observed: Observed, job_id: str, attempt: JobAttempt) -> DocumentData:
    project, _, name = job_id.partition("/")
    nodes = [observed.records.nodes.get(each.node) for each in attempt.placements]
    constraints = [text for text in attempt.constraints if _needs_no_schema(text)]
    if len(constraints) < len(attempt.constraints):
        survey.remark("constraints that need a LabelSchema's types are left out", job_id)
    usual_grace = attempt.grace_period == JobSpec.model_fields["grace_period"].default
    spec = {
        "project": project,
        "command": [PLACEHOLDER, attempt.run_hash],
        "resources": section(_resources(attempt.request)),
        "replicas": len(attempt.placements) if len(attempt.placements) > 1 else None,
        "constraints": constraints,
        "tolerations": sorted({str(taint) for node in nodes if node for taint in node.taints}),
        "preemptible": False,
        "gracePeriod": None if usual_grace else format_duration(attempt.grace_period),
    }
    return document("Job", name, spec)


def _needs_no_schema(constraint: str) -> bool:
    try:
        parse_selector(constraint, DETECTED_LABELS)
    except BadValue:
        return False
    return True


def _resources(request: Request) -> dict[str, object]:
    share = format_percent(request.gpu_memory_share) if request.gpu_memory_share else None
    return {
        "gpus": None if request.mig_profile else request.gpus or None,
        "gpuMemory": size_text(request.gpu_memory) or share,
        "gpuCompute": format_percent(request.gpu_compute) if request.gpu_compute else None,
        "migProfile": request.mig_profile or None,
        "cpu": as_number(format_cpu(request.cpu)) or None,
        "memory": size_text(request.memory),
    }


def _charges(observed: Observed, attempt: JobAttempt) -> Iterator[tuple[str, Fraction]]:
    """GPUs, with the quota group that they count in."""
    request = attempt.request
    for placement in attempt.placements:
        record, report = observed.records.nodes.get(placement.node), observed.nodes.get(placement.node)
        if record is None or report is None:
            continue
        for gpu in (each for index, each in enumerate(report.hardware.gpus) if index in placement.gpus):
            if request.mig_profile and (part := mig.compute_share(gpu, request.mig_profile)):
                yield record.group, part
            else:
                share = Fraction(max(request.gpu_memory_share, request.gpu_compute), MILLION)
                yield record.group, max(share, Fraction(request.gpu_memory, gpu.memory or 1)) or Fraction(1)


def _capacity(survey: Survey, observed: Observed) -> Counter[str]:
    """In hundredths of a GPU. Rounding quotas up must not take them past it."""
    capacity: Counter[str] = Counter()
    for pool in survey.pools:
        reports = (observed.nodes.get(node.name) for node in pool.nodes)
        capacity[pool.group] += sum(len(each.hardware.gpus) for each in reports if each) * _HUNDREDTHS
    return capacity
