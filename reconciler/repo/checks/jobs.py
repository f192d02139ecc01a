"""Warns of jobs that would stay pending forever."""

from collections.abc import Mapping
from functools import cache

from reconciler.model.desired import DesiredState
from reconciler.model.diagnostics import Diagnostic
from reconciler.model.jobs import Job
from reconciler.planning.jobs.placeholders import is_placeholder
from reconciler.repo.checks.feasibility import Feasibility, Infeasibility
from reconciler.repo.checks.project_limits import LimitProblem, ProjectLimits
from reconciler.repo.resolve.inventory import Inventory


def check_jobs(inventory: Inventory, desired: DesiredState, nodes: Mapping[str, list[str]]) -> None:
    if not desired.jobs:
        return
    feasibility, limits = Feasibility(desired, nodes, agent_keys(inventory)), ProjectLimits(desired.projects)
    limit_problem = cache(lambda project, terms: limits.problem(project, terms, feasibility.groups(terms)))
    matrices = set()
    for job in desired.jobs.values():
        terms = job.terms
        problem: Infeasibility | LimitProblem | None = feasibility.obstacle(terms)
        if not problem and (job.project in limits.limited or not terms.preemptible):
            problem = limit_problem(job.project, terms) if job.project in desired.projects else None
        if not problem or job.matrix in matrices or inventory.has_errors(inventory.jobs[job.id]):
            continue
        if job.matrix:
            matrices.add(job.matrix)
        if not is_placeholder(job.launch.command):  # which has a warning of its own, and never starts
            inventory.problems.append(
                infeasible_warning(inventory, job, problem, "unschedulable", "could ever")
                if isinstance(problem, Infeasibility)
                else _never_starts(inventory, job, problem)
            )


def _never_starts(inventory: Inventory, job: Job, problem: LimitProblem) -> Diagnostic:
    code, field, reason, hint = problem
    message = f"{job.matrix or job.id} can never start: {reason}"
    return inventory.jobs[job.id].document.diagnostic("warning", ("spec", field), code, message, hint)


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
