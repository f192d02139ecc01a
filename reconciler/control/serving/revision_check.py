"""Decides whether a server accepts a revision. It repeats every check that a client may already have made."""

from reconciler.backends.protocol import Backend
from reconciler.calendars import CALENDAR
from reconciler.control.applying.guards import refuse_mass_removal, refuse_unsupported, refuse_wrong_backend
from reconciler.control.applying.plan import raise_on_errors
from reconciler.control.authoring.validate import diagnostics_with_change
from reconciler.control.backend_choice import observe_for
from reconciler.model.desired import DesiredState
from reconciler.repo.checks.reservations import errors_on_cluster
from reconciler.repo.load import LoadedRepo
from reconciler.reports.mass_removal import MassRemoval, find_mass_removal, is_small_change


class RevisionCheck:
    """Checks one revision for a server. A constructor error may be temporary; a refusal by a method is final.

    Only the constructor uses the back end. The methods may take long, and run on any thread.
    """

    def __init__(self, backend: Backend, loaded: LoadedRepo) -> None:
        self._loaded = loaded
        self._target = backend.target
        self.last = backend.accepted()
        self.replacing = self.last.desired.content_hash if self.last else ""
        has_nodes = self.last or self._target.backend != "local"  # local nodes come with the first revision
        self.observed = observe_for(backend, loaded.desired) if loaded.desired and has_nodes else None

    def check(self, *, allow_mass_removal: bool) -> DesiredState:
        """The revision as a whole."""
        desired = self._loaded.require()
        self.refuse_errors(desired)
        if not allow_mass_removal and (removal := self.mass_removal(desired)):
            refuse_mass_removal(removal.message)
        return desired

    def refuse_errors(self, desired: DesiredState) -> None:
        """`desired` is the revision's, or differs from that only in its jobs."""
        refuse_wrong_backend(desired, self._target)
        if self.observed:
            refuse_unsupported(desired, self.observed)
            last = self.last.desired if self.last else None
            raise_on_errors(errors_on_cluster(self._loaded.inventory, desired, last, self.observed))
        if self.last and desired.content_hash != self.replacing:
            raise_on_errors(diagnostics_with_change(self.last.desired, self._loaded))

    def mass_removal(self, desired: DesiredState) -> MassRemoval | None:
        if not self.observed or self.is_small(desired):
            return None
        return find_mass_removal(desired, self.last.desired if self.last else None, self.observed, CALENDAR)

    def is_small(self, desired: DesiredState) -> bool:
        """Whether it can be no mass removal, told without a forecast."""
        last, observed = self.last, self.observed
        if not (last and observed):
            return False
        if last.approval or observed.paused or observed.records.counters.content_hash != self.replacing:
            return False  # stops of the last revision may be still to come, and count with this one's
        return is_small_change(desired, last.desired, observed)
