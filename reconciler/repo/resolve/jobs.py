"""Job documents as jobs. Equal terms are one object, so that later work is done once for each shape."""

import fnmatch
import math
from collections.abc import Iterable, Mapping
from functools import cache

from msgspec.structs import replace

from reconciler.model.jobs import Job, Launch, Request, Terms, run_hash
from reconciler.model.policy import PLACEHOLDER
from reconciler.model.selector_syntax import normalized
from reconciler.model.selectors import Selector
from reconciler.repo import limits
from reconciler.repo.documents.demands import decode_demands
from reconciler.repo.documents.entries import Entry
from reconciler.repo.documents.job_draft import JobDraft
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.resolve.label_rules import LabelRules
from reconciler.repo.resolve.matrix import combinations


def resolve_jobs(inventory: Inventory, rules: LabelRules) -> dict[str, Job]:
    resolver = JobResolver(inventory, rules, inventory.projects)
    jobs: dict[str, Job] = {}
    for entry in inventory.job_documents:
        resolver.add(entry, jobs)
    _check_paths(inventory)
    return {job_id: jobs[job_id] for job_id in sorted(jobs)}


class JobResolver:
    def __init__(self, inventory: Inventory, rules: LabelRules, projects: Mapping[str, object]) -> None:
        self._inventory = inventory
        self._rules = rules
        self._projects = projects
        self._requests: dict[Request, Request] = {}
        self._terms: dict[Terms, Terms] = {}
        self._blameless: dict[bytes, Terms] = {}  # by demands that the label rules have nothing to say of
        self._normalized = cache(normalized)
        self._matrix_jobs = self._matrix_bytes = 0

    def resolve(self, entry: Entry[JobDraft]) -> list[Job]:
        jobs: dict[str, Job] = {}
        self.add(entry, jobs)
        return list(jobs.values())

    def add(self, entry: Entry[JobDraft], jobs: dict[str, Job]) -> None:
        draft, inventory = entry.spec, self._inventory
        terms = self._blameless.get(draft.demands) or self._terms_of(entry)
        if "project" in entry.damaged:
            return
        if draft.project not in self._projects:
            inventory.refers(entry, "project", "Project", draft.project, self._projects)
        job_id, command = f"{draft.project}/{entry.name}", draft.launch.command
        if not inventory.declare(entry, job_id):
            return
        # A placeholder carries the run hash of the job that it stands for.
        imported_hash = command[1] if len(command) == 2 and command[0] == PLACEHOLDER else ""
        job = Job(
            draft.project,
            entry.name,
            terms,
            draft.launch,
            imported_hash or draft.run_hash,
            draft.restart,
            draft.max_retries,
            draft.grace_period,
            draft.suspend,
        )
        if draft.matrix:
            jobs.update((each.id, each) for each in self._expand(entry, job, draft.matrix))
        else:
            jobs[job_id] = job

    def _terms_of(self, entry: Entry[JobDraft]) -> Terms:
        demands, rules = decode_demands(entry.spec.demands), self._rules
        reported = len(self._inventory.problems)
        typed: Selector = ()
        for field, clauses in demands.clauses.items():
            typed += rules.selector(entry, (field,), clauses)
        constraints = self._normalized(typed)
        if demands.terms.same_label:
            rules.check_key(entry, ("sameLabel",), demands.terms.same_label)
        request = self._requests.setdefault(demands.terms.request, demands.terms.request)
        terms = replace(demands.terms, request=request, constraints=constraints)
        terms = self._terms.setdefault(terms, terms)
        if len(self._inventory.problems) == reported:
            self._blameless[entry.spec.demands] = terms
        return terms

    def _expand(self, entry: Entry[JobDraft], job: Job, matrix: Mapping[str, list[str]]) -> list[Job]:
        if not self._within_limits(entry, job.launch, matrix):
            return []
        jobs, draft = [], entry.spec
        for name, variables in combinations(job.name, matrix):
            launch = replace(job.launch, env=dict(sorted((job.launch.env | variables).items())))
            hashed = run_hash(launch, job.terms.request, job.terms.replicas, draft.run)
            one = replace(
                job, name=name, launch=launch, run_hash=hashed, matrix=job.id, max_parallel=draft.max_parallel
            )
            if self._inventory.declare(entry, one.id):
                jobs.append(one)
        return jobs

    def _within_limits(self, entry: Entry[JobDraft], launch: Launch, matrix: Mapping[str, list[str]]) -> bool:
        count = math.prod(map(len, matrix.values()))
        texts = [*launch.command, *launch.env, *launch.env.values(), *matrix, launch.workdir, *launch.ports]
        texts += [launch.image, *launch.secrets, *launch.secrets.values()]
        texts += map(str, (*launch.mounts, launch.source or ""))
        texts += [max(values, key=len) for values in matrix.values()]
        size = count * sum(len(text) + 16 for text in texts)
        if count > limits.MATRIX_JOBS:
            message = f"this matrix has more than the limit of {limits.MATRIX_JOBS:,} combinations"
        elif self._matrix_jobs + count > limits.MATRIX_JOBS_IN_REPO:
            message = (
                f"the repo's matrices have more than the limit of {limits.MATRIX_JOBS_IN_REPO:,} combinations"
            )
        elif self._matrix_bytes + size > limits.MATRIX_BYTES:
            message = f"the text of the repo's matrix jobs passes the limit of {limits.MATRIX_BYTES >> 20}Mi"
        else:
            self._matrix_jobs += count
            self._matrix_bytes += size
            return True
        self._inventory.error(
            entry, ("matrix",), "limit", message, "Use fewer values, or loop inside each job."
        )
        return False


def _check_paths(inventory: Inventory) -> None:
    paths = {name: entry.spec.paths for name, entry in inventory.projects.items() if entry.spec.paths}
    is_allowed = cache(lambda project, file: may_declare(paths[project], file))
    for entry in inventory.job_documents if paths else ():
        project = entry.spec.project
        if (
            project in paths
            and "project" not in entry.damaged
            and not is_allowed(project, entry.document.file.name)
        ):
            message = f"jobs of {project!r} may be declared only in {', '.join(paths[project])}"
            hint = "Move the job there, or change its project."
            inventory.error(entry, ("project",), "outside-paths", message, hint)


def may_declare(paths: Iterable[str], file: str) -> bool:
    """Whether a project with these `paths` may have jobs in this file."""
    return any(_is_under(file.split("/"), path_parts(path)) for path in paths)


def path_parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def _is_under(file: list[str], pattern: list[str]) -> bool:
    """Part by part, so that neither `team-a` nor `*` reaches further than it does in CODEOWNERS."""
    if not pattern or not file:
        return not pattern
    if pattern[0] == "**":
        return _is_under(file, pattern[1:]) or _is_under(file[1:], pattern)
    return fnmatch.fnmatchcase(file[0], pattern[0]) and _is_under(file[1:], pattern[1:])
