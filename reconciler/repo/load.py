"""Loads a cluster repo from a folder or a commit: a desired state, or every reason why there is none.

No stage stops at an error. Each goes on with what it could read and adds to one list of diagnostics, so that a
single run shows them all. The desired state is given only if none is an error: a job that was left out because
of a typo would otherwise be stopped.
"""

import gc
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from reconciler.model.desired import DesiredState, Revision
from reconciler.model.diagnostics import Diagnostic, InvalidInput
from reconciler.model.names import counted
from reconciler.model.value import digest
from reconciler.repo.cache import read_all
from reconciler.repo.checks.jobs import check_jobs
from reconciler.repo.checks.known_nodes import known_nodes
from reconciler.repo.checks.parents import check_parents
from reconciler.repo.checks.placeholders import check_placeholders
from reconciler.repo.checks.pools import check_capacity, check_nodes, check_pools
from reconciler.repo.reading.files import RepoFiles, read_files
from reconciler.repo.resolve.cluster import resolve_cluster
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.resolve.jobs import resolve_jobs
from reconciler.repo.resolve.machines import resolve_machines
from reconciler.repo.resolve.policies import resolve_policies
from reconciler.repo.resolve.pools import resolve_nodes, resolve_pools
from reconciler.repo.resolve.projects import resolve_projects
from reconciler.repo.resolve.reservations import resolve_reservations


@dataclass(frozen=True)
class LoadedRepo:
    """The result of a load, with the documents and files that it came from."""

    desired: DesiredState | None  # None where there is any error
    diagnostics: tuple[Diagnostic, ...]
    revision: Revision
    inventory: Inventory = field(repr=False, compare=False)
    source: RepoFiles = field(repr=False, compare=False)

    @property
    def files(self) -> Mapping[str, bytes]:
        return self.source.contents

    @property
    def label_schemas(self) -> tuple[str, ...]:
        return tuple(entry.document.text for entry in self.inventory.schemas.values())

    def require(self) -> DesiredState:
        if self.desired is None:
            raise invalid("the cluster repo", self.diagnostics)
        return self.desired


def load(
    folder: Path, revision: str | None = None, overlay: Mapping[str, bytes | None] | None = None
) -> LoadedRepo:
    """With a revision, reads the folder as of that commit. The overlay writes or (None) deletes files."""
    with gc_paused():
        return load_files(read_files(folder, revision, overlay or {}))


def load_files(files: RepoFiles, left_out: Collection[str] = ()) -> LoadedRepo:
    """`left_out` are the projects whose files aren't among these."""
    complete = not any(each.severity == "error" for each in files.problems)
    with gc_paused():
        inventory = Inventory(read_all(files.revision.folder, files.contents), complete, files.linked)
        desired = _resolve(inventory, left_out)
    diagnostics = in_order([*files.problems, *inventory.problems])
    return LoadedRepo(desired, diagnostics, files.revision, inventory, files)


def _resolve(inventory: Inventory, left_out: Collection[str]) -> DesiredState | None:
    cluster, rules = resolve_cluster(inventory)
    policies = resolve_policies(inventory)
    pools = resolve_pools(inventory, rules, policies)
    desired = DesiredState(
        cluster=cluster,
        content_hash="",
        label_types=dict(sorted(rules.types.items())),
        policies=policies,
        pools=pools,
        nodes=resolve_nodes(inventory, rules),
        projects=(projects := resolve_projects(inventory, pools)),
        jobs=resolve_jobs(inventory, rules, projects),
        machines=resolve_machines(inventory, rules),
        reservations=resolve_reservations(inventory, rules, cluster, projects),
    )
    nodes = known_nodes(desired)
    check_pools(inventory, rules, desired, nodes)
    check_placeholders(inventory)
    check_parents(inventory, inventory.job_documents, desired.jobs, left_out)
    if inventory.is_valid_apart_from_jobs:  # on a broken picture of the cluster, these would only mislead
        check_nodes(inventory, desired, nodes)
        check_capacity(inventory, desired, nodes)
        check_jobs(inventory, desired, nodes)
    return replace(desired, content_hash=digest(desired)) if inventory.is_valid else None


def in_order(diagnostics: Iterable[Diagnostic]) -> tuple[Diagnostic, ...]:
    return tuple(sorted(set(diagnostics), key=lambda each: (each.file, each.line, each.column, each.message)))


def invalid(subject: str, diagnostics: tuple[Diagnostic, ...]) -> InvalidInput:
    errors = sum(each.severity == "error" for each in diagnostics)
    return InvalidInput(f"{subject} has {counted(errors, 'error')}", diagnostics)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Loading makes millions of objects that stay, and the cycle collector would keep walking them."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
