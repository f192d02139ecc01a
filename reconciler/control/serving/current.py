"""What a server's other threads need of the cluster."""

from reconciler.backends.protocol import Backend
from reconciler.model.desired import DesiredState
from reconciler.model.records import Records


def applied_and_records(backend: Backend) -> tuple[DesiredState, Records] | None:
    """For `Controller.change`, which calls it between two steps. None until something is applied."""
    accepted = backend.accepted()
    return (accepted.desired, backend.observe(needs_removed_jobs=False).records) if accepted else None
