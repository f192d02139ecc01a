"""Records when a reservation comes into force and ends. Either is news, after which fairness is judged afresh."""

from reconciler.model import events as e
from reconciler.planning.world import World


def follow_reservations(world: World) -> None:
    if not (world.desired.reservations or world.records.counters.reservations):
        return
    declared, known = world.desired.reservations.values(), set(world.records.counters.reservations)
    in_force = {each.name for each in declared if each.start <= world.now < each.end}
    if in_force != known:
        world.emit(e.ReservationsChanged(tuple(sorted(in_force - known)), tuple(sorted(known - in_force))))
    changes = (at for each in declared for at in (each.start, each.end) if at > world.now)
    world.wake_at = min([world.wake_at, *changes])
    world.state.reservations.refresh()
