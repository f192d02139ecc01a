"""Completes each Job with what depends on other files: its project, its constraints and its matrix's jobs.

Jobs with equal terms get the same Terms object, so that the scheduler does its work once for each shape. They share
their project's name too, which makes it quicker to look up.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache

from msgspec.structs import replace

from reconciler.model.desired import Project
from reconciler.model.jobs import LONGEST_MATRIX_NAME, Job, Launch, Request, Terms, run_hash
from reconciler.model.selector_syntax import normalized
from reconciler.model.selectors import Selector
from reconciler.model.value import digest
from reconciler.repo import limits
from reconciler.repo.documents.entries import JobEntry
from reconciler.repo.documents.job_conversion import Constraints
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.resolve.label_rules import LabelRules

_PLAIN = re.compile(r"[A-Za-z0-9_.]+(?:-[A-Za-z0-9_.]+)*")
_OTHER = re.compile(r"[^A-Za-z0-9_.]+")


def resolve_jobs(inventory: Inventory, rules: LabelRules, projects: Mapping[str, Project]) -> dict[str, Job]:
    resolver = JobResolver(inventory, rules, projects)
    jobs: dict[str, Job] = {}
    for entry in _in_resolving_order(inventory.job_documents):
        jobs.update(resolver.resolve(entry))
    _check_paths(inventory)
    return {job_id: jobs[job_id] for job_id in sorted(jobs)}


def _in_resolving_order(entries: list[JobEntry]) -> list[JobEntry]:
    """The projects with the largest matrices come last, so that theirs are the ones that pass the repo's limits."""
    share: Counter[str] = Counter()
    for entry in entries:
        if entry.matrix:
            count, size = _matrix_size(entry.spec.launch, entry.matrix)
            share[entry.spec.project] += max(count * limits.MATRIX_BYTES, size * limits.MATRIX_JOBS_IN_REPO)
    return sorted(entries, key=lambda entry: share[entry.spec.project]) if len(share) > 1 else entries


def _matrix_size(launch: Launch, matrix: Mapping[str, list[str]]) -> tuple[int, int]:
    """In jobs, and in bytes of their text."""
    count = math.prod(map(len, matrix.values()))
    texts = [*launch.command, *launch.env, *launch.env.values(), *matrix, launch.workdir, *launch.ports]
    texts += [launch.image, *launch.secrets, *launch.secrets.values()]
    texts += map(str, (*launch.mounts, launch.source or ""))
    texts += [max(values, key=len) for values in matrix.values()]
    return count, count * sum(len(text) + 16 for text in texts)


class JobResolver:
    """Turns Job entries into jobs, for a repo or for a workload. Problems go to the inventory."""

    def __init__(self, inventory: Inventory, rules: LabelRules, projects: Mapping[str, Project]) -> None:
        self._inventory = inventory
        self._rules = rules
        self._projects = projects
        self._requests: dict[Request, Request] = {}
        self._terms: dict[Terms, Terms] = {}
        self._resolved: dict[tuple[Terms, Constraints], Terms] = {}  # only those that gave no diagnostic
        self._normalized = cache(normalized)
        self._matrix_jobs = self._matrix_bytes = 0

    def resolve(self, entry: JobEntry) -> dict[str, Job]:
        """By id: one job, those of its matrix, or none where it has no usable id."""
        job, inventory = entry.spec, self._inventory
        terms = self._resolved.get((job.terms, entry.constraints)) or self._resolve_terms(entry)
        if "project" in entry.bad_fields:
            return {}
        if (project := self._projects.get(job.project)) is None:
            inventory.check_reference(entry, "project", "Project", job.project, self._projects)
        elif (cap := project.max_priority) is not None and terms.priority > cap:
            self._refuse_priority(entry, project)
        if not inventory.declare(entry, job_id := job.id):
            return {}
        job = replace(job, terms=terms, project=project.name if project else job.project)
        return self._expand(entry, job, entry.matrix) if entry.matrix else {job_id: job}

    def _refuse_priority(self, entry: JobEntry, project: Project) -> None:
        cap = project.max_priority
        while (parent := self._projects.get(project.parent)) and parent.max_priority == cap:
            project = parent
        message = f"priority {entry.spec.terms.priority} is above the maxPriority of {project.name!r}, {cap}"
        hint = f"Use {cap} or less, or have the Project's maxPriority raised."
        self._inventory.error(entry, ("priority",), "max-priority", message, hint)

    def _resolve_terms(self, entry: JobEntry) -> Terms:
        own, reported = entry.spec.terms, len(self._inventory.problems)
        selector: Selector = ()
        for field, clauses in entry.constraints:
            selector += self._rules.selector(entry, (field,), clauses)
        if own.same_label:
            self._rules.check_key(entry, ("sameLabel",), own.same_label)
        request = self._requests.setdefault(own.request, own.request)
        terms = replace(own, request=request, constraints=self._normalized(selector))
        terms = self._terms.setdefault(terms, terms)
        if len(self._inventory.problems) == reported:
            self._resolved[own, entry.constraints] = terms
        return terms

    def _expand(self, entry: JobEntry, job: Job, matrix: Mapping[str, list[str]]) -> dict[str, Job]:
        if not self._within_limits(entry, job.launch, matrix):
            return {}
        jobs = {}
        for name, variables in _combinations(job.name, matrix):
            launch = replace(job.launch, env=dict(sorted((job.launch.env | variables).items())))
            hashed = run_hash(launch, job.terms.request, job.terms.replicas, entry.run)
            one = replace(job, name=name, launch=launch, run_hash=hashed, matrix=job.id)
            if self._inventory.declare(entry, one.id):
                jobs[one.id] = one
        return jobs

    def _within_limits(self, entry: JobEntry, launch: Launch, matrix: Mapping[str, list[str]]) -> bool:
        count, size = _matrix_size(launch, matrix)
        if count > (most := limits.MATRIX_JOBS):
            message = f"this matrix has more than the limit of {most:,} combinations"
        elif self._matrix_jobs + count > (most := limits.MATRIX_JOBS_IN_REPO):
            message = f"the repo's matrices have more than the limit of {most:,} combinations"
        elif self._matrix_bytes + size > (most := limits.MATRIX_BYTES):
            message = f"the text of the repo's matrix jobs passes the limit of {most >> 20}Mi"
        else:
            self._matrix_jobs += count
            self._matrix_bytes += size
            return True
        hint = "Use fewer values, or loop inside each job."
        self._inventory.error(entry, ("matrix",), "limit", message, hint)
        return False


def _check_paths(inventory: Inventory) -> None:
    """The inventory has already refused the jobs that are in another project's paths."""
    paths, owners = inventory.paths.by_project, cache(inventory.paths.owners)
    for entry in inventory.job_documents if paths else ():
        project, file = entry.spec.project, entry.document.file.name
        if project in paths and "project" not in entry.bad_fields and not owners(file):
            message = f"jobs of {project!r} may be declared only in {', '.join(paths[project])}"
            hint = "Move the job there, or change its project."
            inventory.error(entry, ("project",), "outside-paths", message, hint)


def _combinations(name: str, matrix: Mapping[str, list[str]]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each job's name, like `sweep-lr-0.1-seed-2`, and its variables.

    Where the values can't be read back from such a name, it ends in `--` and a hash of them. A name depends only
    on the values, and no release may change it: it is the job's id.
    """
    keys = sorted(matrix)
    words = [_slug(key).lower() for key in keys]
    taken = {part for word in words for part in word.split("-")}
    axes = [
        [(value, f"{word}-{_slug(value)}".strip("-"), _is_plain(value, taken)) for value in matrix[key]]
        for key, word in zip(keys, words, strict=True)
    ]
    for choice in itertools.product(*axes):
        values, parts, plain = zip(*choice, strict=True)
        variables = dict(zip(keys, values, strict=True))
        full = "-".join((name, *parts))
        if len(full) > LONGEST_MATRIX_NAME or not all(plain) or not all(words):
            full = f"{full[: LONGEST_MATRIX_NAME - 14].rstrip('-')}--{digest(variables)[:12]}"
        yield full, variables


def _slug(text: str) -> str:
    return _OTHER.sub("-", text[:LONGEST_MATRIX_NAME]).strip("-")


def _is_plain(value: str, key_words: set[str]) -> bool:
    """`1e-3` is, unless a variable is named `3`."""
    return bool(_PLAIN.fullmatch(value)) and key_words.isdisjoint(value.split("-")[1:])
