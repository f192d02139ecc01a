"""The stages of `apply`: load the repo, review the plan, check the guards, and hand the revision over."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from reconciler.control.applying.guards import (
    GuardOverrides,
    check_guards,
    mass_removal_is_allowed,
    refuse_wrong_backend,
)
from reconciler.control.applying.plan import refuse_errors, review_change
from reconciler.control.authoring.validate import PullRequest, load_change
from reconciler.control.local_service import LocalService
from reconciler.control.service import Applier, ReviewedRevision, Service
from reconciler.model.approval import Approval
from reconciler.model.desired import AppliedRevision, Project
from reconciler.model.jobs import Job
from reconciler.model.notifications import NEEDS_A_SERVER
from reconciler.model.progress import ApplyResult, Progress
from reconciler.model.review import Review


class ApplySession:
    """One run of `apply`. Nothing changes until `run`, which must follow a `review`."""

    def __init__(
        self, applier: Applier, change: PullRequest, overrides: GuardOverrides, *, has_server: bool
    ) -> None:
        self._has_server = has_server
        self._applier = applier
        self._change = change
        self._overrides = overrides
        self._desired = change.loaded.require()
        self._accepted: AppliedRevision | None = None
        self._replacing = ""  # its content hash

    @property
    def is_accepted(self) -> bool:
        return self._replacing == self._desired.content_hash

    def review(self) -> Review:
        observed, self._accepted = self._applier.state(self._desired)
        self._replacing = self._accepted.desired.content_hash if self._accepted else ""
        refuse_wrong_backend(self._desired, observed.target)
        review = review_change(self._change, observed, self._accepted, "live").review
        documents: Iterable[Project | Job] = chain(
            self._desired.projects.values(), self._desired.jobs.values()
        )
        if not self._has_server and any(each.notify for each in documents):
            return replace(
                review, plan=replace(review.plan, warnings=(*review.plan.warnings, NEEDS_A_SERVER))
            )
        return review

    def check(self, review: Review) -> None:
        check_guards(review, self._desired, self._accepted, self._overrides)

    def run(self, approval: Approval | None, *, wait: bool) -> Iterator[Progress | ApplyResult]:
        loaded, since = self._change.loaded, self._accepted.revision.commit if self._accepted else ""
        allowed = self._overrides.mass_removal or mass_removal_is_allowed(loaded.revision, since)
        return self._applier.apply(ReviewedRevision(loaded, self._replacing, allowed, approval), wait=wait)


@contextmanager
def begin_apply(
    service: Service, folder: Path, revision: str | None, overrides: GuardOverrides
) -> Iterator[ApplySession]:
    change = load_change(folder, revision, None, merged=False)
    with service.applier(refuse_errors(change)) as applier:
        yield ApplySession(applier, change, overrides, has_server=not isinstance(service, LocalService))
