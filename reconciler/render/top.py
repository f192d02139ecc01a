"""`top` as tables."""

from collections.abc import Iterator

from reconciler.model.hardware import GIB
from reconciler.model.quantities import rounded_duration
from reconciler.model.top import JobUse, Top
from reconciler.model.use_history import AttemptHistory, in_slots, merged
from reconciler.render.text import clean, moment, number, section, table

UNKNOWN = "?"
_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 50


def percent(value: float | None) -> str:
    return UNKNOWN if value is None else "<1%" if 0 < value < 0.005 else f"{value:.0%}"


def _size(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if value >= GIB:
        return f"{value / GIB:,.1f}Gi"
    return "<1Mi" if 0 < value < 1 << 20 else f"{value / (1 << 20):.0f}Mi"


def _whole(value: float | None, unit: str) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}{unit}"


def _cores(value: float | None) -> str:
    return UNKNOWN if value is None else number(value)


def top_text(top: Top, *, in_detail: bool = False) -> Iterator[str]:
    running = [each for each in top.jobs if each.running]
    only = top.jobs[0] if in_detail and len(top.jobs) == 1 else None
    if not running:
        none = "None of its jobs is running." if in_detail else "No job is running."
        yield f"{clean(only.job)} is not running." if only else none
    has_owners = any(each.owner for each in running)
    header = (
        "JOB",
        *["OWNER"] * has_owners,
        "GPUS",
        "BUSY",
        "GPU MEMORY",
        "POWER",
        "TEMP",
        "CPU",
        "MEMORY",
        "",
    )
    rows = [(each.job, *[each.owner] * has_owners, *_figures(each)) for each in running]
    yield from table(header, rows)
    if only:
        yield from section("Replicas", _replicas(only))
    if only and only.history:
        title = f"Attempt {only.history.attempt}" + " (simulated)" * only.history.simulated
        yield from section(title, _history(only.history))
    if any(UNKNOWN in row for row in rows):
        yield from (
            "",
            f"{UNKNOWN} is unknown, not zero: the node has sent no sample yet, or can't measure it.",
        )


def _figures(job: JobUse) -> tuple[str, ...]:
    of_gpus = (
        percent(job.utilisation),
        _size(job.gpu_memory),
        _whole(job.power, "W"),
        _whole(job.temperature, "°C"),
    )
    notes = ["simulated"] if job.simulated else []
    if 0 < job.measured_gpus < job.gpus:
        notes.append(f"{number(job.measured_gpus)} of its GPUs measured")
    shown = of_gpus if job.gpus else ("-",) * len(of_gpus)
    return number(job.gpus), *shown, _cores(job.cpu), _size(job.memory), ", ".join(notes)


def _replicas(job: JobUse) -> Iterator[str]:
    rows = []
    for replica in job.replicas:
        gpus = [
            (
                x.index,
                percent(x.utilisation),
                _size(x.memory_used),
                _whole(x.power, "W"),
                _whole(x.temperature, "°C"),
            )
            for x in replica.gpus
        ]
        first = gpus[0] if gpus else ("-",) * 5
        rows.append((replica.rank, replica.node, *first, _cores(replica.cpu), _size(replica.memory)))
        rows += [("", "", *each, "", "") for each in gpus[1:]]
    return table(("RANK", "NODE", "GPU", "BUSY", "GPU MEMORY", "POWER", "TEMP", "CPU", "MEMORY"), rows, "  ")


def _history(history: AttemptHistory) -> Iterator[str]:
    mean = merged(history.points)
    yield f"  From {moment(mean.start)} to {moment(mean.end)}, sampled for {rounded_duration(mean.seconds)}."
    if mean.utilisation is not None:
        slots = in_slots(history.points, min(len(history.points), _WIDTH))
        levels = (each.utilisation if each else None for each in slots)
        bars = (UNKNOWN if x is None else _BARS[min(int(x * len(_BARS)), len(_BARS) - 1)] for x in levels)
        yield f"  {''.join(bars)}  {percent(mean.utilisation)} busy on average"
    if mean.cpu is not None or mean.memory is not None:
        yield f"  On average a replica used {_cores(mean.cpu)} cores and {_size(mean.memory)} of memory."
