"""Warns of jobs that would stay pending for ever."""

from collections.abc import Mapping

from reconciler.model.desired import DesiredState
from reconciler.model.diagnostics import Diagnostic
from reconciler.model.jobs import Job
from reconciler.planning.placeholders import is_placeholder
from reconciler.repo.checks.reach import Obstacle, Reach
from reconciler.repo.resolve.inventory import Inventory


def check_jobs(inventory: Inventory, desired: DesiredState, nodes: Mapping[str, list[str]]) -> None:
    if not desired.jobs:
        return
    reach = Reach(desired, nodes, agent_keys(inventory))
    for job in one_for_each_document(desired):
        if is_placeholder(job.launch.command):
            continue  # it has a warning of its own, and never starts
        if not inventory.is_faulty(inventory.jobs[job.id]) and (obstacle := reach.obstacle(job.terms)):
            inventory.problems.append(warning(inventory, job, obstacle, "unschedulable", "could ever"))


def agent_keys(inventory: Inventory) -> set[str]:
    schemas = inventory.schemas.values()
    return {key for entry in schemas for key, spec in entry.spec.keys.items() if spec.source == "agent"}


def one_for_each_document(desired: DesiredState) -> list[Job]:
    return list({job.matrix or job.id: job for job in desired.jobs.values()}.values())


def warning(inventory: Inventory, job: Job, obstacle: Obstacle, code: str, verb: str) -> Diagnostic:
    entry = inventory.jobs[job.id]
    spec = entry.spec
    path: tuple[str, ...] = ("spec", obstacle.field)
    if obstacle.field == "constraints" and not spec.constraints:
        path = ("spec", "matchLabels" if spec.match_labels else "requiredLabels")
    message = f"no pool {verb} take {job.matrix or job.id}: {obstacle.reason}"
    return entry.document.diagnostic("warning", path, code, message, obstacle.hint)
