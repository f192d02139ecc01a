"""Why a job is pending, in one line: as `plan`, `jobs` and `explain` say it."""

from functools import cache, lru_cache

from reconciler.model.jobs import Job, Request, Terms
from reconciler.model.names import counted, first_few
from reconciler.model.plan import Pending
from reconciler.model.policy import MODE_TAKEN
from reconciler.model.quantities import format_cpu, format_duration, format_percent, format_size
from reconciler.model.records import JobRecord
from reconciler.model.selectors import Requirement
from reconciler.model.taints import Taint
from reconciler.planning import queries
from reconciler.planning.blockers import Blocker, Blockers, LimitInUse
from reconciler.planning.jobs.placeholders import is_placeholder
from reconciler.planning.world import World
from reconciler.reports.deferral_reasons import describe_next_run, describe_parents


@lru_cache(1024)
def describe_request(request: Request) -> str:
    parts = [describe_gpus(request)] if request.gpus else []
    if request.cpu:
        parts.append(f"{format_cpu(request.cpu)} CPU")
    if request.memory:
        parts.append(f"{format_size(request.memory)} memory")
    return ", ".join(parts) or "nothing"


def describe_replicas(replicas: int, request: Request) -> str:
    """What a whole job asks for."""
    if replicas == 1:
        return describe_request(request)
    if request.gpus or request.cpu or request.memory:
        return f"{replicas} x {describe_request(request)}"
    return f"{replicas} replicas"


def describe_gpus(request: Request) -> str:
    if request.mig_profile:
        return f"a {request.mig_profile} instance"
    gpus = counted(request.gpus, "GPU")
    if request.mode == "whole":
        return gpus
    part = format_size(request.gpu_memory) if request.gpu_memory else format_percent(request.gpu_memory_share)
    compute = f" and {format_percent(request.gpu_compute)} compute" if request.gpu_compute else ""
    return f"{part}{compute} of {'a GPU' if request.gpus == 1 else 'each of ' + gpus}"


def describe_exclusion(cause: queries.Cause, terms: Terms) -> str:
    """What the nodes are that it rules out."""
    if isinstance(cause, Requirement):
        return f"not `{cause}`"
    if isinstance(cause, Taint):
        return f"tainted `{cause}`"
    request = terms.request
    policies = " or ".join(schedule for schedule, mode in MODE_TAKEN.items() if mode == request.mode)
    return {
        "sameLabel": f"without the label `{terms.same_label}`",
        "policy": f"under a GPU policy other than {policies}",
        "gpus": f"too small for {describe_gpus(request)}",
        "cpu": f"too small for {format_cpu(request.cpu)} CPU",
        "memory": f"too small for {format_size(request.memory)} memory",
        "pods": "at the limit of Pods on a node",
        "service": "out of service, or waiting for a rollout",
        "checkpoint": "without its checkpoint",
        "agent": "with an agent too old to fetch its folder (upgrade the agent)",
    }[cause]


def format_gpu_hours(gpu_seconds: float) -> str:
    return "1 GPU-hour" if gpu_seconds == 3600 else f"{gpu_seconds / 3600:g} GPU-hours"


def time_until(world: World, at: float) -> str:
    return format_duration(max(round(at - world.now), 1))


class PendingReasons:
    """For a world that has just stepped. Jobs that are alike share a `Blocker`, which is put into words once."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._blockers = Blockers(world)
        at_pod_limit = _nodes_at_pod_limit(world)
        self._described = cache(lambda blocker, project: _describe(world, blocker, project, at_pod_limit))

    def of(self, job_id: str, job: Job, record: JobRecord) -> Pending:
        world = self._world
        if reason := _why_not_queued(world, job, record):
            return Pending(job_id, reason + _stranded_note(world, record), owner=job.owner)
        blocker = self._blockers.of(job_id, job, record)
        reason, placeable = self._described(blocker, job.project if blocker.limit else "")
        if blocker.reserved_for and blocker.cause in ("room", "hold"):
            reason += f"; {_describe_reserved(blocker)}"
        if blocker.on_probation:
            reason += f"; {_describe_probation(world, job, record)}"
        return Pending(
            job_id, reason + _stranded_note(world, record) if record.attempt else reason, placeable, job.owner
        )


def _stranded_note(world: World, record: JobRecord) -> str:
    if not (record.attempt and record.attempt.stranded):
        return ""
    nodes = first_few(world.updater.lost_nodes(record.attempt))
    return f"; its attempt on {nodes}, which is lost, goes on if that is back first"


def _why_not_queued(world: World, job: Job, record: JobRecord) -> str:
    if is_placeholder(job.launch.command):
        return "its command is a placeholder; fill it in from the original job"
    if record.next_run is not None:
        return describe_next_run(world, record.next_run)
    if record.awaits_parents:
        return describe_parents(world, job, record)
    is_stranded = record.attempt is not None and record.attempt.stranded
    if record.not_before is not None and is_stranded:
        return f"waits {time_until(world, record.not_before)}, as other lost nodes are coming back"
    if record.not_before is not None:
        ending = "it didn't run" if record.exit_code is None else f"exit code {record.exit_code}"
        wait = time_until(world, record.not_before)
        return f"backing off for {wait} after its last attempt ({record.message or ending})"
    if record.attempt and (not is_stranded or world.updater.silent_nodes(record.attempt)):
        silent = world.updater.silent_nodes(record.attempt)
        where = f" on {first_few(silent)}, from which there is no word" if silent else ""
        return f"waits for its last attempt to exit{where}"
    if world.paused:
        return f"nothing starts yet: {world.paused}"
    if record.claim:
        nodes = first_few(list(dict.fromkeys(each.node for each in record.claim.placements)))
        return f"starts on {nodes} once the room promised to it is free"
    return ""


def _describe_probation(world: World, job: Job, record: JobRecord) -> str:
    probation = record.probation
    if (unmet := world.prerequisites.unmet(job)) or not (probation and probation.until):
        return f"it is on probation and takes only free room, as {unmet}"
    failures, left = counted(probation.failures, "failed start"), time_until(world, probation.until)
    return f"after {failures} it is on probation, and takes only free room for another {left}"


def _describe(world: World, blocker: Blocker, project: str, at_pod_limit: list[str]) -> tuple[str, bool]:
    """The reason, and whether any node could ever take the job."""
    terms, home = blocker.terms, first_few(list(dict.fromkeys(blocker.checkpoint_on)))
    held = "; room is being held for it" if blocker.has_hold else ""
    if blocker.limit:
        return _describe_limit(blocker.limit, project), True
    if blocker.held_for:
        where = f" on {home}, where its checkpoint is," if home else ""
        return f"the free room{where} is held for {first_few(blocker.held_for)}", True
    if home and blocker.cause == "nodes":
        return f"waits for {home}, where its checkpoint is, to be back in service", True
    if home:
        return f"waits for room on {home}, where its checkpoint is{held}", True
    if blocker.cause == "nodes" and blocker.reserved_for:
        return _describe_reserved(blocker), True
    if blocker.cause == "nodes":
        return _describe_no_node(world, terms, blocker.needs_a_fill), queries.could_ever_fit(world, terms)
    if blocker.cause == "refusal":
        return f"the only free room is on {first_few(blocker.refused_by)}, which refused it", True
    if blocker.cause == "hold":
        return "starts at the next apply", True
    replicas = f"{terms.replicas} replicas of " if terms.replicas > 1 else ""
    nodes = counted(blocker.usable_nodes, "node")
    request = describe_request(terms.request)
    full = f" (at the Pod limit: {first_few(at_pod_limit)})" if at_pod_limit else ""
    old = "; others have an agent too old to fetch its folder" if blocker.needs_a_fill else ""
    return f"no room for {replicas}{request} on the {nodes} that it can use{full}{old}{held}", True


def _describe_reserved(blocker: Blocker) -> str:
    cause = "of its project's minRuntime" if blocker.terms.preemptible else "it isn't preemptible"
    reservations = first_few(blocker.reserved_for)
    return f"it may not borrow the GPUs of the reservation {reservations}, because {cause} and it might not end in time"


def _nodes_at_pod_limit(world: World) -> list[str]:
    def replicas_on(name: str) -> int:
        attempts = (world.records.jobs[job_id].attempt for job_id in world.attempts_on.get(name, ()))
        return sum(each.node == name for attempt in attempts if attempt for each in attempt.placements)

    limits = ((name, report.max_replicas) for name, report in world.reports.items())
    return [name for name, most in limits if most is not None and replicas_on(name) >= most]


def _describe_limit(limit: LimitInUse, project: str) -> str:
    if limit.field == "maxParallel":
        return f"its matrix is at its maxParallel of {limit.most}"
    in_use = f"{limit.used} of {limit.most} GPUs are in use"
    if limit.field == "limit":
        return f"it would take {limit.owner} past its limit: {in_use}"
    owner = "" if limit.owner == project else f" of {limit.owner}"
    return f"it isn't preemptible, and such jobs must stay within the quota{owner}: {in_use}"


def why_no_node_could_take(world: World, job: Job) -> str:
    """Empty if one could, once it is free and in service."""
    if queries.could_ever_fit(world, job.terms):
        return ""
    return _describe_no_node(world, job.terms, needs_a_fill=False)


def _describe_no_node(world: World, terms: Terms, needs_a_fill: bool) -> str:
    if not (in_pools := queries.nodes_in_pools(world)):
        return "no node is in a pool"
    found = [each for each in queries.exclusions(world, terms, (), needs_a_fill)[0] if each.first_for]
    if left := in_pools - sum(each.first_for for each in found):
        one = f"one `{terms.same_label}`" if terms.same_label else "one quota group"
        nodes = counted(left, "node")
        return f"{terms.replicas} replicas don't fit within {one} of the {nodes} that it can use, even empty"
    causes = (f"{each.first_for:,} {describe_exclusion(each.cause, terms)}" for each in found)
    full = [name for name, report in world.reports.items() if report.low_disk]
    is_cause = full and any(each.cause == "service" for each in found)
    disks = f" (a disk is nearly full: see `reconciler explain {full[0]}`)" if is_cause else ""
    closed = [name for name in world.reports if (x := world.records.nodes.get(name)) and x.closed_by_checks]
    if closed and any(each.cause == "service" for each in found):
        disks += f" (a health check fails: see `reconciler explain {closed[0]}`)"
    return f"no node can take it: {'; '.join(causes)}{disks}"
