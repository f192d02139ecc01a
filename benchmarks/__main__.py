"""Runs benchmarks, each beside its peer, and prints a Markdown table.

Exits with 1 where a "must reach" is missed, a peer is missing, or a command's output is not what its row claims.
"""

import argparse
import importlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench, CheckFailed, TraceSlice
from benchmarks.hardware import hardware, load_average
from benchmarks.registry import BENCHMARKS
from benchmarks.rows import Row, table


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ValueError(text)
    return float(text)


def count(text: str) -> int:
    return int(positive(str(int(text))))


def trace_slice(text: str) -> TraceSlice:
    part = TraceSlice(*map(int, text.split(":")))
    if min(part.nodes, part.every) < 1 or part.first < 0:
        raise ValueError(text)
    return part


def parse() -> argparse.Namespace:
    names = (f"  {name:16}{'*' if each.default else ' '} {each.about}" for name, each in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(("benchmarks (with no NAME, those marked *):", *names)),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME")
    add("--runs", type=count, default=3, metavar="N", help="take the median of this many runs (default: 3)")
    add("--scale", type=positive, default=1.0, metavar="X", help="multiply every size; only 1 gets a verdict")
    add("--keep", type=Path, metavar="DIR", help="leave the repos and snapshots here, and show the commands")
    add(
        "--reconciler",
        default=str(Path(sys.executable).with_name("reconciler")),
        metavar="PROGRAM",
        help="time this one, which is in another virtual environment",
    )
    add("--trace", type=Path, metavar="DIR", help="holds Alibaba's trace or Philly's, or a folder of each")
    add(
        "--slice",
        type=trace_slice,
        action="append",
        default=[],
        metavar="NODES[:EVERY[:FIRST]]",
        help="for `sharing` and `estimates`: play one job in EVERY, from number FIRST, on NODES; may be repeated",
    )
    add(
        "--slurm",
        type=Path,
        metavar="DIR",
        help="where Debian's packages of Slurm are unpacked; it needs root",
    )
    options = parser.parse_args()
    options.names = list(dict.fromkeys(options.names)) or [
        n for n, each in BENCHMARKS.items() if each.default
    ]
    for name in options.names:
        if name not in BENCHMARKS:
            parser.error(f"there is no benchmark {name!r}; there are {', '.join(BENCHMARKS)}")
    if not (found := shutil.which(options.reconciler)):
        parser.error(f"{options.reconciler} is not a program; `make bench` installs one")
    options.reconciler = Path(found).resolve()
    if not options.reconciler.with_name("python").exists():
        parser.error(f"{options.reconciler} has no `python` beside it; install it in a virtual environment")
    if options.slurm and not (options.slurm / "usr/sbin/slurmctld-wlm").exists():
        parser.error(
            f"{options.slurm} has no usr/sbin/slurmctld-wlm; docs/performance.md says how to unpack Slurm"
        )
    if options.keep and options.keep.exists() and (options.keep.is_file() or any(options.keep.iterdir())):
        parser.error(f"{options.keep} is not an empty folder; give --keep a new one")
    return options


def rows_of(name: str, bench: Bench) -> Iterator[Row]:
    module, function = BENCHMARKS[name].function.split(":")
    try:
        yield from getattr(importlib.import_module(f"benchmarks.{module}"), function)(bench)
    except CheckFailed as failure:
        yield Row(name, "", problem=f"FAILED: {failure}")


def main() -> int:
    options, rows, before = parse(), [], load_average()
    os.environ["RECONCILER_CACHE_DIR"] = "off"  # for the repos that this process loads itself
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the peers' servers end too
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        top = (options.keep or Path(scratch)).resolve()
        bench = Bench(
            top,
            options.reconciler,
            options.scale,
            options.runs,
            options.trace,
            shows_commands=bool(options.keep),
            slices=tuple(dict.fromkeys(options.slice)),
            slurm=options.slurm,
        )
        bench.byte_compile()
        for name in options.names:
            print(f"{name}: {BENCHMARKS[name].about}", file=sys.stderr, flush=True)
            for row in rows_of(name, bench):
                rows.append(row)
                print(f"  {row.progress(bench.is_full_size)}", file=sys.stderr, flush=True)
    size = "" if bench.is_full_size else f", at {bench.scale:g} of the size"
    print(f"\n{hardware()}. Load average {before} before, {load_average()} after.")
    print(f"Medians of {bench.runs}{size}: wall time (processor time, peak memory).\n")
    print(table(rows, bench.is_full_size))
    return int(any(row.fails(bench.is_full_size) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
