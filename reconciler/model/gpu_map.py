"""Who has each GPU, as the dashboard and `status --watch` draw it."""

from reconciler.model.value import Value
from reconciler.model.views import NodeView, StatusView


class Piece(Value, frozen=True):
    """A job's part of a GPU, or a MIG instance, which may be free."""

    job: str | None
    share: float
    profile: str | None = None
    stopping: bool = False


class MappedNode(Value, frozen=True):
    node: NodeView
    gpus: tuple[tuple[Piece, ...], ...]  # by index


class Overview(Value, frozen=True):
    status: StatusView
    nodes: tuple[MappedNode, ...]


def condition(node: NodeView) -> str:
    """The one thing to know of a node that takes no jobs; empty where it does."""
    if node.phase in ("lost", "failed"):
        return node.phase
    if not node.ready:
        return "not ready"
    if node.phase != "steady":
        return node.phase
    return "cordoned" if node.cordoned else ""
