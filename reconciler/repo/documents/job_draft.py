"""A Job as far as its own document settles it, and the fields of it that need or exclude each other."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from reconciler.model.job_variables import port_variable
from reconciler.model.jobs import Launch, Mount, Source, run_hash
from reconciler.repo.documents.demands import Checked
from reconciler.repo.documents.fields import Fault
from reconciler.repo.documents.job import JobSpec
from reconciler.repo.reading.source import FieldPath


class JobDraft(Struct, frozen=True, array_like=True, gc=False):
    project: str
    demands: bytes
    launch: Launch
    run_hash: str
    run: int
    restart: Literal["never", "on-failure", "always"]
    max_retries: int
    grace_period: float
    suspend: bool
    matrix: dict[str, list[str]] | None
    max_parallel: int | None


def draft_job(spec: JobSpec, demands: Checked) -> JobDraft:
    launch = Launch(
        tuple(spec.command or ()),
        dict(sorted(spec.env.items())) if spec.env else {},
        spec.workdir,
        tuple(sorted(spec.ports)) if spec.ports else (),
        spec.image,
        _mounts(spec) if spec.mounts else (),
        Source(spec.source.repo, spec.source.ref) if spec.source else None,
        dict(sorted(spec.secrets.items())) if spec.secrets else {},
    )
    return JobDraft(
        spec.project,
        demands.encoded,
        launch,
        run_hash(launch, demands.terms.request, demands.terms.replicas, spec.run),
        spec.run,
        spec.restart,
        3 if spec.max_retries is None else spec.max_retries,
        spec.grace_period,
        spec.suspend,
        spec.matrix,
        spec.max_parallel,
    )


def _mounts(spec: JobSpec) -> tuple[Mount, ...]:
    """By target, so that their order in the file restarts nothing."""
    mounts = {each.target: Mount(each.source, each.target, each.read_only) for each in spec.mounts or ()}
    return tuple(mounts[target] for target in sorted(mounts))


def job_faults(spec: JobSpec, damaged: frozenset[str]) -> Iterator[Fault]:
    if not (spec.command or spec.image or damaged & {"command", "image"}):
        hint = "Add command to spec, or an image that has its own."
        yield Fault(("command",), "missing-field", "spec.command is required", hint, at_key=True)
    if spec.source and spec.workdir:
        message = "source is checked out as the working folder, so there can be no workdir"
        yield Fault(("workdir",), "conflict", message, "Remove it, and use cd in the command.")
    if spec.max_retries is not None and spec.restart != "on-failure" and "restart" not in damaged:
        message = f"maxRetries has no effect with restart: {spec.restart}"
        yield Fault(("maxRetries",), "no-effect", message, "Set restart: on-failure, or remove it.")
    if spec.max_parallel and not spec.matrix and "matrix" not in damaged:
        yield Fault(("maxParallel",), "no-effect", "maxParallel has no effect without a matrix", "Remove it.")
    if spec.mounts:
        yield from _mount_faults(spec, damaged)
    if spec.ports or spec.secrets or spec.matrix:
        yield from _variable_faults(spec)


def _mount_faults(spec: JobSpec, damaged: frozenset[str]) -> Iterator[Fault]:
    if not spec.image and "image" not in damaged:
        hint = "Add image, or use the node's paths directly."
        yield Fault(("mounts",), "no-effect", "mounts has no effect without an image", hint)
    targets = set()
    for index, each in enumerate(spec.mounts or ()):
        if each.target in targets:
            message = f"two mounts have the target {each.target}"
            yield Fault(("mounts", index, "target"), "conflict", message, "Remove one.")
        targets.add(each.target)


def _variable_faults(spec: JobSpec) -> Iterator[Fault]:
    sources = dict.fromkeys(spec.env or (), "env")
    claims: list[tuple[FieldPath, str, str]] = [
        (("matrix", key), key, "the matrix") for key in spec.matrix or ()
    ]
    claims += [(("secrets", key), key, "secrets") for key in spec.secrets or ()]
    claims += [
        (("ports", index), port_variable(port), f"the port {port}")
        for index, port in enumerate(spec.ports or ())
    ]
    for path, variable, source in claims:
        if variable in sources:
            message = f"{variable} is set by both {sources[variable]} and {source}"
            yield Fault(path, "conflict", message, "Remove one.")
        sources[variable] = source
