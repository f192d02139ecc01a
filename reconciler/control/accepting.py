"""A server's verdict on a revision. It trusts no check that somebody else has made."""

from reconciler.backends.protocol import Backend
from reconciler.control.cluster import observe_for
from reconciler.control.guards import refuse_mass_removal, refuse_unsupported, refuse_wrong_backend
from reconciler.control.plans import refuse
from reconciler.control.validation import with_change
from reconciler.model.desired import DesiredState
from reconciler.planning.forecast import forecast
from reconciler.planning.guards import mass_removal
from reconciler.repo.load import Loaded


class Candidate:
    """Making one may fail for a cause that passes. What `check` refuses, it refuses for good."""

    def __init__(self, backend: Backend, loaded: Loaded) -> None:
        self._loaded = loaded
        self._target = backend.target
        self.last = backend.accepted()
        has_nodes = self.last or self._target.backend != "local"  # whose nodes come from the first revision
        self._observed = observe_for(backend, loaded.desired) if loaded.desired and has_nodes else None

    @property
    def replacing(self) -> str:
        return self.last.desired.content_hash if self.last else ""

    def check(self, *, allow_mass_removal: bool) -> DesiredState:
        desired, last, observed = self._loaded.require(), self.last, self._observed
        refuse_wrong_backend(desired, self._target)
        if observed:
            refuse_unsupported(desired, observed)
        if last and observed and desired.content_hash != self.replacing:
            refuse(with_change(last.desired, self._loaded))
            if not allow_mass_removal:
                plan = forecast(desired, observed, observed.at).plan
                refuse_mass_removal(mass_removal(desired, last.desired, observed, plan))
        return desired
