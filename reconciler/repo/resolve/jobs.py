"""Job documents as jobs. Equal terms are one object, so that later work is done once for each shape."""

import fnmatch
import math
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from reconciler.model.jobs import Job, Launch, Request, Terms, run_hash
from reconciler.model.selector_syntax import normalized
from reconciler.model.selectors import Selector
from reconciler.model.taints import Toleration
from reconciler.planning.placeholders import is_placeholder
from reconciler.repo import limits
from reconciler.repo.documents.entries import Entry
from reconciler.repo.documents.job import JobSpec, Resources
from reconciler.repo.reading.source import FieldPath
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.resolve.label_rules import LabelRules
from reconciler.repo.resolve.launch import resolve_launch
from reconciler.repo.resolve.matrix import combinations

_NOTHING = Request()


def resolve_jobs(inventory: Inventory, rules: LabelRules) -> dict[str, Job]:
    resolver = JobResolver(inventory, rules, inventory.projects)
    jobs: dict[str, Job] = {}
    for entry in inventory.job_documents:
        _check_path(inventory, entry)
        jobs.update((job.id, job) for job in resolver.resolve(entry))
    return {job_id: jobs[job_id] for job_id in sorted(jobs)}


def distinct_tolerations(tolerations: Iterable[Toleration]) -> tuple[Toleration, ...]:
    return tuple(sorted(set(tolerations), key=str))


class JobResolver:
    def __init__(self, inventory: Inventory, rules: LabelRules, projects: Mapping[str, object]) -> None:
        self._inventory = inventory
        self._rules = rules
        self._projects = projects
        self._requests: dict[Request, Request] = {}
        self._terms: dict[Terms, Terms] = {}
        self._matrix_jobs = self._matrix_bytes = 0

    def resolve(self, entry: Entry[JobSpec]) -> list[Job]:
        spec, inventory = entry.spec, self._inventory
        terms = self._terms_of(entry)
        launch = resolve_launch(inventory, entry)
        if spec.ports or spec.secrets or spec.matrix or spec.max_retries is not None or spec.max_parallel:
            self._check_fields(entry)
        if "project" in entry.damaged:
            return []
        inventory.refers(entry, "project", "Project", spec.project, self._projects)
        job = Job(
            project=spec.project,
            name=entry.name,
            terms=terms,
            launch=launch,
            run_hash=_imported_hash(launch) or run_hash(launch, terms.request, spec.replicas, spec.run),
            restart=spec.restart,
            max_retries=3 if spec.max_retries is None else spec.max_retries,
            grace_period=spec.grace_period,
            suspend=spec.suspend,
        )
        if not inventory.declare(entry, job.id):
            return []
        return self._expand(entry, job, spec.matrix) if spec.matrix else [job]

    def _terms_of(self, entry: Entry[JobSpec]) -> Terms:
        spec, rules = entry.spec, self._rules
        constraints: Selector = ()
        if spec.constraints or spec.match_labels or spec.required_labels:
            constraints = normalized(
                rules.selector(entry, ("constraints",), spec.constraints)
                + rules.selector(entry, ("matchLabels",), spec.match_labels)
                + rules.selector(entry, ("requiredLabels",), spec.required_labels)
            )
        if spec.same_label:
            rules.check_key(entry, ("sameLabel",), spec.same_label)
        tolerations = [*(spec.tolerations or ()), *(spec.tolerated_taints or ())]
        terms = Terms(
            request=self._request(entry, spec.resources) if spec.resources else _NOTHING,
            replicas=spec.replicas,
            same_label=spec.same_label,
            constraints=constraints,
            tolerations=distinct_tolerations(tolerations) if tolerations else (),
            priority=spec.priority,
            preemptible=spec.preemptible,
            timeout=spec.timeout,
        )
        return self._terms.setdefault(terms, terms)

    def _request(self, entry: Entry[JobSpec], spec: Resources) -> Request:
        def refuse(field: str, code: str, message: str, hint: str) -> None:
            self._inventory.error(entry, ("resources", field), code, message, hint)

        if spec.mig_profile and (spec.gpu_memory or spec.gpu_compute or spec.gpus not in (None, 1)):
            hint = "Remove gpus, gpuMemory and gpuCompute. For more instances, raise replicas."
            refuse(
                "migProfile", "conflict", "migProfile asks for exactly one instance for each replica", hint
            )
        elif spec.gpu_compute and not spec.gpu_memory:
            refuse("gpuCompute", "no-effect", "gpuCompute has no effect without gpuMemory", "Add gpuMemory.")
        elif spec.gpu_memory and spec.gpus == 0:
            refuse(
                "gpus", "conflict", "gpuMemory is a share of at least one GPU", "Remove gpus, or gpuMemory."
            )
        gpus = spec.gpus or (1 if spec.gpu_memory or spec.mig_profile else 0)
        size, share = spec.gpu_memory or (0, 0)
        request = Request(gpus, size, share, spec.gpu_compute, spec.mig_profile, spec.cpu, spec.memory)
        return self._requests.setdefault(request, request)

    def _check_fields(self, entry: Entry[JobSpec]) -> None:
        spec, error = entry.spec, self._inventory.error
        if spec.max_retries is not None and spec.restart != "on-failure" and "restart" not in entry.damaged:
            message = f"maxRetries has no effect with restart: {spec.restart}"
            error(entry, ("maxRetries",), "no-effect", message, "Set restart: on-failure, or remove it.")
        if spec.max_parallel and not spec.matrix and "matrix" not in entry.damaged:
            error(
                entry,
                ("maxParallel",),
                "no-effect",
                "maxParallel has no effect without a matrix",
                "Remove it.",
            )
        sources = dict.fromkeys(spec.env or (), "env")
        claims: list[tuple[FieldPath, str, str]] = [
            (("matrix", key), key, "the matrix") for key in spec.matrix or ()
        ]
        claims += [(("secrets", key), key, "secrets") for key in spec.secrets or ()]
        claims += [
            (("ports", index), f"PORT_{port.upper().replace('-', '_')}", f"the port {port}")
            for index, port in enumerate(spec.ports or ())
        ]
        for path, variable, source in claims:
            if variable in sources:
                message = f"{variable} is set by both {sources[variable]} and {source}"
                error(entry, path, "conflict", message, "Remove one.")
            sources[variable] = source

    def _expand(self, entry: Entry[JobSpec], job: Job, matrix: Mapping[str, list[str]]) -> list[Job]:
        if not self._within_limits(entry, job.launch, matrix):
            return []
        jobs, spec = [], entry.spec
        for name, variables in combinations(job.name, matrix):
            launch = replace(job.launch, env=dict(sorted((job.launch.env | variables).items())))
            hashed = run_hash(launch, job.terms.request, spec.replicas, spec.run)
            one = replace(
                job, name=name, launch=launch, run_hash=hashed, matrix=job.id, max_parallel=spec.max_parallel
            )
            if self._inventory.declare(entry, one.id):
                jobs.append(one)
        return jobs

    def _within_limits(self, entry: Entry[JobSpec], launch: Launch, matrix: Mapping[str, list[str]]) -> bool:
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


def _imported_hash(launch: Launch) -> str:
    """A placeholder carries the run hash of the job that it stands for."""
    return launch.command[1] if len(launch.command) == 2 and is_placeholder(launch.command) else ""


def _check_path(inventory: Inventory, entry: Entry[JobSpec]) -> None:
    project = inventory.projects.get(entry.spec.project)
    if project is None or project.spec.paths is None or "project" in entry.damaged:
        return
    if not may_declare(project.spec.paths, entry.document.file.name):
        message = f"jobs of {project.name!r} may be declared only in {', '.join(project.spec.paths)}"
        inventory.error(
            entry, ("project",), "outside-paths", message, "Move the job there, or change its project."
        )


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
