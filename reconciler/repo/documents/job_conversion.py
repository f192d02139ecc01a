"""Turns a Job document into the model's Job, and checks the fields that need or exclude each other."""

from collections.abc import Iterator
from itertools import compress

from reconciler.model.job_variables import port_variable
from reconciler.model.jobs import GitSource, Job, Launch, Mount, Request, Terms, run_hash
from reconciler.model.policy import PLACEHOLDER
from reconciler.model.taints import distinct_tolerations
from reconciler.repo.documents.after import dependencies
from reconciler.repo.documents.job import JobSpec, ResourcesSpec, ShellString
from reconciler.repo.documents.notify import notify_rules
from reconciler.repo.documents.placement import Clause
from reconciler.repo.reading.source_file import FieldPath

Constraints = tuple[tuple[str, tuple[Clause, ...]], ...]
"""A job's unparsed selectors, each with the name of the field that it was typed in."""

FieldProblem = tuple[FieldPath, str, str, str]
"""Of fields that each parse but don't go together: the path within the spec, a code, a message and a hint."""


def job_of(name: str, spec: JobSpec) -> Job:
    """Without its constraints, whose meaning depends on LabelSchemas in other files."""
    terms = Terms(
        request=_request(spec.resources) if spec.resources else Request(),
        replicas=spec.replicas,
        same_label=spec.same_label,
        tolerations=distinct_tolerations([*(spec.tolerations or ()), *(spec.tolerated_taints or ())]),
        priority=spec.priority,
        preemptible=spec.preemptible,
        timeout=spec.timeout,
        checkpoint_every=spec.checkpoint_every,
    )
    launch = Launch(
        command=tuple(spec.command or ()),
        env=dict(sorted(spec.env.items())) if spec.env else {},
        workdir=spec.workdir,
        ports=tuple(sorted(spec.ports)) if spec.ports else (),
        image=spec.image,
        mounts=_mounts(spec) if spec.mounts else (),
        source=GitSource(spec.source.repo, spec.source.ref) if spec.source else None,
        secrets=dict(sorted(spec.secrets.items())) if spec.secrets else {},
        listed_script=_is_listed_script(spec.command or []),
    )
    # `import` writes a running job's command as a placeholder followed by that job's run hash.
    imported_hash = launch.command[1] if len(launch.command) == 2 and launch.command[0] == PLACEHOLDER else ""
    return Job(
        project=spec.project,
        name=name,
        terms=terms,
        launch=launch,
        run_hash=imported_hash or run_hash(launch, terms.request, terms.replicas, spec.run),
        restart=spec.restart,
        max_retries=3 if spec.max_retries is None else spec.max_retries,
        grace_period=spec.grace_period,
        suspend=spec.suspend,
        max_parallel=spec.max_parallel,
        notify=notify_rules(spec.notify),
        after=dependencies(spec.project, spec.after) if spec.after else (),
        cron=spec.cron,
    )


def _is_listed_script(command: list[str]) -> bool:
    if isinstance(command, ShellString) or len(command) != 3:
        return False
    return command[:2] == ["sh", "-c"] and "$(" in command[2]


def constraints_of(spec: JobSpec) -> Constraints:
    fields = "constraints", "matchLabels", "requiredLabels"
    clauses = spec.constraints, spec.match_labels, spec.required_labels
    return tuple(compress(zip(fields, clauses, strict=True), clauses))


def _request(spec: ResourcesSpec) -> Request:
    gpus = spec.gpus or (1 if spec.gpu_memory or spec.mig_profile else 0)
    size, share = spec.gpu_memory or (0, 0)
    return Request(gpus, size, share, spec.gpu_compute, spec.mig_profile, spec.cpu, spec.memory)


def _mounts(spec: JobSpec) -> tuple[Mount, ...]:
    """By target, so that their order in the file restarts nothing."""
    mounts = {
        each.target: Mount(each.source, each.target, each.read_only, each.claim) for each in spec.mounts or ()
    }
    return tuple(mounts[target] for target in sorted(mounts))


def job_problems(spec: JobSpec, bad_fields: frozenset[str]) -> Iterator[FieldProblem]:
    if spec.resources:
        yield from _resource_problems(spec.resources)
    if not (spec.command or spec.image or bad_fields & {"command", "image"}):
        hint = "Add command to spec, or an image that has its own."
        yield ("command",), "missing-field", "spec.command is required", hint
    if spec.source and spec.workdir:
        message = "source is checked out as the working folder, so there can be no workdir"
        yield ("workdir",), "conflict", message, "Remove it, and use cd in the command."
    if spec.max_retries is not None and spec.restart != "on-failure" and "restart" not in bad_fields:
        message = f"maxRetries has no effect with restart: {spec.restart}"
        yield ("maxRetries",), "no-effect", message, "Set restart: on-failure, or remove it."
    if spec.max_parallel and not spec.matrix and "matrix" not in bad_fields:
        message = "maxParallel has no effect without a matrix"
        yield ("maxParallel",), "no-effect", message, "Remove it."
    if spec.cron and spec.restart == "always":
        message = "a service never finishes, so cron would never run it again"
        yield ("cron",), "conflict", message, "Remove cron, or restart: always."
    if spec.mounts:
        yield from _mount_problems(spec, bad_fields)
    if spec.ports or spec.secrets or spec.matrix:
        yield from _variable_problems(spec)


def _resource_problems(spec: ResourcesSpec) -> Iterator[FieldProblem]:
    if spec.mig_profile and (spec.gpu_memory or spec.gpu_compute or spec.gpus not in (None, 1)):
        message = "migProfile asks for exactly one instance for each replica"
        hint = "Remove gpus, gpuMemory and gpuCompute. For more instances, raise replicas."
        yield ("resources", "migProfile"), "conflict", message, hint
    elif spec.gpu_compute and not spec.gpu_memory:
        message = "gpuCompute has no effect without gpuMemory"
        yield ("resources", "gpuCompute"), "no-effect", message, "Add gpuMemory."
    elif spec.gpu_memory and spec.gpus == 0:
        message = "gpuMemory is a share of at least one GPU"
        yield ("resources", "gpus"), "conflict", message, "Remove gpus, or gpuMemory."


def _mount_problems(spec: JobSpec, bad_fields: frozenset[str]) -> Iterator[FieldProblem]:
    if not spec.image and "image" not in bad_fields:
        hint = "Add image, or use the node's paths directly."
        yield ("mounts",), "no-effect", "mounts has no effect without an image", hint
    targets = set()
    for index, each in enumerate(spec.mounts or ()):
        if each.source and each.claim:
            yield (
                ("mounts", index, "claim"),
                "conflict",
                "a mount has a source or a claim, not both",
                "Remove one.",
            )
        elif not (each.source or each.claim):
            hint = "Add source, a path on the node; or on Kubernetes claim, a PersistentVolumeClaim."
            yield ("mounts", index), "missing-field", "a mount needs a source or a claim", hint
        if each.target in targets:
            message = f"two mounts have the target {each.target}"
            yield ("mounts", index, "target"), "conflict", message, "Remove one."
        targets.add(each.target)


def _variable_problems(spec: JobSpec) -> Iterator[FieldProblem]:
    sources = dict.fromkeys(spec.env or (), "env")
    claims: list[tuple[FieldPath, str, str]] = []
    claims += ((("matrix", key), key, "the matrix") for key in spec.matrix or ())
    claims += ((("secrets", key), key, "secrets") for key in spec.secrets or ())
    for index, port in enumerate(spec.ports or ()):
        claims.append((("ports", index), port_variable(port), f"the port {port}"))
    for path, variable, source in claims:
        if variable in sources:
            yield (
                path,
                "conflict",
                f"{variable} is set by both {sources[variable]} and {source}",
                "Remove one.",
            )
        sources[variable] = source
