"""From a repo to a cluster that matches it: review, guards, and then the applier."""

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
from reconciler.model.desired import Accepted
from reconciler.model.progress import Progress, Result
from reconciler.model.review import Review


class ApplySession:
    """Nothing changes until `run`, which follows a `review`."""

    def __init__(self, applier: Applier, change: PullRequest, allow: GuardOverrides) -> None:
        self._applier = applier
        self._change = change
        self._allow = allow
        self._desired = change.loaded.require()
        self._accepted: Accepted | None = None

    @property
    def is_accepted(self) -> bool:
        return self._replacing == self._desired.content_hash

    @property
    def _replacing(self) -> str:
        return self._accepted.desired.content_hash if self._accepted else ""

    def review(self) -> Review:
        observed, self._accepted = self._applier.state(self._desired)
        refuse_wrong_backend(self._desired, observed.target)
        return review_change(self._change, observed, self._accepted, "live").review

    def check(self, review: Review) -> None:
        check_guards(review, self._desired, self._accepted, self._allow)

    def run(self, approval: Approval | None, *, wait: bool) -> Iterator[Progress | Result]:
        loaded, since = self._change.loaded, self._accepted.revision.commit if self._accepted else ""
        allowed = self._allow.mass_removal or mass_removal_is_allowed(loaded.revision, since)
        return self._applier.apply(ReviewedRevision(loaded, self._replacing, allowed, approval), wait=wait)


@contextmanager
def begin_apply(
    service: Service, folder: Path, revision: str | None, allow: GuardOverrides
) -> Iterator[ApplySession]:
    change = load_change(folder, revision, None, merged=False)
    with service.applier(refuse_errors(change)) as applier:
        yield ApplySession(applier, change, allow)
