"""What a benchmark reports, and the table of it."""

from collections.abc import Iterable
from statistics import median
from typing import NamedTuple


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size / 10:
            return f"{seconds / size:.{2 if seconds < 10 * size else 1}f} {unit}"
    return f"{seconds * 1e6:.1f} µs"


class Cost(NamedTuple):
    wall: float
    processor: float | None = None
    memory: int | None = None  # bytes, at the peak

    def __str__(self) -> str:
        details = [duration(self.processor)] if self.processor is not None else []
        details += [f"{self.memory / 1e6:,.0f} MB"] if self.memory is not None else []
        return duration(self.wall) + (f" ({', '.join(details)})" if details else "")


def median_cost(costs: Iterable[Cost]) -> Cost:
    return Cost(*(None if None in column else median(column) for column in zip(*costs, strict=True)))


class Threshold(NamedTuple):
    """A figure to reach."""

    text: str
    met: bool


class Row(NamedTuple):
    work: str
    ours: str
    peer: str = ""
    ratio: str = ""
    must: tuple[Threshold, ...] = ()
    aim: Threshold | None = None
    digest: str = ""  # of the plan's actions, which tuning has to leave as they are
    problem: str = ""  # why it can't pass, whatever the figures

    def fails(self, judged: bool) -> bool:
        return bool(self.problem) or (judged and not all(bar.met for bar in self.must))

    def verdict(self, judged: bool) -> str:
        if self.problem:
            return self.problem
        if not judged or not self.must:
            return ""
        if missed := [bar.text for bar in self.must if not bar.met]:
            return f"MISSED: {'; '.join(missed)}"
        return "aim reached" if self.aim and self.aim.met else "reached"

    def progress(self, judged: bool) -> str:
        figures = (self.ours, self.peer, self.ratio, self.verdict(judged), self.digest)
        return f"{self.work}: {'; '.join(filter(None, figures))}"

    def cells(self, judged: bool) -> tuple[str, ...]:
        bars = "; ".join(bar.text for bar in self.must), self.aim.text if self.aim else ""
        return self.work, self.ours, self.peer, self.ratio, *bars, self.verdict(judged), self.digest

    def also(self, bar: Threshold) -> "Row":
        return self._replace(must=(*self.must, bar))


def as_fast(work: str, ours: Cost, name: str, peer: Cost, must: float, aim: float, digest: str = "") -> Row:
    """Ours has to be at least `must` times as fast as the peer."""
    ratio = peer.wall / ours.wall
    bars = (Threshold(f"{must:g} times as fast", ratio >= must),), Threshold(f"{aim:g}", ratio >= aim)
    return Row(work, str(ours), f"{name}: {peer}", f"{ratio:.2f} times as fast", *bars, digest)


def as_long(
    work: str, ours: Cost, name: str, peer: Cost, must: float = 0, aim: float = 0, digest: str = ""
) -> Row:
    """Ours may take at most `must` times as long as the peer. With no `must`, it is only shown."""
    ratio = ours.wall / peer.wall
    row = Row(work, str(ours), f"{name}: {peer}", f"{ratio:.2f} as long", digest=digest)
    bars = {
        "must": (Threshold(f"at most {must:g} as long", ratio <= must),),
        "aim": Threshold(f"{aim:g}", ratio <= aim),
    }
    return row._replace(**bars) if must else row


def without_peer(work: str, ours: object, programs: Iterable[str], packages: str, digest: str = "") -> Row:
    install = f"micromamba create --prefix PEERS --channel conda-forge {packages}"
    problem = f"NO PEER: {', '.join(programs)} not found; run `{install}`, and put PEERS/bin on PATH"
    return Row(work, str(ours), digest=digest, problem=problem)


def table(rows: Iterable[Row], judged: bool) -> str:
    heading = ("Work", "reconciler", "Beside", "Ratio", "Must reach", "Aim", "Verdict", "Actions' digest")
    lines = [heading, ["---"] * len(heading), *(row.cells(judged) for row in rows)]
    cells = ((" ".join(cell.split()).replace("|", "\\|") for cell in line) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
