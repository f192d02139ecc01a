"""What `jobs`, `nodes`, `pools` and `labels` show: the cluster as it stands."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from reconciler.model.hardware import DETECTED_LABELS
from reconciler.model.job_identity import record_of
from reconciler.model.jobs import Job
from reconciler.model.membership import policy_labels
from reconciler.model.names import natural_key
from reconciler.model.records import JobAttempt, JobRecord, Records
from reconciler.model.views import (
    JobProgress,
    JobState,
    JobView,
    LabelValueView,
    LabelView,
    NodeView,
    PoolView,
)
from reconciler.planning import queries
from reconciler.planning.nodes.goals import found_schedule
from reconciler.planning.nodes.node_info import all_taints, unusable_gpus
from reconciler.planning.world import World
from reconciler.reports.deferral_reasons import describe_next_run
from reconciler.reports.idle_notes import describe_mark, idle_note
from reconciler.reports.pending_reasons import PendingReasons, describe_replicas

_STATES: tuple[JobState, ...] = (
    "running",
    "stopping",
    "pending",
    "suspended",
    "succeeded",
    "failed",
    "cancelled",
)
STARTS_NEXT = "starts at the next apply"


def job_state(job: Job | None, record: JobRecord | None) -> JobState:
    if record and record.attempt and not (job and record.attempt.stranded):
        return "stopping" if record.attempt.stop else "running"
    if (
        record
        and record.outcome
        and (
            job is None
            or (job.run_hash == record.run_hash and job.uid in ("", record.uid, record.dropped_uid))
        )
    ):
        return record.outcome
    return "suspended" if job and (job.suspend or _is_stopped_idle(job, record)) else "pending"


def _is_stopped_idle(job: Job, record: JobRecord | None) -> bool:
    return record is not None and record.stopped_idle and record.run_hash == job.run_hash


def listed_jobs(world: World) -> set[str]:
    """Those in the repo, and removed ones whose processes still exist."""
    return world.jobs.keys() | {job_id for job_id, record in world.records.jobs.items() if record.attempt}


def count_states(world: World) -> dict[JobState, int]:
    counts = Counter(
        job_state(world.jobs.get(each), world.records.jobs.get(each)) for each in listed_jobs(world)
    )
    return {state: counts[state] for state in _STATES}


def job_views(world: World, job_ids: Iterable[str], stepped: World) -> Iterator[JobView]:
    """Reasons come from `stepped`: the same cluster after one more step, which gives out the room that is free."""
    reasons = PendingReasons(stepped)
    for job_id in sorted(job_ids, key=natural_key):
        job = world.jobs.get(job_id)
        record = world.records.jobs.get(job_id) or JobRecord(0, job.run_hash if job else "", 0)
        state, attempt = job_state(job, record), record.attempt
        attempt = None if state == "pending" else attempt  # a stranded one
        finished = state in ("succeeded", "failed", "cancelled")
        reason = record.message if finished else (attempt and attempt.stop) or ""
        if attempt and not reason:
            reason = _start_note(world, attempt)
        if state in ("running", "suspended"):
            reason = reason or idle_note(job, record)
        if job and state == "pending":
            then = stepped.records.jobs.get(job_id, record)
            starts = then.attempt and not then.attempt.stranded
            reason = STARTS_NEXT if starts else reasons.of(job_id, job, then).reason
        next_run = stepped.records.jobs.get(job_id, record).next_run
        if (finished or state == "suspended") and next_run is not None:
            reason = f"{reason}; {describe_next_run(world, next_run)}".removeprefix("; ")
        placements = attempt.placements if attempt else record.last_placements if finished else ()
        serving = [
            (world.replica(each.node, attempt.serial, rank), each.node)
            for rank, each in enumerate(placements)
            if attempt and job and job.launch.ports and each.node in world.reports
        ]
        request = attempt.request if attempt else world.jobs[job_id].terms.request
        replicas = len(placements) or world.jobs[job_id].terms.replicas
        yield JobView(
            job_id,
            state,
            record.attempts,
            record.exit_code,
            placements,
            describe_replicas(replicas, request),
            reason,
            attempt.started_at if attempt else record.last_started_at if finished else None,
            record.ended_at if finished else None,
            tuple(status.ports if status else {} for status, _ in serving),
            tuple((status and status.address) or world.reports[node].address for status, node in serving),
            world.owner_of(job_id),
            job.after if job else (),
            next_run,
            None,
            "",
            record.last_duration if finished else None,
            record.failed_rank if state == "failed" else None,
        )


def job_progress(job: Job, records: Records) -> JobProgress:
    """From the records alone. A job that has just been put in another's place is pending."""
    record = record_of(job, records)
    progress = JobProgress(job.id, job_state(job, record), record.attempts if record else 0, None, job.owner)
    if record and progress.has_finished:
        rank = record.failed_rank if progress.state == "failed" else None
        return replace(progress, exit_code=record.exit_code, next_run=record.next_run, failed_replica=rank)
    if record and record.attempt and record.attempt.idle_for and record.is_running:
        return replace(progress, idle=describe_mark(job, record.attempt.idle_for))
    return progress


def _start_note(world: World, attempt: JobAttempt) -> str:
    """Empty once every replica's command has begun."""
    for rank, each in enumerate(attempt.placements):
        status = world.replica(each.node, attempt.serial, rank) if each.node in world.reports else None
        if status and status.starting:
            return f"starting: {status.message}".removesuffix(": ")
    return ""


def node_view(world: World, name: str) -> NodeView:
    report, record = world.reports[name], world.records.nodes.get(name)
    ours = record.labels if record and report.serial < record.serial else report.carried_labels
    return NodeView(
        name,
        (record.pool or None) if record else None,
        report.ready,
        bool(record and record.cordoned) or world.goals[name].operator_cordon or report.cordoned,
        record.policy.schedule if record else found_schedule(world.desired, report),
        dict(sorted((report.own_labels() | ours).items())),
        tuple(map(str, all_taints(report, record.taints if record else ()))),
        ("lost" if record.lost else record.phase) if record else "unmanaged",
        len(report.hardware.gpus),
        queries.gpus_used_on(world, name),
        unusable_gpus(report, record, world.goals[name]) if record else {},
        tuple(sorted(world.attempts_on.get(name, ()), key=natural_key)),
        report.agent_version,
        report.low_disk or None,
        report.enforces,
        tuple(each.name for each in record.failed_checks) if record else (),
        bool(record and record.closed_by_checks),
    )


def pool_views(world: World) -> Iterator[PoolView]:
    members: defaultdict[str, list[NodeView]] = defaultdict(list)
    for name, goal in world.goals.items():
        view = node_view(world, name)
        if pool_name := view.pool or (goal.pool and goal.pool.name):
            members[pool_name].append(view)
    for name in sorted(world.desired.pools, key=natural_key):
        pool, nodes = world.desired.pools[name], members[name]
        labels = pool.labels | (policy_labels(world.desired.cluster, pool.policy) if pool.policy.name else {})
        yield PoolView(
            name,
            tuple(f"{key}={value}" for key, value in sorted(labels.items())),
            tuple(map(str, pool.taints)),
            pool.policy.schedule,
            pool.policy.name or None,
            pool.quota_group,
            len(nodes),
            sum(
                node.cordoned or not node.ready or bool(node.low_disk) or node.closed_by_checks
                for node in nodes
            ),
            sum(node.gpus for node in nodes),
            round(sum(node.gpus_used for node in nodes), 3),
            dict(Counter(node.schedule for node in nodes if node.schedule != pool.policy.schedule)),
        )


def label_views(world: World) -> Iterator[LabelView]:
    desired = world.desired
    nodes: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    pools: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, report in world.reports.items():
        goal = world.goals[name]
        for key, value in (report.own_labels() | (goal.labels if goal.pool else {})).items():
            nodes[key][value].append(name)
    for pool in desired.pools.values():
        for key, value in (desired.cluster.labels | pool.labels).items():
            pools[key][value].append(pool.name)
    for name, settings in desired.nodes.items():
        for key, value in settings.labels.items() if name not in world.reports else ():
            nodes[key][value].append(name)
    users = _users(world)
    declared = desired.label_types.keys() - DETECTED_LABELS.keys()
    for key in sorted(nodes.keys() | pools.keys() | users.keys() | declared):
        values = tuple(
            LabelValueView(value, tuple(nodes[key][value]), tuple(sorted(pools[key][value])))
            for value in sorted(nodes[key].keys() | pools[key].keys(), key=natural_key)
        )
        label_type = desired.label_types[key].name if key in desired.label_types else None
        if key in (desired.cluster.schedule_label, desired.cluster.placement_label):
            label_type = label_type or "string"
        using = tuple(sorted(users.get(key, ()), key=natural_key))
        yield LabelView(key, label_type, key in DETECTED_LABELS, values, using, not using)


def _users(world: World) -> dict[str, set[str]]:
    """By label key, the jobs and pools that select on it."""
    users: defaultdict[str, set[str]] = defaultdict(set)
    for requirement in world.desired.cluster.default_constraints:
        users[requirement.key].add("jobDefaults")
    for pool in world.desired.pools.values():
        for requirement in pool.selector or ():
            users[requirement.key].add(f"pool {pool.name}")
    for job_id, job in world.jobs.items():
        for key in filter(None, (job.terms.same_label, *(each.key for each in job.terms.constraints))):
            users[key].add(job_id)
    return users
