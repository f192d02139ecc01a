"""Runs the scheduler, and turns its drafts into starts, stops, claims and holds."""

from reconciler.model import events as e
from reconciler.model.plan import Start
from reconciler.model.records import Claim, Hold
from reconciler.planning.options import Options
from reconciler.planning.stopping import stop
from reconciler.planning.world import World
from reconciler.scheduling.board import Booking
from reconciler.scheduling.claimant import Moment, in_stop_order
from reconciler.scheduling.placing import has_room
from reconciler.scheduling.scheduler import Outcome, schedule

_PATIENCE = 10.0  # how long a job waits for promised room while other room stands idle


def follow_claims(world: World) -> None:
    claims = {job_id: claim for job_id in world.claims if (claim := world.records.jobs[job_id].claim)}
    for job_id in sorted(claims, key=lambda each: -claims[each].serial):  # the youngest gives way first
        booking = world.board.bookings.get(job_id)
        if booking is None or not _still_valid(world, booking, claims[job_id]):
            world.emit(e.ClaimDropped(job_id))
            del claims[job_id]
    for job_id in sorted(claims, key=lambda each: claims[each].serial):
        booking = world.board.bookings[job_id]
        if _can_start(world, booking):
            _start(world, booking)
        elif _has_waited_in_vain(world, booking, claims[job_id]):
            world.emit(e.ClaimDropped(job_id))


def follow_queue(world: World, options: Options) -> None:
    board = world.board
    if not board.queue and not board.holds:
        return
    claims = sorted(world.claims)
    outcome = _schedule(world, options, may_displace=True)
    if outcome.drafted and not board.drafts and _hold_events(board.holds, outcome.holds):
        # Every draft was taken back. Holds that moved because of them could move back in the next step, for ever.
        board.accounts.restore_starts(world.records.last_starts, outcome.drafted)
        outcome = _schedule(world, options, may_displace=False)
    drafts = [(draft, draft.placements()) for draft in board.drafts]
    cancelled = [job_id for job_id in claims if job_id not in board.bookings]
    stops = [
        (victim, draft) for draft, _ in drafts for victim in in_stop_order(outcome.victims.get(draft, ()))
    ]
    for victim, _ in stops:
        victim.state = "stopping"
        board.add_stopping(victim)
    for job_id in cancelled:
        world.emit(e.ClaimDropped(job_id))
    waiting = []
    for draft, placements in drafts:
        if draft not in outcome.victims and _can_start(world, draft):
            _start(world, draft)
        else:
            waiting.append((draft, placements))
    for victim, draft in stops:
        stop(world, victim.id, "priority" if victim.account is draft.account else "reclaim", draft.id)
    for draft, placements in waiting:
        world.emit(e.Claimed(draft.id, placements, draft in outcome.victims))
    for event in _hold_events(board.holds, outcome.holds):
        world.emit(event)
    board.accounts.restore_starts(world.records.last_starts, outcome.drafted)


def _schedule(world: World, options: Options, *, may_displace: bool) -> Outcome:
    approved, counters = options.approval.stops if options.approval else None, world.records.counters
    moment = Moment(world.now, counters.epoch, approved, no_hold_for=options.no_hold_for)
    outcome = schedule(world.board, moment, counters.serial, may_displace=may_displace)
    world.wake_at = min(world.wake_at, moment.wake_at)
    return outcome


def _hold_events(before: dict[str, Hold], after: dict[str, Hold]) -> list[e.Event]:
    events: list[e.Event] = [e.HoldDropped(job_id) for job_id in sorted(before.keys() - after.keys())]
    for job_id, hold in after.items():
        old = before.get(job_id)
        if old is None or (old.group, old.nodes) != (hold.group, hold.nodes):
            events.append(e.Held(job_id, hold.group, hold.nodes))
    return events


def _can_start(world: World, booking: Booking) -> bool:
    return world.records.jobs[booking.id].attempt is None and world.board.can_start(booking)


def _start(world: World, booking: Booking) -> None:
    job, placements, gpus = booking.job, booking.placements(), world.gpus(booking.charge)
    attempt = world.records.jobs[booking.id].attempts + 1
    event = e.Started(
        booking.id, attempt, job.terms, placements, job.grace_period, booking.account.group, gpus
    )
    world.emit(event, Start(booking.id, placements, gpus))
    world.board.accounts.note_start(job.project, world.records.counters.serial)


def _still_valid(world: World, booking: Booking, claim: Claim) -> bool:
    board, job, account = world.board, booking.job, booking.account
    scope = board.sites.scopes(job.terms).get(account.group)
    return (
        scope is not None
        and booking.placements() == claim.placements
        and any(
            booking.mask & domain == booking.mask for domain in board.sites.domains(job.terms, scope.mask)
        )
        and all(node.room.plus(take).holds(take) for node, take in booking.spots)
        and not (booking.charge and any(limit.used > limit.most for limit in account.limits))
        and (job.terms.preemptible or booking not in board.excess(account))
        and not board.matrix_is_overfull(job)
    )


def _has_waited_in_vain(world: World, booking: Booking, claim: Claim) -> bool:
    board, terms = world.board, booking.job.terms
    if claim.displacing or world.records.jobs[booking.id].attempt:
        return False
    if any(limit.present + booking.charge > limit.most for limit in booking.account.limits):
        return False
    if world.now < claim.since + _PATIENCE:
        world.wake_at = min(world.wake_at, claim.since + _PATIENCE)
        return False
    idle = board.sites.open & ~sum(node.bit for node in board.stopping_on)
    return has_room(board, terms, board.sites.scopes(terms)[booking.account.group].mask & idle)
