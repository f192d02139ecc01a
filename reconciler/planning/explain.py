"""Why a job or a node is where it is."""

from collections.abc import Iterator

from reconciler.model.jobs import Job, project_of
from reconciler.model.membership import policy_labels
from reconciler.model.names import natural_key
from reconciler.model.views import (
    EventView,
    GpuUse,
    GpuView,
    JobExplanation,
    LabelOrigin,
    NodeExplanation,
    RuledOut,
    Standing,
)
from reconciler.planning.obstacles import describe_gpus, lasting_sieves, shortage
from reconciler.planning.remedies import remedies
from reconciler.planning.views import job_views, node_view
from reconciler.planning.world import World
from reconciler.scheduling.accounts import parting
from reconciler.scheduling.queue import Order


def explain_job(
    present: World, world: World, job_id: str, events: tuple[EventView, ...], *, applied: bool
) -> JobExplanation:
    """`world` is the present one step on."""
    job, record = world.jobs.get(job_id), world.records.jobs.get(job_id)
    view = next(job_views(present, [job_id], world))
    waiting = job if view.state == "pending" and not (record and record.attempt) else None
    queued = waiting if not (record and (record.claim or record.not_before)) else None
    suggestions = remedies(world, queued) if queued else []
    if view.state == "suspended":
        suggestions = ["remove `suspend: true`"]
    elif view.state == "failed":
        suggestions = [f"see `reconciler logs {job_id}`; mend the job, or raise its `run`, to run it again"]
    return JobExplanation(
        view,
        applied,
        len(world.reports),
        tuple(_ruled_out(world, waiting)) if waiting else (),
        tuple(_standings(world, job_id, job)),
        tuple(_ahead(world, queued)) if queued else (),
        tuple(suggestions),
        events,
    )


def _ruled_out(world: World, job: Job) -> Iterator[RuledOut]:
    sites, request = world.board.sites, job.terms.request
    left = sum(sites.groups.values())
    if unmanaged := len(world.reports) - left.bit_count():
        yield RuledOut("in no pool", unmanaged)
    for sieve in lasting_sieves(world, job.terms):
        if sieve.failing:
            yield RuledOut(sieve.text, sieve.failing.bit_count())
            left &= ~sieve.failing
    lacking = {"gpus": describe_gpus(request), "cpu": "its CPU", "memory": "its memory"}
    busy = dict.fromkeys(lacking, 0)
    for peers in world.board.ledger.all_peers():
        if peers.mask & left and (resource := shortage(peers.kind, peers.room, request)):
            busy[resource] += (peers.mask & left).bit_count()
    yield from (RuledOut(f"too busy for {lacking[each]}", nodes) for each, nodes in busy.items() if nodes)


def _standings(world: World, job_id: str, job: Job | None) -> Iterator[Standing]:
    board = world.board
    leaves = board.accounts.by_project.get(project_of(job_id), {})
    booking = board.bookings.get(job_id)
    groups = [booking.account.group] if booking else list(board.sites.scopes(job.terms)) if job else []
    shares = board.fair_shares()
    for group in groups or [group for group, leaf in leaves.items() if leaf.quota or leaf.used]:
        for account in leaves[group].path:
            if account.parent and account.parent.name != account.name:
                limit = min((world.gpus(each.most) for each in account.own_limits), default=None)
                used, quota, share = map(world.gpus, (account.used, account.quota, shares[account]))
                yield Standing(account.name, group, used, quota, share, limit)


def _ahead(world: World, job: Job) -> Iterator[str]:
    """Pending jobs that want some of the same nodes and get their turn first."""
    board = world.board
    ticket, scopes = board.queue.ticket(job.id), board.sites.scopes(job.terms)
    if ticket is None:
        return
    holders = sorted(board.holds, key=lambda each: board.holds[each].serial)
    place = {job_id: at for at, job_id in enumerate(holders)}
    mine = place.get(job.id, len(holders))
    found: list[tuple[int, bool, Order, str]] = []
    for lane in board.queue.lanes():
        head = lane.tickets[0]
        for group, scope in board.sites.scopes(head.job.terms).items():
            if group not in scopes or not scope.mask & scopes[group].mask:
                continue
            own, other = (board.accounts.by_project[each][group] for each in (job.project, lane.project))
            if own is other:
                earlier = [each for each in lane.tickets if each.order < ticket.order]
            else:
                depth = parting(own, other)
                ours, theirs = (
                    (each.standing(each.used + charge), each.last_start, each.name)
                    for each, charge in (
                        (own.path[depth], scopes[group].smallest),
                        (other.path[depth], scope.smallest),
                    )
                )
                earlier = [head] if theirs < ours else []
            earlier = earlier if job.id not in place else []
            earlier += (each for each in lane.tickets if place.get(each.job.id, mine) < mine)
            found += (
                (place.get(each.job.id, len(place)), own is other, each.order, each.job.id)
                for each in earlier
            )
    yield from dict.fromkeys(each[-1] for each in sorted(found))


def explain_node(world: World, name: str, reason: str, events: tuple[EventView, ...]) -> NodeExplanation:
    view, record, goal = node_view(world, name), world.records.nodes.get(name), world.goals[name]
    if not reason and not goal.pool:
        reason = "it is in no pool, so it is left alone and gets no jobs"
    elif not reason and goal.settings.state != "active":
        reason = f"its state in the repo is {goal.settings.state}"
    if not reason and goal.foreign_cordon:
        reason = "somebody else has cordoned it, and only they lift that"
    if goal.operator_cordon:
        cordon = f"an administrator has cordoned it, which `reconciler uncordon {name}` undoes"
        reason = f"{reason}; {cordon}" if reason else cordon
    gpus = tuple(
        GpuView(
            index,
            gpu.uuid,
            gpu.model,
            gpu.memory,
            view.gpus_unusable.get(index),
            tuple(_uses(world, name, index)),
        )
        for index, gpu in enumerate(world.reports[name].hardware.gpus)
    )
    return NodeExplanation(
        view,
        reason,
        record.failure.output if record and record.failure else "",
        tuple(_origins(world, name, view.labels)),
        gpus,
        tuple(sorted(job_id for job_id, hold in world.board.holds.items() if name in hold.nodes)),
        events,
    )


def _uses(world: World, name: str, gpu: int) -> Iterator[GpuUse]:
    board = world.board
    node = board.sites.by_name[name]
    bookings = board.on_node[node] | board.stopping_on.get(node, {})
    for booking in sorted(bookings, key=lambda each: natural_key(each.id)):
        for _, take in bookings[booking] if booking.state != "claimed" else ():
            for at, memory, compute in take.slots:
                if (slot := node.kind.slots[at]).gpu == gpu:
                    share = world.gpus(max(memory, compute) * slot.worth // board.unit)
                    yield GpuUse(booking.id, share, slot.profile or None)


def _origins(world: World, name: str, labels: dict[str, str]) -> Iterator[LabelOrigin]:
    desired, report, goal = world.desired, world.reports[name], world.goals[name]
    layers = [("detected", report.hardware.detected_labels()), ("the agent's labels", report.labels)]
    if pool := goal.pool:
        layers.append((f"Cluster {desired.cluster.name}", desired.cluster.labels))
        for key, value in pool.labels.items():
            layers.append((f"NodePool {pool.label_origins.get(key, pool.name)}", {key: value}))
        layers.append((f"Node {name}", goal.settings.labels))
        policy = (
            f"GpuPolicy {pool.policy.name}"
            if pool.policy.name
            else f"NodePool {pool.name}, which has no policy"
        )
        layers.append((policy, policy_labels(desired.cluster, pool.policy)))
    for key, value in labels.items():
        sources = [(origin, layer[key]) for origin, layer in layers if key in layer]
        if sources and sources[-1][1] == value:
            yield LabelOrigin(
                key, value, sources[-1][0], tuple(f"{each} from {by}" for by, each in sources[:-1])
            )
        else:
            yield LabelOrigin(key, value, "an earlier revision, or an edit on the node", ())
