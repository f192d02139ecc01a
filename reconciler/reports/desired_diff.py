"""What differs between two desired states, by pool, project and job. It needs no cluster."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Literal, TypeVar

from msgspec.structs import replace

from reconciler.model.calendar import Calendar
from reconciler.model.desired import (
    Cluster,
    DcgmExporter,
    DesiredState,
    FolderClaims,
    NodeSettings,
    PodSettings,
    Pool,
    Project,
    Reservation,
)
from reconciler.model.jobs import Job
from reconciler.model.names import natural_key
from reconciler.model.policy import HealthCheck, Policy, redact
from reconciler.model.quantities import format_duration, format_percent, format_size
from reconciler.model.review import FieldChange, RepoChange
from reconciler.model.value import MILLION
from reconciler.reports.pending_reasons import describe_request, format_gpu_hours

T = TypeVar("T")
Fields = dict[str, object]
"""Text is shown. Any other value, such as a command, is only compared."""


def changes(base: DesiredState, new: DesiredState, calendar: Calendar) -> list[RepoChange]:
    name = new.cluster.name
    reservation = partial(_reservation, describe=lambda at: calendar.describe(at, new.cluster.time_zone))
    return [
        *_compare("cluster", {name: base.cluster}, {name: new.cluster}, _cluster, lambda old, new: ""),
        *_compare("pool", base.pools, new.pools, _pool, _pool_disruption),
        *_compare("node", base.nodes, new.nodes, _node, _node_disruption),
        *_compare("project", base.projects, new.projects, _project, lambda old, new: ""),
        *_compare("reservation", base.reservations, new.reservations, reservation, lambda old, new: ""),
        *_compare("job", base.jobs, new.jobs, _job, _job_disruption),
    ]


def changes_sharing(base: DesiredState, new: DesiredState) -> bool:
    """Whether quotas, pools or fair-share settings differ, so that the same jobs might fare otherwise."""

    def settings(desired: DesiredState) -> object:
        projects = {
            name: replace(each, run_as="", members=(), allowed_mounts=None, notify=())
            for name, each in desired.projects.items()
        }
        pools = {name: replace(each, health_checks=()) for name, each in desired.pools.items()}
        return projects, pools, desired.cluster.fair_share

    return settings(base) != settings(new)


def _compare(
    kind: Literal["cluster", "pool", "node", "project", "reservation", "job"],
    base: Mapping[str, T],
    new: Mapping[str, T],
    fields: Callable[[T], Fields],
    disruption: Callable[[T | None, T | None], str],
) -> Iterator[RepoChange]:
    changed = (each for each in base.keys() | new.keys() if base.get(each) != new.get(each))
    for name in sorted(changed, key=natural_key):
        old, now = base.get(name), new.get(name)
        before, after = (fields(each) if each is not None and now is not None else {} for each in (old, now))
        differing = tuple(
            FieldChange(key, *(value if isinstance(value, str) else "" for value in pair))
            for key in after | before
            if (pair := (before.get(key, ""), after.get(key, "")))[0] != pair[1]
            and (old is not None or isinstance(pair[1], str))
        )
        if old is None or now is None:
            yield RepoChange(
                kind, name, "added" if old is None else "removed", differing, disruption(old, now)
            )
        elif differing or disruption(old, now):
            yield RepoChange(kind, name, "changed", differing, disruption(old, now))


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def _labels(labels: Mapping[str, str]) -> Fields:
    return {f"label {key}": value or '""' for key, value in sorted(labels.items())}


def _gpus(millionths: int | None) -> str:
    return "" if millionths is None else f"{millionths / MILLION:.6f}".rstrip("0").rstrip(".")


def _duration(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(seconds)


def _cluster(cluster: Cluster) -> Fields:
    return _labels(cluster.labels) | {
        "backend": cluster.backend or "",
        "kubernetes resources": cluster.kubernetes.resources if cluster.kubernetes else "",
        "kubernetes hook image": cluster.kubernetes.hook_image if cluster.kubernetes else "",
        "kubernetes folderClaims": _folder_claims(
            cluster.kubernetes.folder_claims if cluster.kubernetes else None
        ),
        "kubernetes dcgmExporter": _exporter(
            cluster.kubernetes.dcgm_exporter if cluster.kubernetes else None
        ),
        **_pod_settings(cluster.kubernetes.pods if cluster.kubernetes else None),
        "default constraints": _listed(cluster.default_constraints),
        "default tolerations": _listed(cluster.default_tolerations),
        "fairShare.maxWorkLost": format_gpu_hours(cluster.fair_share.max_work_lost),
        "fairShare.patience": format_duration(cluster.fair_share.patience),
        "fairShare.halfLife": _duration(cluster.fair_share.half_life),
        "timeZone": cluster.time_zone,
        "policy labels": f"{cluster.schedule_label}, {cluster.placement_label}",
    }


def _exporter(pods: DcgmExporter | None) -> str:
    return f"{pods.selector} in {pods.namespace}, port {pods.port}" if pods else ""


def _folder_claims(claims: FolderClaims | None) -> str:
    return f"{format_size(claims.size)} of {claims.storage_class or 'the default class'}" if claims else ""


def _pod_settings(pods: PodSettings | None) -> Fields:
    if pods is None:
        return {}
    secrets, extra = pods.pull_secrets, pods.extra_resources
    texts = {
        "runtimeClassName": pods.runtime_class,
        "imagePullSecrets": None if secrets is None else _listed(secrets),
        "serviceAccountName": pods.service_account,
        "extraResources": None if extra is None else _listed(f"{name}={extra[name]}" for name in extra),
    }
    return {f"kubernetes.{field}": text or "none" for field, text in texts.items() if text is not None}


def _policy(policy: Policy) -> Fields:
    return {
        "gpuPolicy": policy.name,
        "schedule": policy.schedule,
        "placement": policy.placement or "",
        "computePolicy": "" if policy.compute_policy is None else str(policy.compute_policy),
        "migProfiles": _listed(policy.mig_profiles),
        "setup hook": policy.setup,
        "reset hook": policy.reset,
        "verify hook": policy.verify,
        "hook timeout": policy.hook_timeout,
    }


def _pool(pool: Pool) -> Fields:
    rollout = pool.rollout
    share = rollout.max_unavailable_share
    return {
        "nodes": _listed(pool.nodes),
        "selector": _listed(pool.selector or ()),
        **_policy(pool.policy),
        **_labels(pool.labels),
        "taints": _listed(pool.taints),
        "quotaGroup": pool.quota_group,
        "maintenance": pool.maintenance.id if pool.maintenance else "",
        "maintenance command": pool.maintenance.run if pool.maintenance else (),
        **_health_checks(pool.health_checks),
        "maxUnavailable": format_percent(share) if share else str(rollout.max_unavailable),
        "drainTimeout": f"{format_duration(rollout.drain_timeout)}, then {rollout.on_timeout}",
        "window": f"{window.cron} for {format_duration(window.duration)}"
        if (window := rollout.window)
        else "",
        "ignoreProcesses": _listed(rollout.ignore_processes),
        **_pod_settings(pool.pods),
    }


def _health_checks(checks: Iterable[HealthCheck]) -> Fields:
    found: Fields = {}
    for each in checks:
        times = f"every {format_duration(each.interval)}, for at most {format_duration(each.timeout)}"
        found |= {
            f"health check {each.name}": times,
            f"command of the health check {each.name}": redact(each.run),
        }
    return found


def _pool_disruption(old: Pool | None, new: Pool | None) -> str:
    if old is None or not (old.nodes or old.selector is not None):
        return ""
    how = "drained of our jobs" if old.policy.leaves_nothing_to_undo else "drained and reset"
    leaving = f"{how}, unless a pool with the same policy takes them"
    if new is None:
        return f"its nodes are {leaving}"
    maintained = new.maintenance and not (old.maintenance and old.maintenance.id == new.maintenance.id)
    if maintained or not old.policy.same_setup(new.policy):
        return "each of its nodes is drained and reset" + ", inside its window" * bool(new.rollout.window)
    effects = [_eviction(old, new)]
    if old.selector != new.selector or not set(old.nodes) <= set(new.nodes):
        effects.append(f"nodes that no longer match are {leaving}")
    return "; ".join(filter(None, effects))


def _eviction(old: Pool | NodeSettings | None, new: Pool | NodeSettings) -> str:
    added = [each for each in new.taints if each.effect == "NoExecute" and not (old and each in old.taints)]
    return f"jobs that don't tolerate {_listed(added)} are stopped" if added else ""


def _node(node: NodeSettings) -> Fields:
    return _labels(node.labels) | {
        "taints": _listed(node.taints),
        "disabledGpus": _listed(node.disabled_gpus),
        "state": node.state,
    }


def _node_disruption(old: NodeSettings | None, new: NodeSettings | None) -> str:
    if new and new.state == "drained" and not (old and old.state == "drained"):
        return "it is drained"
    return _eviction(old, new) if new else ""


def _project(project: Project) -> Fields:
    return {
        **{f"quota in {group}": _gpus(amount) for group, amount in sorted(project.quota.items())},
        "weight": _gpus(project.weight),
        "limit": _gpus(project.limit),
        **{f"limit in {group}": _gpus(amount) for group, amount in sorted(project.group_limits.items())},
        "parent": project.parent,
        "notify": _listed(project.notify),
        "runAs": project.run_as,
        "minRuntime": _duration(project.min_runtime or None),
        "idleTimeout": _duration(project.idle_timeout),
        "maxPriority": "" if project.max_priority is None else str(project.max_priority),
        **{f"access of {name}": "member" for name in project.members},
        "allowedMounts": _allowed_mounts(project),
    }


def _allowed_mounts(project: Project) -> str:
    if project.allowed_mounts is None:
        return ""
    named = (
        (each.source or f"claim {each.claim}") + " (read-only)" * each.read_only
        for each in project.allowed_mounts
    )
    return _listed(named) or "nothing"


def _reservation(reservation: Reservation, describe: Callable[[float], str]) -> Fields:
    return {
        "project": reservation.project,
        "gpus": str(reservation.gpus),
        "start": describe(reservation.start),
        "end": describe(reservation.end),
        "constraints": _listed(reservation.constraints),
    }


def _job(job: Job) -> Fields:
    terms = job.terms
    return {
        "resources": describe_request(terms.request),
        "replicas": str(terms.replicas) if terms.replicas > 1 else "",
        "sameLabel": terms.same_label,
        "constraints": _listed(terms.constraints),
        "tolerations": _listed(terms.tolerations),
        "priority": str(terms.priority or ""),
        "preemptible": "" if terms.preemptible else "false",
        "timeout": _duration(terms.timeout),
        "checkpointEvery": _duration(terms.checkpoint_every),
        "after": _listed(job.after),
        "cron": job.cron,
        "restart": "" if job.restart == "never" else job.restart,
        "suspend": "true" if job.suspend else "",
        "maxParallel": str(job.max_parallel or ""),
        "notify": _listed(job.notify),
        "maxRetries": job.max_retries,
        "gracePeriod": job.grace_period,
    } | {field: (getattr(job.launch, field),) for field in job.launch.__struct_fields__}


def _job_disruption(old: Job | None, new: Job | None) -> str:
    if old is None or old.suspend:
        return ""
    if new is None or new.suspend:
        return "stopped if it is running"
    if old.run_hash != new.run_hash:
        return "restarted if it is running" + ", and run again if it has finished" * (not new.cron)
    if not set(new.terms.constraints) <= set(old.terms.constraints):
        return "restarted if its node fails the new constraints"
    return ""
