"""Prints the wall and processor seconds that the planner takes, and then its plan as JSON.

It runs in the interpreter of whichever `reconciler` is being timed, so it imports nothing of the benchmarks.
Usage: python -I planner_alone.py REPO SNAPSHOT
"""

import gc
import sys
import time
from pathlib import Path

import msgspec

from reconciler.calendars import CALENDAR
from reconciler.control.inspecting.snapshots import read_snapshot
from reconciler.repo.load import load
from reconciler.reports.forecast import forecast


def main(repo: Path, snapshot: Path) -> None:
    gc.disable()  # as `plan` does
    desired, observed = load(repo).require(), read_snapshot(snapshot)
    wall, processor = time.perf_counter(), time.process_time()
    made = forecast(desired, observed, observed.at, CALENDAR)
    print(time.perf_counter() - wall, time.process_time() - processor)
    print(msgspec.json.encode(made.plan).decode())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
