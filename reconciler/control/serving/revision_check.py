"""Decides whether a server accepts a revision. It repeats every check that a client may already have made."""

from functools import cached_property

from reconciler.backends.protocol import Backend
from reconciler.control.applying.guards import refuse_mass_removal, refuse_unsupported, refuse_wrong_backend
from reconciler.control.applying.plan import raise_on_errors
from reconciler.control.authoring.validate import diagnostics_with_change
from reconciler.control.backend_choice import observe_for
from reconciler.model.desired import DesiredState
from reconciler.model.job_diff import changed_jobs
from reconciler.planning.guards import mass_removal
from reconciler.repo.load import LoadedRepo
from reconciler.reports.forecast import forecast


class RevisionCheck:
    """Checks one revision for a server. A constructor error may be temporary; a refusal by `check` is final."""

    def __init__(self, backend: Backend, loaded: LoadedRepo) -> None:
        self._loaded = loaded
        self._target = backend.target
        self.last = backend.accepted()
        self.replacing = self.last.desired.content_hash if self.last else ""
        has_nodes = self.last or self._target.backend != "local"  # local nodes come with the first revision
        self._observed = observe_for(backend, loaded.desired) if loaded.desired and has_nodes else None

    @cached_property
    def is_small(self) -> bool:
        """It changes only jobs, and at most half of the running ones, so it can't be a mass removal."""
        desired, last, observed = self._loaded.desired, self.last, self._observed
        if not (desired and last and observed):
            return False
        if last.approval or observed.paused or observed.records.counters.content_hash != self.replacing:
            return False  # stops of the last revision may be still to come, and count with this one's
        if (changed := changed_jobs(last.desired, desired)) is None:
            return False
        running = {
            job_id for job_id, job in observed.records.jobs.items() if job.attempt and not job.attempt.stop
        }
        ended = sum(each.state != "running" for node in observed.nodes.values() for each in node.replicas)
        touched = len(changed & running)
        return not touched or 2 * touched <= len(running) - ended

    def check(self, *, allow_mass_removal: bool) -> DesiredState:
        desired, last, observed = self._loaded.require(), self.last, self._observed
        refuse_wrong_backend(desired, self._target)
        if observed:
            refuse_unsupported(desired, observed)
        if last and observed and desired.content_hash != self.replacing:
            raise_on_errors(diagnostics_with_change(last.desired, self._loaded))
            if not (allow_mass_removal or self.is_small):
                plan = forecast(desired, observed, observed.at).plan
                refuse_mass_removal(mass_removal(desired, last.desired, observed, plan))
        return desired
