"""Plays workloads, read by the real loader, on a test's cluster."""

import json
import tempfile
from pathlib import Path

from reconciler.calendars import CALENDAR
from reconciler.repo.workload import load_workload
from reconciler.reports.simulation import simulate


def line(job_id, arrival=0, duration=None, gpus=1, resources=(), **spec):
    project, _, name = job_id.partition("/")
    spec = {"project": project, "command": ["true"], "resources": {"gpus": gpus} | dict(resources)} | spec
    return json.dumps({"name": name, "arrival": arrival, "duration": duration, "spec": spec})


def read(lab, lines):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "workload.jsonl"
        path.write_text("\n".join(lines))
        return load_workload(path, lab.desired)


def play(lab, *lines, **options):
    return simulate(lab.desired, lab.observed.nodes, read(lab, lines), CALENDAR, **options)


def by_job(played, *fields):
    """Each job's field, or a tuple of several."""
    found = {job.job: tuple(getattr(job, field) for field in fields) for job in played.jobs}
    return found if len(fields) > 1 else {job: value for job, (value,) in found.items()}
