"""The stages of `apply`: load the repo, review the plan, check the guards, and hand the revision over."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reconciler.control.applying.guards import (
    GuardOverrides,
    check_guards,
    mass_removal_is_allowed,
    refuse_wrong_backend,
)
from reconciler.control.applying.plan import refuse_errors, review_change
from reconciler.control.authoring.validate import PullRequest, load_change
from reconciler.control.service import Applier, ReviewedRevision, Service
from reconciler.model.approval import Approval
from reconciler.model.desired import AppliedRevision
from reconciler.model.progress import ApplyResult, Progress
from reconciler.model.review import Review


class ApplySession:
    """One run of `apply`. Nothing changes until `run`, which must follow a `review`."""

    def __init__(self, applier: Applier, change: PullRequest, overrides: GuardOverrides) -> None:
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
        return review_change(self._change, observed, self._accepted, "live").review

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
        yield ApplySession(applier, change, overrides)
