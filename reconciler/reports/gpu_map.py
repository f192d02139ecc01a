"""Reads each GPU's tenants off the scheduler's state."""

from collections.abc import Iterator

from msgspec.structs import replace

from reconciler.model.gpu_map import MappedNode, Piece
from reconciler.planning.world import World
from reconciler.reports.views import node_view


def gpu_map(world: World) -> Iterator[MappedNode]:
    """Here a node counts as cordoned where the repo says so, too: either way it takes no jobs."""
    for name in world.reports:
        view = node_view(world, name)
        if world.goals[name].settings.state != "active":
            view = replace(view, cordoned=True)
        yield MappedNode(view, _pieces(world, name, view.gpus))


def _pieces(world: World, name: str, gpus: int) -> tuple[tuple[Piece, ...], ...]:
    state, unit = world.state, world.state.unit
    node = state.nodes.by_name[name]
    slots = node.type.slots
    tenants: list[list[Piece]] = [[] for _ in slots]
    for booking, spots in (state.on_node[node] | state.stopping_on.get(node, {})).items():
        for _, take in spots if booking.state != "claimed" else ():
            for at, memory, compute in take.slots:
                share = round(max(memory, compute) * slots[at].worth / (unit * unit), 6)
                tenants[at].append(
                    Piece(booking.id, share, slots[at].profile or None, booking.state == "stopping")
                )
    pieces: list[list[Piece]] = [[] for _ in range(gpus)]
    for slot, found in zip(slots, tenants, strict=True):
        if not found and slot.profile:
            found.append(Piece(None, round(slot.worth / unit, 6), slot.profile))
        pieces[slot.gpu] += sorted(found, key=lambda each: each.job or "")
    return tuple(map(tuple, pieces))
