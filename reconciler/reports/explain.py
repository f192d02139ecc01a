"""Why a job or a node is where it is."""

from collections.abc import Iterator
from math import inf

from reconciler.model.jobs import Job, project_of
from reconciler.model.membership import policy_labels
from reconciler.model.names import first_few, natural_key
from reconciler.model.quantities import format_duration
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
from reconciler.planning.jobs.share_history import past_use, weight_factor
from reconciler.planning.jobs.starts import pass_context
from reconciler.planning.options import Options
from reconciler.planning.world import World
from reconciler.reports.obstacles import describe_gpus, lasting_sieves, shortage
from reconciler.reports.remedies import remedies
from reconciler.reports.views import job_views, node_view
from reconciler.scheduling.eligibility import candidates
from reconciler.scheduling.queue import order_of
from reconciler.scheduling.victim_search import find_victims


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
        tuple(dict.fromkeys(_ahead(world, queued))) if queued else (),
        tuple(suggestions),
        events,
        *(_wait_for_patience(world, queued) if queued else ("", None)),
    )


def _ruled_out(world: World, job: Job) -> Iterator[RuledOut]:
    index, request = world.state.nodes, job.terms.request
    left = sum(index.groups.values())
    if unmanaged := len(world.reports) - left.bit_count():
        yield RuledOut("in no pool", unmanaged)
    for sieve in lasting_sieves(world, job.terms):
        if sieve.failing:
            yield RuledOut(sieve.text, sieve.failing.bit_count())
            left &= ~sieve.failing
    lacking = {"gpus": describe_gpus(request), "cpu": "its CPU", "memory": "its memory"}
    busy = dict.fromkeys(lacking, 0)
    for each in world.state.capacity.classes():
        if each.mask & left and (resource := shortage(each.type, each.free, request)):
            busy[resource] += (each.mask & left).bit_count()
    yield from (RuledOut(f"too busy for {lacking[each]}", nodes) for each, nodes in busy.items() if nodes)


def _standings(world: World, job_id: str, job: Job | None) -> Iterator[Standing]:
    state = world.state
    leaves = state.accounts.by_project.get(project_of(job_id), {})
    booking = state.bookings.get(job_id)
    groups = [booking.account.group] if booking else list(state.nodes.scopes(job.terms)) if job else []
    shares = state.fair_shares()
    for group in groups or [group for group, leaf in leaves.items() if leaf.quota or leaf.used]:
        for account in leaves[group].path:
            if account.parent and account.parent.name != account.name:
                limit = min((world.gpus(each.most) for each in account.own_limits), default=None)
                used, quota, share = map(world.gpus, (account.used, account.quota, shares.of(account)))
                yield Standing(
                    account.name,
                    group,
                    used,
                    quota,
                    share,
                    limit,
                    past_use(world, account),
                    weight_factor(account),
                )


def _wait_for_patience(world: World, job: Job) -> tuple[str, float | None]:
    """What it waits for, and until when, if all that keeps it from displacing is the work that would be lost."""
    state, context, settings = world.state, pass_context(world, Options()), world.desired.cluster.fair_share
    below_since, queued = context.below_share_since, state.queue.get(job.id)
    for each in candidates(state, queued) if queued and not queued.past.on_probation else ():
        since = below_since.get(each.account.key)
        context.below_share_since = {each.account.key: -inf}
        if found := find_victims(state, context, each, world.scheduler.holds.access(each)):
            lost = sum(victim.seconds_at_risk(world.now) * victim.gpus for victim in found.victims)
            cause = (
                f"Displacing {first_few([victim.id for victim in found.victims])} would lose {round(lost / 3600, 1):g}"
                f" GPU-hours. Beyond its quota a job may lose at most {round(settings.max_work_lost / 3600, 2):g}"
                f" (fairShare.maxWorkLost), so it waits for a job to end, or until {job.project} has been below its"
                f" fair share for {format_duration(settings.patience)} (fairShare.patience)"
            )
            if since is None:
                return f"{cause}. It isn't below it now", None
            if (until := since + settings.patience) > world.now:
                return f"{cause}: in {format_duration(max(round(until - world.now), 1))}", until
    return "", None


def _ahead(world: World, job: Job) -> Iterator[str]:
    """Pending jobs that want some of the same nodes and get them first: those with a hold, then by rank."""
    state = world.state
    queued, scopes = state.queue.get(job.id), state.nodes.scopes(job.terms)
    if queued is None:
        return
    for each in candidates(state, queued):
        access = world.scheduler.holds.access(each)
        yield from (hold.holder.queued.id for hold in access.closed_by)
    for account in list(state.ranking().projects()) if job.id not in state.holds else ():
        if (scope := scopes.get(account.group)) is None:
            continue
        classes = state.backlog(account).classes
        rivals = [
            each
            for each in classes
            if state.nodes.scopes(each.jobs[0].job.terms)[account.group].mask & scope.mask
        ]
        if account.name != job.project:
            yield from (each.jobs[0].id for each in rivals)
            continue
        own = (each for rival in rivals for each in rival.jobs if each.order < queued.order)
        yield from (each.id for each in sorted(own, key=order_of))
        return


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
        tuple(sorted(job_id for job_id, hold in world.state.holds.items() if name in hold.nodes)),
        events,
    )


def _uses(world: World, name: str, gpu: int) -> Iterator[GpuUse]:
    state = world.state
    node = state.nodes.by_name[name]
    bookings = state.on_node[node] | state.stopping_on.get(node, {})
    for booking in sorted(bookings, key=lambda each: natural_key(each.id)):
        for _, take in bookings[booking] if booking.state != "claimed" else ():
            for at, memory, compute in take.slots:
                if (slot := node.type.slots[at]).gpu == gpu:
                    share = world.gpus(max(memory, compute) * slot.worth // state.unit)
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
