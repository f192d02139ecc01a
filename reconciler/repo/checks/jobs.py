"""Warns of jobs that would stay pending forever."""

from collections.abc import Mapping
from functools import cache

from reconciler.model.desired import DesiredState
from reconciler.model.diagnostics import Diagnostic
from reconciler.model.jobs import Job
from reconciler.planning.jobs.placeholders import is_placeholder
from reconciler.repo.checks.feasibility import Feasibility, Infeasibility
from reconciler.repo.checks.project_limits import ProjectLimits
from reconciler.repo.resolve.inventory import Inventory


def check_jobs(inventory: Inventory, desired: DesiredState, nodes: Mapping[str, list[str]]) -> None:
    if not desired.jobs:
        return
    feasibility = Feasibility(desired, nodes, agent_keys(inventory))
    limits = ProjectLimits(desired.projects, desired.reservations.values())
    limit_problem = cache(lambda project, terms: limits.problem(project, terms, feasibility.groups(terms)))
    matrices = set()
    for job in desired.jobs.values():
        terms = job.terms
        problem = obstacle = feasibility.obstacle(terms)
        if not problem and (job.project in limits.limited or not terms.preemptible):
            problem = limit_problem(job.project, terms) if job.project in desired.projects else None
        if not problem or job.matrix in matrices or inventory.has_errors(inventory.jobs[job.id]):
            continue
        if job.matrix:
            matrices.add(job.matrix)
        if is_placeholder(job.launch.command):  # which has a warning of its own, and never starts
            continue
        if obstacle:
            warning = infeasible_warning(inventory, job, obstacle, "unschedulable", "could ever")
            inventory.problems.append(warning)
        else:
            code = "over-quota" if problem.field == "preemptible" else "over-limit"
            message = f"{job.matrix or job.id} can never start: {problem.reason}"
            inventory.warn(inventory.jobs[job.id], (problem.field,), code, message, problem.hint)


def agent_keys(inventory: Inventory) -> set[str]:
    schemas = inventory.schemas.values()
    return {key for entry in schemas for key, spec in entry.spec.keys.items() if spec.source == "agent"}


def infeasible_warning(
    inventory: Inventory, job: Job, obstacle: Infeasibility, code: str, verb: str
) -> Diagnostic:
    entry = inventory.jobs[job.id]
    typed = dict(entry.constraints)
    path: tuple[str, ...] = ("spec", obstacle.field)
    if obstacle.field == "constraints" and "constraints" not in typed:
        path = ("spec", "matchLabels" if "matchLabels" in typed else "requiredLabels")
    message = f"no pool {verb} take {job.matrix or job.id}: {obstacle.reason}"
    return entry.document.diagnostic("warning", path, code, message, obstacle.hint)
