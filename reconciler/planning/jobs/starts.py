"""Runs the scheduler, and turns its drafts into starts, stops, claims and holds."""

from reconciler.model import events as e
from reconciler.model.plan import Start
from reconciler.model.records import Claim, Hold, StopReason
from reconciler.planning.jobs.folder_moves import NO_MOVE, plan_move
from reconciler.planning.jobs.stops import stop
from reconciler.planning.options import StepOptions
from reconciler.planning.world import World
from reconciler.scheduling.booking import Booking
from reconciler.scheduling.context import PassContext
from reconciler.scheduling.placement import has_room
from reconciler.scheduling.scheduler import Decisions

_LONGEST_IDLE_WAIT = 10.0  # for promised room, while other room stands idle


def start_claimed_jobs(world: World) -> None:
    if not world.claims:
        return
    claims = {job_id: claim for job_id in world.claims if (claim := world.records.jobs[job_id].claim)}
    for job_id in sorted(claims, key=lambda each: -claims[each].serial):  # the youngest gives way first
        booking = world.state.bookings.get(job_id)
        if booking is None or not _still_valid(world, booking, claims[job_id]):
            world.emit(e.ClaimDropped(job_id))
            del claims[job_id]
    for job_id in sorted(claims, key=lambda each: claims[each].serial):
        booking = world.state.bookings[job_id]
        if _can_start(world, booking):
            _start(world, booking)
            world.state.note_start(booking.job.project, world.records.counters.serial)
        elif _has_waited_in_vain(world, booking, claims[job_id]):
            world.emit(e.ClaimDropped(job_id))


def _pass_context(world: World, options: StepOptions) -> PassContext:
    counters = world.records.counters
    return PassContext(
        world.now,
        counters.epoch,
        counters.serial,
        counters.shares.below_since,
        lambda booking: world.updater.as_displaced(booking, world.now),
        options.approval.stops if options.approval else None,
        options.no_hold_for,
        shares_were_edited=counters.shares.edited_in == counters.epoch,
    )


def run_scheduler(world: World, options: StepOptions) -> None:
    state = world.state
    if not state.queue and not state.holds:
        return
    claims = sorted(world.claims)
    decisions = world.scheduler.run(_pass_context(world, options))
    world.wake_at = min(world.wake_at, decisions.wake_at)
    cancelled = [job_id for job_id in claims if job_id not in state.bookings]
    for victims in decisions.starts.values():
        for victim in victims:
            state.add_stopping(victim)
    for job_id in cancelled:
        world.emit(e.ClaimDropped(job_id))
    for event in _hold_events(state.holds, decisions):  # first, so that a later serial means a later job
        world.emit(event)
    promises = []
    for draft, victims in decisions.starts.items():
        # One at a time: beside a job that is still stopping, there may be room for either of two, and not for both.
        if victims or not _can_start(world, draft):
            promises.append(
                e.Claimed(draft.id, draft.placements(), bool(victims), draft.was_held, draft.yields_to)
            )
        else:
            _start(world, draft)
        for victim in sorted(victims, key=lambda each: (each.charge, each.id)) if victims else ():
            stop(world, victim.id, _reason_to_stop(victim, draft), draft.id)
    for promise in promises:
        world.emit(promise)
    for project in decisions.projects:
        state.note_start(project, world.records.last_starts.get(project, 0))


def _reason_to_stop(victim: Booking, draft: Booking) -> StopReason:
    if victim.is_idle:
        return "idle"
    is_outranked = victim.account is draft.account and victim.job.terms.priority < draft.job.terms.priority
    return "priority" if is_outranked else "reclaim"


def _hold_events(before: dict[str, Hold], decisions: Decisions) -> list[e.Event]:
    """A start or a claim ends its job's hold by itself."""
    if (after := decisions.holds) == before:
        return []
    ended = sorted(before.keys() - after.keys() - {draft.id for draft in decisions.starts})
    events: list[e.Event] = [e.HoldDropped(job_id) for job_id in ended]
    for job_id, hold in after.items():
        old = before.get(job_id)
        if old is None or (old.group, old.nodes) != (hold.group, hold.nodes):
            events.append(e.Held(job_id, hold.group, hold.nodes))
    return events


def _can_start(world: World, booking: Booking) -> bool:
    return world.records.jobs[booking.id].attempt is None and world.state.can_start(booking)


def _start(world: World, booking: Booking) -> None:
    record = world.records.jobs[booking.id]
    move = plan_move(world, booking, record) if record.attempts else NO_MOVE
    job, placements, gpus = booking.job, booking.placements(), world.gpus(booking.charge)
    event = e.Started(
        booking.id,
        record.attempts + 1,
        job.terms,
        placements,
        job.grace_period,
        booking.account.group,
        gpus,
        booking.was_held,
        booking.yields_to,
        job.owner,
        folder_from=move.sources,
        folder_left=move.left,
    )
    sources = move.sources and tuple(dict.fromkeys(filter(None, move.sources)))
    world.start(booking, event, Start(booking.id, placements, gpus, sources, move.left))


def _still_valid(world: World, booking: Booking, claim: Claim) -> bool:
    nodes, terms = world.state.nodes, booking.job.terms
    scope = nodes.scopes(terms).get(booking.account.group)
    return (
        scope is not None
        and booking.placements() == claim.placements
        and not _would_leave_its_checkpoint(world, booking)
        and not world.state.reservations.has_become_too_late(booking, claim.since)
        and any(booking.mask & domain == booking.mask for domain in nodes.domains(terms, scope.mask))
        and all(each.node.free.plus(each.allocation).holds(each.allocation) for each in booking.replicas)
        and not any(limit.amount(booking.charge) and limit.used > limit.most for limit in booking.limits)
    )


def _would_leave_its_checkpoint(world: World, booking: Booking) -> bool:
    """Its folder may have grown too large to move since it was promised the room."""
    home = (
        booking.queued and world.records.jobs[booking.id].folder_stays and booking.queued.past.checkpoint_on
    )
    return bool(home) and sorted(home or ()) != sorted(each.node for each in booking.placements())


def _has_waited_in_vain(world: World, booking: Booking, claim: Claim) -> bool:
    state, terms, record = world.state, booking.job.terms, world.records.jobs[booking.id]
    is_at_its_folder = tuple(each.node for each in claim.placements) == world.updater.folder_on(record)
    if claim.displacing or record.attempt or is_at_its_folder or state.waits_for_a_limit(booking):
        return False
    if world.now < claim.since + _LONGEST_IDLE_WAIT:
        world.wake_at = min(world.wake_at, claim.since + _LONGEST_IDLE_WAIT)
        return False
    idle = state.nodes.open & ~sum(node.bit for node in state.stopping_on)
    return has_room(state, terms, state.nodes.scopes(terms)[booking.account.group].mask & idle)
