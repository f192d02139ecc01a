"""Who has each GPU, as the dashboard and `status --watch` draw it."""

from reconciler.model.desired import ProjectMark
from reconciler.model.value import Value
from reconciler.model.views import NodeView, StatusView


class GpuPiece(Value, frozen=True):
    """A job's part of a GPU, or a MIG instance, which may be free."""

    job: str | None
    share: float
    profile: str | None = None
    stopping: bool = False


class MappedNode(Value, frozen=True):
    node: NodeView
    gpus: tuple[tuple[GpuPiece, ...], ...]  # by index


class Overview(Value, frozen=True):
    status: StatusView
    nodes: tuple[MappedNode, ...]
    marks: dict[str, ProjectMark] = {}  # as the applied revision has them


def condition(node: NodeView) -> str:
    """In a word or two, why a node takes no jobs; empty if it does take them."""
    if node.phase in ("lost", "failed"):
        return node.phase
    if not node.ready:
        return "not ready"
    if node.phase != "steady":
        return node.phase
    if node.cordoned:
        return "cordoned"
    return "disk full" if node.low_disk else "unhealthy" if node.closed_by_checks else ""
