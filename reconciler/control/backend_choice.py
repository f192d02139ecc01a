"""Finds the back end that holds a repo's state. Each is imported when it is asked for: a plan may need none."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from reconciler.model.desired import Cluster, DesiredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.observed import Observed, Target
from reconciler.model.records import Records
from reconciler.planning.predict import retire_others, with_simulated_nodes

if TYPE_CHECKING:
    from reconciler.backends.kubernetes.api import KubeApi
    from reconciler.backends.protocol import Backend


class KubernetesTarget(NamedTuple):
    """What `--kubernetes` points at: a context of the kubeconfig, and the namespace that holds the state."""

    context: str | None = None
    namespace: str | None = None

    def api(self) -> "KubeApi":
        from reconciler.backends.kubernetes.api import KubeApi
        from reconciler.backends.kubernetes.credentials import Credentials

        return KubeApi(Credentials(self.context), self.namespace)

    def backend(self, name: str, planned: Cluster | None = None) -> "Backend":
        from reconciler.backends.kubernetes.backend import KubernetesBackend

        return KubernetesBackend(self.api(), name, planned)


class Location(NamedTuple):
    """Where a command finds the repo's folder and the cluster's state."""

    folder: Path
    state_dir: Path | None = None
    kubernetes: KubernetesTarget | None = None


def backend_for(location: Location, desired: DesiredState) -> "Backend":
    name = desired.cluster.name
    if location.kubernetes:
        return location.kubernetes.backend(name, desired.cluster)
    from reconciler.backends.local import LocalBackend, default_state_dir

    return LocalBackend(location.state_dir or default_state_dir(name), name, desired.machines)


def locate_state(location: Location) -> tuple[str | None, Path | None]:
    """The cluster's name and its state folder, if they can be found. The repo may no longer load."""
    from reconciler.backends.local import default_state_dir
    from reconciler.repo.cluster_name import find_cluster_name

    name = find_cluster_name(location.folder) if location.folder.is_dir() else None
    if location.state_dir:
        return name, location.state_dir
    return name, default_state_dir(name) if name else _last_applied_from(location.folder)


def find_backend(location: Location) -> "Backend | None":
    """None where nothing has been applied."""
    if location.kubernetes:
        from reconciler.repo.cluster_name import find_cluster_name

        backend = location.kubernetes.backend(
            (location.folder.is_dir() and find_cluster_name(location.folder)) or ""
        )
        return backend if backend.accepted() else None
    from reconciler.backends.local import LocalBackend, stored_state

    name, state_dir = locate_state(location)
    stored = state_dir and stored_state(state_dir)
    return LocalBackend(state_dir, name or stored.cluster) if state_dir and stored else None


def _last_applied_from(folder: Path) -> Path | None:
    from reconciler.backends.local import stored_state
    from reconciler.store.folders import state_root

    found = []
    for state_dir in sorted(state_root().iterdir()) if state_root().is_dir() else ():
        try:
            stored = stored_state(state_dir) if state_dir.is_dir() else None
        except ReconcilerError:
            continue  # another cluster's state is damaged
        if stored and stored.revision and stored.revision.folder == str(folder.resolve()):
            found.append(state_dir)
    return found[0] if len(found) == 1 else None


def observe_for(backend: "Backend", desired: DesiredState) -> Observed:
    """The cluster with the nodes that it will have once this desired state is accepted."""
    observed = backend.observe()
    simulated = all(report.hardware.simulated for report in observed.nodes.values())
    if backend.target.backend == "local" and not desired.machines and simulated:
        from reconciler.backends.local import this_machine

        return replace(observed, nodes=retire_others(observed, dict([this_machine()])))
    return with_simulated_nodes(observed, desired)


def empty_cluster(desired: DesiredState) -> Observed:
    """The repo's simulated nodes, if it has any, before anything is applied."""
    return with_simulated_nodes(
        Observed(Target(desired.cluster.name, "local", ""), time.time(), {}, Records()), desired
    )
