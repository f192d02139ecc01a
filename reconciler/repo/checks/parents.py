"""Checks each job's `after`: that its parents exist and can finish, and that no jobs wait for each other."""

from collections.abc import Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate

from reconciler.model.jobs import Job, project_of
from reconciler.model.names import first_few
from reconciler.repo.documents.entries import JobEntry
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.suggest import did_you_mean


def check_parents(
    inventory: Inventory, entries: Iterable[JobEntry], jobs: Mapping[str, Job], left_out: Collection[str] = ()
) -> None:
    """`jobs` are all that may be named, those of the entries too. The projects `left_out` may have any job."""
    children = {
        each.spec.id: each for each in entries if each.spec.after and "project" not in each.bad_fields
    }
    if not children:
        return
    named = {job.matrix: job for job in jobs.values() if job.matrix} | dict(jobs)
    broken = {each.name for each in inventory.job_documents if inventory.has_errors(each)}
    files = {each.file for each in inventory.problems if each.severity == "error"}
    faulty = {project for file in files for project in inventory.paths.owners(file)}  # will be left out
    for entry in children.values():
        _check_names(inventory, entry, named, {*left_out, *faulty - {entry.spec.project}}, broken)
    graph = {
        job.matrix or job.id: [named[each.job].matrix or each.job for each in job.after if each.job in named]
        for name, job in named.items()
        if job.after and name == (job.matrix or job.id)
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle = error.args[1][:0:-1]
        # Once in each project. If only one were held back, its earlier jobs could still close the circle.
        firsts = {project_of(each): each for each in sorted(children.keys() & cycle, reverse=True)}
        for first in firsts.values():
            at = cycle.index(first)
            _report_cycle(inventory, children[first], [*cycle[at:], *cycle[: at + 1]], named)


def _check_names(
    inventory: Inventory,
    entry: JobEntry,
    named: Mapping[str, Job],
    left_out: Collection[str],
    broken: set[str],
) -> None:
    seen = set()
    for index, parent in enumerate(entry.spec.after):
        path, job = ("after", index), named.get(parent.job)
        if parent.job in seen:
            inventory.error(entry, path, "conflict", f"{parent.job} is listed twice", "Remove one.")
        elif job and job.restart == "always" and parent.when == "succeeded":
            message = f"{parent.job} is a service, so it never succeeds"
            inventory.error(entry, path, "conflict", message, "Have the command wait for its port instead.")
        elif not (job or project_of(parent.job) in left_out or _may_be_broken(inventory, parent.job, broken)):
            others = [each for each in inventory.suggestions.candidates(named) if each != entry.spec.id]
            hint = did_you_mean(parent.job, others, "Name another project's job as PROJECT/NAME.")
            inventory.error(entry, path, "dangling-reference", f"there is no job {parent.job!r}", hint)
        seen.add(parent.job)


def _may_be_broken(inventory: Inventory, job_id: str, broken: set[str]) -> bool:
    """Whether an error that has been reported may be why it is missing. A matrix's name begins those of its jobs."""
    names = accumulate(job_id.partition("/")[2].split("-"), "{}-{}".format)
    return job_id in inventory.jobs or any(
        each in broken or inventory.job_may_be_unread(each) for each in names
    )


def _report_cycle(inventory: Inventory, entry: JobEntry, circle: list[str], named: Mapping[str, Job]) -> None:
    """Each job waits for the next. The entry's is the first and the last."""
    parents = [(job := named.get(each.job)) and (job.matrix or job.id) for each in entry.spec.after]
    path = ("after", parents.index(circle[1])) if circle[1] in parents else ("after",)
    listed = " → ".join(circle) if len(circle) <= 12 else first_few(circle)
    inventory.error(entry, path, "cycle", f"after goes in a circle: {listed}", "Remove one link.")
