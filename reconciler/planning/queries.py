"""Read-only questions about a `World`, answered in plain values.

The scheduler keeps sets of nodes as bit masks and amounts of GPU as integers in a unit of its own. This module turns
them into names, counts and GPUs, so that reports and the node steps need not know either. Nothing here changes a
decision. The sections are: projects, running jobs, which nodes a job can use, and the queue.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from math import inf
from typing import Literal, NamedTuple

from msgspec.structs import replace

from reconciler.model.desired import Reservation
from reconciler.model.gpu_map import GpuPiece
from reconciler.model.jobs import Job, Request, Terms, project_of
from reconciler.model.selectors import Requirement
from reconciler.model.taints import Taint
from reconciler.model.views import Standing
from reconciler.planning.blockers import kept_out_by
from reconciler.planning.jobs.share_history import past_use, weight_factor
from reconciler.planning.world import World
from reconciler.scheduling.accounts import Account, Limit
from reconciler.scheduling.displacement import cost
from reconciler.scheduling.eligibility import candidates, eligible_nodes
from reconciler.scheduling.placement import has_room
from reconciler.scheduling.queue import order_of
from reconciler.scheduling.resources import Allocation, FreeResources, NodeType

# Projects


def gpus_in_service(world: World) -> dict[str, float]:
    """By quota group."""
    return {group: world.gpus(world.state.nodes.gpus_in(group)) for group in world.state.accounts.roots}


def gpus_allocated(world: World) -> float:
    return world.gpus(world.state.charged)


def standings(world: World) -> Iterator[Standing]:
    """Of every project in every quota group. A department comes before its projects, and is their sum."""
    return _standings(world, world.state.accounts.all)


def job_standings(world: World, job_id: str) -> Iterator[Standing]:
    """Of its project and the departments above, in the groups where it runs or could, or else has a stake."""
    state, job = world.state, world.jobs.get(job_id)
    leaves, booking = state.accounts.by_project.get(project_of(job_id), {}), state.bookings.get(job_id)
    groups = [booking.account.group] if booking else list(state.nodes.scopes(job.terms)) if job else []
    groups = groups or [group for group, leaf in leaves.items() if leaf.quota or leaf.used]
    promised, stopping = gpus_changing_hands(world, "claimed"), gpus_changing_hands(world, "stopping")
    for each in _standings(world, (account for group in groups for account in leaves[group].path)):
        key = each.name, each.group
        yield replace(each, promised=promised.get(key, 0.0), stopping=stopping.get(key, 0.0))


def _standings(world: World, accounts: Iterable[Account]) -> Iterator[Standing]:
    shares = world.state.fair_shares()
    for account in accounts:
        if account.parent and account.parent.name != account.name:  # not a department's own jobs
            used, quota, share = map(world.gpus, (account.used, account.quota, shares.of(account)))
            limit = min((world.gpus(each.most) for each in account.own_limits), default=None)
            history = past_use(world, account), weight_factor(account)
            yield Standing(account.name, account.group, used, quota, share, limit, *history)


def gpus_used(world: World) -> dict[tuple[str, str], float]:
    """The `used` of each standing, by name and group. It is cheap, as it needs no fair shares."""
    departments_last = reversed(world.state.accounts.all)  # so that their sums replace their own jobs
    return {(each.name, each.group): world.gpus(each.used) for each in departments_last}


def gpus_changing_hands(world: World, state: Literal["claimed", "stopping"]) -> dict[tuple[str, str], float]:
    """What is promised to each project, or is held by its stopping jobs. Keys are as in `gpus_used`."""
    found = Counter[tuple[str, str]]()
    for booking in (world.state.stopping if state == "stopping" else world.state.bookings).values():
        if booking.state == state:
            found.update({(each.name, each.group): booking.charge for each in booking.account.path})
    return {key: world.gpus(amount) for key, amount in found.items()}


class Overrun(NamedTuple):
    """A quota or a limit that one more job would pass."""

    field: Literal["quota", "limit"]
    project: str
    group: str
    needed: int  # whole GPUs


def overruns(world: World, job: Job) -> Iterator[Overrun]:
    state = world.state
    for group, scope in state.nodes.scopes(job.terms).items():
        account = state.accounts.by_project[job.project][group]
        for each in (*account.limits, Limit("quota", job.project, account.quota, account.used)):
            if (needed := each.used + scope.charge) > each.most and each.field != "maxParallel":
                yield Overrun(each.field, each.owner, group, -(-needed // state.unit))


class ReservationUse(NamedTuple):
    terms: Reservation
    used: float
    kept: dict[str, float]  # by group, from jobs that couldn't be displaced in time, once any such have left
    missing: float


def reservation_uses(world: World) -> Iterator[ReservationUse]:
    """Of those that haven't ended."""
    state = world.state
    for each in state.reservations.coming:
        kept, missing = Counter[str](), each.missing
        for node, amount in each.kept.items():
            kept[node.group or ""] += amount
        for node in state.capacity.nodes_in(each.nodes & state.nodes.open) if missing else ():
            taken = min(missing, node.type.free_gpus(node.empty) - each.kept.get(node, 0))
            kept[node.group or ""] += taken
            missing -= taken
        used = each.terms.gpus - world.gpus(each.unused) if each.terms.start <= world.now else 0
        by_group = {group: world.gpus(amount) for group, amount in kept.items()}
        yield ReservationUse(each.terms, round(used, 6), by_group, world.gpus(each.missing))


# Running jobs


class RunningJob(NamedTuple):
    id: str
    terms: Terms
    preemptible: bool  # by its terms, or because it no longer fits its project's quota
    work_at_risk: float  # GPU-seconds, as the choice of victims weighs them
    timeout_at: float


def running_on(world: World, node: str) -> list[RunningJob]:
    """The jobs on a node that haven't been told to stop."""
    return [
        RunningJob(
            each.id,
            each.job.terms,
            world.state.is_preemptible(each),
            cost(each, world.now),
            each.started_at + (each.job.terms.timeout or inf),
        )
        for each in world.running_on(node)
    ]


def placed_jobs(world: World) -> Iterable[str]:
    """Those that run, or have room promised."""
    return world.state.bookings.keys()


def gpus_of(world: World, job_id: str) -> float:
    """What a job that is running or stopping is charged."""
    booking = world.state.stopping.get(job_id) or world.state.bookings.get(job_id)
    return world.gpus(booking.charge) if booking else 0


def gpu_seconds_at_risk(world: World, job_id: str) -> float:
    """What stopping a job now would lose."""
    booking = world.state.bookings.get(job_id)
    return booking.seconds_at_risk(world.now) * booking.gpus if booking else 0.0


def gpus_used_on(world: World, node: str) -> float:
    return world.gpus(sum(allocation.charge for _, _, allocation in _replicas_on(world, node)))


def gpu_pieces(world: World, node: str) -> tuple[tuple[GpuPiece, ...], ...]:
    """For each GPU of a node, the jobs on it and its free MIG instances."""
    unit, slots = world.state.unit, world.state.nodes.by_name[node].type.slots
    by_slot: list[list[GpuPiece]] = [[] for _ in slots]
    for job_id, is_stopping, allocation in _replicas_on(world, node):
        for at, memory, compute in allocation.slots:
            share = world.gpus(max(memory, compute) * slots[at].worth // unit)
            by_slot[at].append(GpuPiece(job_id, share, slots[at].profile or None, is_stopping))
    by_gpu: list[list[GpuPiece]] = [[] for _ in world.reports[node].hardware.gpus]
    for slot, pieces in zip(slots, by_slot, strict=True):
        if slot.profile and not pieces:
            pieces.append(GpuPiece(None, world.gpus(slot.worth), slot.profile))
        by_gpu[slot.gpu] += sorted(pieces, key=lambda each: each.job or "")
    return tuple(map(tuple, by_gpu))


def _replicas_on(world: World, name: str) -> Iterator[tuple[str, bool, Allocation]]:
    """Those whose processes exist: the job, whether it is stopping, and what the replica has."""
    state, node = world.state, world.state.nodes.by_name[name]
    for booking, replicas in (state.on_node[node] | state.stopping_on.get(node, {})).items():
        if booking.state != "claimed":
            yield from ((booking.id, booking.state == "stopping", each.allocation) for each in replicas)


def has_unusable_gpus(world: World, node: str) -> bool:
    info = world.state.nodes.info(world.state.nodes.by_name[node])
    return bool(info and info.unusable)


def displacing_claims_on(world: World, node: str) -> list[str]:
    """The jobs that are about to start on a node, and for which others were stopped."""
    here = world.state.on_node[world.state.nodes.by_name[node]]
    return sorted(each.id for each in here if each.state == "claimed" and each.protected)


def forced_preemptible(world: World) -> set[str]:
    """The running jobs with `preemptible: false` that count as preemptible, as they no longer fit a quota."""
    tops = (top for root in world.state.accounts.roots.values() for top in root.children)
    return {each.id for top in tops for each in world.state.excess(top) if each.state == "running"}


def unmet_constraints(world: World) -> Iterator[tuple[str, Requirement, list[str]]]:
    """Each running job with a constraint that some of its nodes no longer meet, and those nodes."""
    labels, defaults = world.state.nodes.labels, world.desired.cluster.default_constraints
    for job_id, booking in world.state.bookings.items():
        for requirement in booking.job.terms.constraints + defaults if booking.state == "running" else ():
            if (matching := labels.matching(requirement)) & booking.mask != booking.mask:
                yield job_id, requirement, [each.name for each in booking.nodes() if not each.bit & matching]


# Which nodes a job can use

Shortage = Literal["policy", "gpus", "cpu", "memory", "pods"]
Cause = Requirement | Taint | Shortage | Literal["sameLabel", "service", "checkpoint", "agent"]


class Exclusion(NamedTuple):
    """A condition that rules out nodes in pools."""

    cause: Cause
    nodes: int  # that fail it
    first_for: int  # those of them that fail no earlier condition


def nodes_in_pools(world: World) -> int:
    return sum(world.state.nodes.groups.values()).bit_count()


def exclusions(
    world: World, terms: Terms, checkpoint_on: tuple[str, ...] = (), needs_a_fill: bool = False
) -> tuple[list[Exclusion], dict[Shortage, int]]:
    """What rules out nodes whatever runs on them; and how many of the rest lack each resource now."""
    in_pools = left = sum(world.state.nodes.groups.values())
    found = []
    for cause, failing in _conditions(world, terms, checkpoint_on, needs_a_fill):
        if failing := failing & in_pools:
            found.append(Exclusion(cause, failing.bit_count(), (failing & left).bit_count()))
            left &= ~failing
    classes = ((each.type, each.free, each.mask & left) for each in world.state.capacity.classes() if left)
    return found, {each: mask.bit_count() for each, mask in _short_of(terms.request, classes).items() if mask}


def _conditions(
    world: World, terms: Terms, checkpoint_on: tuple[str, ...], needs_a_fill: bool
) -> Iterator[tuple[Cause, int]]:
    """Each with the nodes that fail it."""
    index, cluster = world.state.nodes, world.desired.cluster
    for requirement in dict.fromkeys(terms.constraints + cluster.default_constraints):
        yield requirement, ~index.labels.matching(requirement)
    repelling = index.labels.repelling(terms.tolerations + cluster.default_tolerations)
    for taint in sorted(repelling, key=str):
        if taint.effect != "PreferNoSchedule":
            yield taint, repelling[taint]
    if terms.same_label:
        yield "sameLabel", ~sum(index.labels.values(terms.same_label).values())
    yield from _short_of(terms.request, ((*empty, mask) for empty, mask in index.empties.items())).items()
    yield "service", ~index.serving(terms)
    if needs_a_fill:
        yield "agent", index.old_agents
    if checkpoint_on:
        yield "checkpoint", ~index.mask_of(checkpoint_on)


def _short_of(
    request: Request, classes: Iterable[tuple[NodeType, FreeResources, int]]
) -> dict[Shortage, int]:
    """The nodes on which one replica doesn't fit, by the first thing that they lack."""
    short: dict[Shortage, int] = {"policy": 0, "gpus": 0, "cpu": 0, "memory": 0, "pods": 0}
    for node_type, free, mask in classes:
        if not mask or node_type.fit(free, request):
            continue
        if not node_type.takes_mode(request):
            short["policy"] |= mask
        elif not node_type.fit(FreeResources(request.cpu, request.memory, free.slots), request):
            short["gpus"] |= mask
        elif free.replicas < 1:
            short["pods"] |= mask
        else:
            short["cpu" if request.cpu > free.cpu else "memory"] |= mask
    return short


def could_ever_fit(world: World, terms: Terms) -> bool:
    """Counting nodes that are out of service, and those whose transition is held up as they will be after it."""
    if world.state.nodes.scopes(terms):
        return True
    held_up = world.blocked.keys() | world.budgets.waiting.keys()
    return bool(world.state.nodes.scopes_among(terms, -1)) or any(
        world.checkpoints.will_take(name, terms) for name in held_up
    )


def usable_nodes(world: World, terms: Terms) -> list[str]:
    """Those on which a job would fit if nothing else ran."""
    return _names(world, usable_node_set(world, terms))


def node_set_of(world: World, job_id: str) -> int:
    """Where a job is placed, in the form of `usable_node_set`."""
    return world.state.bookings[job_id].mask


def usable_node_set(world: World, terms: Terms) -> int:
    """Those on which a job would fit if nothing else ran, as the bits of a number."""
    return sum(scope.mask for scope in world.state.nodes.scopes(terms).values())


def nodes_to_start_on(world: World, job: Job) -> list[str]:
    """The nodes that have room for a replica, where, as a new job, it would fit now without any held room."""
    state = world.state
    held = {node for job_id, hold in state.holds.items() if job_id != job.id for node in hold.nodes}
    masks = (mask & ~state.nodes.mask_of(held) for mask in eligible_nodes(state, job))
    domains = (domain for mask in masks for domain in state.nodes.domains(job.terms, mask))
    roomy = sum(domain for domain in domains if has_room(state, job.terms, domain))
    return _names(world, roomy & sum(each.mask for each in state.capacity.fitting(job.terms.request)))


def _names(world: World, mask: int) -> list[str]:
    return [node.name for node in world.state.capacity.nodes_in(mask)]


def labels_of(world: World, node: str) -> Mapping[str, str]:
    """Those that constraints are matched against."""
    return world.state.nodes.by_name[node].labels


# The queue


def queue_length(world: World) -> int:
    return len(world.state.queue)


def unlike_queued_jobs(world: World) -> int:
    """How many the scheduler can tell apart, which is what a pass costs."""
    return len(world.state.queue.classes())


def queued_jobs(world: World) -> list[Job]:
    """Those that some node could take, by priority and age."""
    state = world.state
    classes = (each for each in state.queue.classes() if state.nodes.scopes(each.jobs[0].job.terms))
    return [each.job for each in sorted((job for each in classes for job in each.jobs), key=order_of)]


def below_share_since(world: World, job: Job) -> list[float]:
    """Since when its project has had less than its fair share, in each group where it has and the job could run."""
    since, leaves = world.records.counters.shares.below_since, world.state.accounts.by_project[job.project]
    keys = (leaves[group].key for group in world.state.nodes.scopes(job.terms))
    return [since[key] for key in keys if key in since]


def is_within_quota(world: World, job: Job) -> bool:
    """Whether its project or a department above has the quota for it, in some group where it could run."""
    leaves, scopes = world.state.accounts.by_project[job.project], world.state.nodes.scopes(job.terms)
    return any(leaves[group].quota_depth(scope.charge) >= 0 for group, scope in scopes.items())


def jobs_ahead(world: World, job: Job) -> Iterator[str]:
    """Queued jobs that want some of the same nodes and get them first: those with a hold, then by rank."""
    state = world.state
    if (queued := state.queue.get(job.id)) is None:
        return
    yield from kept_out_by(world, queued)
    usable = {each.account.group: each.usable for each in candidates(state, queued)}
    for account in list(state.ranking().projects()) if job.id not in state.holds else ():
        if account.group not in usable:
            continue
        rivals = [
            each
            for each in state.turn_order(account)
            if state.nodes.scopes(each.jobs[0].job.terms)[account.group].mask & usable[account.group]
        ]
        if account.name == job.project:
            if state.queue.class_of(job.id) not in rivals:  # its matrix is at its limit
                earlier = (each for rival in rivals for each in rival.jobs if each.order < queued.order)
                yield from (each.id for each in sorted(earlier, key=order_of))
            else:
                turns = (each.id for each in state.owners.coming_turns(account, rivals))
                yield from takewhile(job.id.__ne__, turns)
            return
        yield from (each.jobs[0].id for each in rivals)


def places_in_turn(world: World) -> dict[str, int]:
    """In the projects where a submitted job waits: how many of its project's jobs come before each queued job."""
    state, places = world.state, dict[str, int]()
    for account in state.ranking().projects():
        if (backlog := state.backlog(account)).submitted:
            for place, queued in enumerate(state.owners.coming_turns(account, backlog.classes)):
                places[queued.id] = min(place, places.get(queued.id, place))
    return places
