"""One screen of `status --watch`: share bars and the GPU map. Projects have tags, so it reads without colour."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from reconciler.model.gpu_map import GpuPiece, MappedNode, Overview, condition
from reconciler.model.jobs import project_of
from reconciler.model.names import counted, first_few
from reconciler.model.plan import Share
from reconciler.model.project_marks import project_marks
from reconciler.render.plan_text import promised_note
from reconciler.render.text import clean, grouped, number, styled
from reconciler.render.views import job_counts

_COLOURS = (34, 33, 32, 35, 36, 31, 94, 93, 92, 95)
_FEWEST_MAP_LINES = 6


class _ProjectColours:
    def __init__(self, overview: Overview) -> None:
        marks = project_marks([*overview.marks, *(x.name for x in overview.status.projects)], overview.marks)
        self.tags = {name: mark.tag for name, mark in marks.items()}
        self._codes = {name: _COLOURS[mark.colour] for name, mark in marks.items()}

    def painted(self, project: str, text: str) -> str:
        return f"\x1b[{self._codes.get(project, 37)}m{text}\x1b[0m"


def watch_text(overview: Overview, width: int, height: int) -> list[str]:
    """Where the nodes don't fit, each pool is one bar."""
    status, colours = overview.status, _ProjectColours(overview)
    applied = status.applied.commit[:8] or "a folder" if status.applied else "nothing"
    lines = [styled(f"Cluster {status.target.cluster}", "bold") + clean(f"  applied: {applied}")]
    lines.append(f"Jobs: {job_counts(status.jobs)}.")
    refusal = status.attempted.refusal if status.attempted else ""
    problems = (status.trouble, refusal and f"The latest change was not applied: {refusal}")
    lines += (styled(each, "red") for each in problems if each)
    if held := [each.project for each in status.held_back]:
        lines.append(styled(f"Held back at their last good jobs: {first_few(held)}", "red"))
    waits = [clean(f"  {each.node}: {each.reason}") for each in status.blocked[:3]]
    if waits:
        waits = ["", styled(f"Nodes in transition ({len(status.blocked):,})", "yellow"), *waits]
    if status.projects:
        most = max(height - len(lines) - len(waits) - _FEWEST_MAP_LINES - 3, 1)
        lines += ["", styled("Projects", "bold") + styled("  | quota  o fair share", "dim")]
        lines += _bars(status.projects, colours, width, most)
    in_order = sorted(overview.nodes, key=lambda each: (not each.node.pool, each.node.pool or ""))
    pools = grouped((each.node.pool or "in no pool", each) for each in in_order)
    key = styled("  . free  A/ part of a GPU  + several projects  x unusable", "dim")
    lines_left = height - len(lines) - len(waits)
    drawn = ["", styled("GPUs", "bold") + key, *_nodes(pools, colours, width)]
    if len(drawn) > lines_left:
        drawn = ["", styled("GPUs", "bold"), *_pools(pools, colours, width)]
    return [*lines, *drawn, *waits]


def _bars(shares: Sequence[Share], colours: _ProjectColours, width: int, most: int) -> Iterator[str]:
    has_groups = len({each.group for each in shares}) > 1
    names = [clean(f"{each.name} in {each.group}" if has_groups else each.name) for each in shares]
    notes = [
        f"{number(x.in_use)} used{promised_note(x)}, quota {number(x.quota)}, fair {number(x.fair_share)}"
        for x in shares
    ]
    left = max(map(len, names))
    length = min(max(width - left - max(map(len, notes)) - 9, 10), 60)
    scale = (length - 1) / (max(max(x.in_use, x.quota, x.fair_share) for x in shares) or 1)
    for share, name, note in list(zip(shares, names, notes, strict=True))[:most]:
        filled = max(round(share.in_use * scale), bool(share.in_use))
        cells = [colours.painted(share.name, "█")] * filled + [styled("·", "dim")] * (length - filled)
        cells[round(share.fair_share * scale)] = "o"
        cells[round(share.quota * scale)] = "|"
        tag = colours.painted(share.name, colours.tags[share.name].ljust(2))
        yield f"  {tag} {name.ljust(left)}  {''.join(cells)}  {note}"
    if len(shares) > most:
        yield f"  and {len(shares) - most:,} more"


def _title(pool: str, nodes: Sequence[MappedNode]) -> str:
    used, gpus = sum(each.node.gpus_used for each in nodes), sum(each.node.gpus for each in nodes)
    out = Counter(filter(None, (condition(each.node) for each in nodes)))
    states = "".join(f", {count:,} {state}" for state, count in out.items())
    return clean(f"  {pool}: {number(used)} of {counted(gpus, 'GPU')}, {counted(len(nodes), 'node')}{states}")


def _nodes(pools: dict[str, list[MappedNode]], colours: _ProjectColours, width: int) -> Iterator[str]:
    for pool, nodes in pools.items():
        yield _title(pool, nodes)
        left, gpus = max(len(each.node.name) for each in nodes), max(len(each.gpus) for each in nodes)
        right = max(len(condition(each.node)) for each in nodes)
        across = max((width - 4) // (left + 4 * gpus + right + 5), 1)
        for start in range(0, len(nodes), across):
            row = (
                f"{clean(each.node.name).ljust(left)} [{_cells(each, colours)}]{' ' * 4 * (gpus - len(each.gpus))} "
                + styled(condition(each.node).ljust(right), "yellow")
                for each in nodes[start : start + across]
            )
            yield "    " + " ".join(row)


def _cells(mapped: MappedNode, colours: _ProjectColours) -> str:
    return "".join(
        styled(" x  ", "red") if index in mapped.node.gpus_unusable else _cell(pieces, colours)
        for index, pieces in enumerate(mapped.gpus)
    )


def _cell(pieces: Sequence[GpuPiece], colours: _ProjectColours) -> str:
    projects = {project_of(each.job) for each in pieces if each.job}
    part = "/" * (sum(each.share for each in pieces if each.job) < 0.999)
    if len(projects) != 1:
        return f" +{part}".ljust(4) if projects else styled(" .  ", "dim")
    project = projects.pop()
    return colours.painted(project, f" {colours.tags.get(project, '?')}{part}".ljust(4))


def _pools(pools: dict[str, list[MappedNode]], colours: _ProjectColours, width: int) -> Iterator[str]:
    length = max(width - 6, 10)
    for pool, nodes in pools.items():
        used: defaultdict[str, float] = defaultdict(float)
        for piece in (piece for each in nodes for pieces in each.gpus for piece in pieces):
            if piece.job:
                used[project_of(piece.job)] += piece.share
        scale = length / max(sum(each.node.gpus for each in nodes), sum(used.values()), 1)
        bar, total, drawn = "", 0.0, 0
        for project in sorted(used, key=lambda name: -used[name]):
            total += used[project]
            cells, tag = round(total * scale) - drawn, colours.tags.get(project, "?")
            bar += colours.painted(project, (tag * (len(tag) <= cells)).ljust(cells, "█"))
            drawn += cells
        yield _title(pool, nodes)
        yield f"    {bar}{styled('·' * (length - drawn), 'dim')}"
