"""The shapes of the GPU map: a labelled cell for each GPU, or on a large cluster a dot."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from reconciler.model.desired import ProjectMark
from reconciler.model.gpu_map import GpuPiece, MappedNode, condition
from reconciler.model.jobs import project_of
from reconciler.model.names import counted, first_few

NODES_PER_BLOCK = 50
_CELL = 44
_NARROWEST_TAGGED = 11
_PITCH = 4


class Paint(NamedTuple):
    colour: str
    tag: str
    note: str = ""


class Painter(Protocol):
    def paint(self, node: str, index: int, job: str) -> Paint:
        """How the job's part of that GPU looks."""


class Palette:
    """Each project's colour and tag. Colours repeat, so a user can pick one project and grey the rest."""

    def __init__(
        self, marks: Mapping[str, ProjectMark], picked: str = "", within: Container[str] = ()
    ) -> None:
        """`within` are the picked project and, where it is a department, those under it."""
        self.tags = {name: mark.tag for name, mark in marks.items()}
        self.picked = picked if picked in self.tags else ""
        self._colours = {
            name: f"c{mark.colour}" if not self.picked or name in within else "other"
            for name, mark in marks.items()
        }

    def colour(self, project: str) -> str:
        return self._colours.get(project, "other")

    def paint(self, node: str, index: int, job: str) -> Paint:
        return Paint(self.colour(project := project_of(job)), self.tags.get(project, ""))


class GpuSlice(NamedTuple):
    """One job's part of a GPU's cell, or a free MIG instance."""

    piece: GpuPiece
    x: float
    width: float
    colour: str
    tag: str
    title: str


def number(value: float) -> str:
    return "<0.01" if 0 < value < 0.005 else f"{value:,.2f}".rstrip("0").rstrip(".")


def _laid_out(pieces: Sequence[GpuPiece], width: float) -> Iterator[tuple[GpuPiece, float, float]]:
    """Where memory and compute are both booked, the shares may add up to more than one."""
    scale, x = width / max(sum(each.share for each in pieces), 1), 0.0
    for piece in pieces:
        yield piece, round(x, 2), round(piece.share * scale, 2)
        x += piece.share * scale


def slices(mapped: MappedNode, index: int, painter: Painter) -> Iterator[GpuSlice]:
    for piece, x, width in _laid_out(mapped.gpus[index], _CELL):
        colour, tag, note = (
            painter.paint(mapped.node.name, index, piece.job) if piece.job else Paint("free", "")
        )
        part = piece.profile or ("" if piece.share == 1 else f"{piece.share:.0%} of it")
        title = ", ".join(filter(None, (piece.job or "free", part, note, "stopping" * piece.stopping)))
        fits = width >= _NARROWEST_TAGGED + 5 * (len(tag) - 1)
        yield GpuSlice(piece, x, width, colour, tag * fits, title)


class NodeBlock(NamedTuple):
    """Some nodes side by side, each a column of dots. All dots of one colour are one path."""

    first: str
    last: str
    height: int
    paths: dict[str, str]  # by class, in the order of painting
    out: int  # nodes that take no jobs
    summary: str


def blocks(nodes: Sequence[MappedNode], painter: Painter) -> Iterator[NodeBlock]:
    rows = max((len(each.gpus) for each in nodes), default=0) or 1
    for start in range(0, len(nodes), NODES_PER_BLOCK):
        yield _block(nodes[start : start + NODES_PER_BLOCK], rows, painter)


def _block(nodes: Sequence[MappedNode], rows: int, painter: Painter) -> NodeBlock:
    paths: defaultdict[str, list[str]] = defaultdict(list, free=[])
    marks: defaultdict[str, list[str]] = defaultdict(list)
    used: defaultdict[str, float] = defaultdict(float)
    out: Counter[str] = Counter()
    for column, each in enumerate(nodes):
        left, foot = column * _PITCH, rows * _PITCH
        for row, pieces in enumerate(each.gpus):
            y = row * _PITCH
            if row in each.node.gpus_unusable:
                marks["unusable"].append(f"M{left} {y}h3")
            elif len(pieces) != 1 or pieces[0].share < 1:
                paths["free"].append(f"M{left} {y}h3")
            for piece, x, width in _laid_out(pieces, _PITCH - 1):
                if piece.job:
                    used[project_of(piece.job)] += piece.share
                    paths[painter.paint(each.node.name, row, piece.job).colour].append(
                        f"M{left + x:g} {y}h{width:g}"
                    )
        if state := condition(each.node):
            out[state] += 1
            if state in ("lost", "not ready", "failed"):
                marks["gone"].append(f"M{left + 1.5} -2v{foot}m-2.5 2l5 5m0 -5l-5 5")
            else:
                marks["closed"].append(f"M{left + 1.5} -2v{foot}m0 2l2.5 5h-5z")
    tenants = [f"{name} {number(used[name])}" for name in sorted(used, key=lambda name: -used[name])]
    summary = [f"GPUs used: {first_few(tenants, 6) or 'none'}"]
    summary += (f"{counted(count, 'node')} {state}" for state, count in out.items())
    joined = {name: "".join(parts) for name, parts in (paths | marks).items() if parts}
    return NodeBlock(
        nodes[0].node.name, nodes[-1].node.name, rows * _PITCH + 10, joined, out.total(), "; ".join(summary)
    )
