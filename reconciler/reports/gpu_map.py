"""Who has each GPU of each node, for the dashboard and `status --watch`."""

from collections.abc import Iterator

from msgspec.structs import replace

from reconciler.model.gpu_map import MappedNode
from reconciler.planning import queries
from reconciler.planning.world import World
from reconciler.reports.views import node_view


def gpu_map(world: World) -> Iterator[MappedNode]:
    """Here a node counts as cordoned where the repo says so, too: either way it takes no jobs."""
    for name in world.reports:
        view = node_view(world, name)
        if world.goals[name].settings.state != "active":
            view = replace(view, cordoned=True)
        yield MappedNode(view, queries.gpu_pieces(world, name))
