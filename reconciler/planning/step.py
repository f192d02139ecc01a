"""One step from what is wanted and what is observed to what should be done now.

It has no clock, disk, network or randomness: the same input gives the same bytes.
"""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from reconciler.model.calendar import Calendar
from reconciler.model.desired import DesiredState
from reconciler.model.events import Event
from reconciler.model.observed import Observed
from reconciler.model.plan import Action, Blocked
from reconciler.planning.jobs.lifecycle import reconcile_jobs
from reconciler.planning.jobs.reservations import follow_reservations
from reconciler.planning.jobs.share_history import record_shares, update_weights
from reconciler.planning.jobs.starts import run_scheduler, start_claimed_jobs
from reconciler.planning.jobs.stranded import give_up_stranded
from reconciler.planning.nodes.health import reconcile_health
from reconciler.planning.nodes.silent_nodes import reconcile_silent_nodes, unavailable_nodes
from reconciler.planning.nodes.transitions import reconcile_nodes
from reconciler.planning.options import StepOptions
from reconciler.planning.world import World


class Step(NamedTuple):
    events: list[Event]  # to be committed together
    actions: list[Action]  # what they amount to; each is ready
    waits: list[Blocked]
    wake_at: float  # when the passing of time alone may call for another step


def step(
    desired: DesiredState, observed: Observed, now: float, calendar: Calendar, options: StepOptions
) -> Step:
    world = World(desired, observed, now, calendar)
    events, actions = advance(world, options)
    return Step(events, actions, waits(world), world.next_wake())


def advance(
    world: World, options: StepOptions, measured: Iterable[Event] = ()
) -> tuple[list[Event], list[Action]]:
    """Takes one step, and leaves the world as if it had been committed. It begins with the `measured` events."""
    world.events, world.actions, world.wake_at = [], [], inf
    for event in measured:
        world.emit(event)
    reconcile_silent_nodes(world)
    reconcile_jobs(world, options)
    if world.paused:
        return world.events, world.actions
    follow_reservations(world)
    reconcile_health(world)
    reconcile_nodes(world, options)
    start_claimed_jobs(world)
    update_weights(world)
    run_scheduler(world, options)
    give_up_stranded(world)
    record_shares(world)
    return world.events, world.actions


def waits(world: World) -> list[Blocked]:
    found = world.blocked | {
        name: Blocked(name, world.budgets.why_waiting(name)) for name in world.budgets.waiting
    }
    for name, each in found.items():
        if (record := world.records.nodes.get(name)) and record.failure and record.is_retrying:
            reason = f"{each.reason}; the last try failed: {record.failure.message}"
            found[name] = Blocked(name, reason, each.deadline)
    found |= unavailable_nodes(world)
    return [found[name] for name in sorted(found, key=lambda each: world.state.nodes.by_name[each].index)]
