"""From a repo to a cluster that matches it: review, guards, accept, and the loop."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from reconciler.backends.protocol import Backend
from reconciler.control.cluster import Place, backend_for, observe_for
from reconciler.control.guards import Allowances, check_guards, wrong_backend
from reconciler.control.loop import Loop
from reconciler.control.plans import refuse_errors, review_change
from reconciler.control.validation import PullRequest, load_change
from reconciler.model.desired import Accepted
from reconciler.model.errors import ReconcilerError
from reconciler.model.review import Review


class ApplyRequest(NamedTuple):
    place: Place
    revision: str | None
    allow: Allowances
    wait: bool


class Application:
    """Holds the lease. Nothing changes until `accept`."""

    def __init__(self, backend: Backend, change: PullRequest, request: ApplyRequest) -> None:
        self._backend = backend
        self._change = change
        self._request = request
        self._desired = change.loaded.require()
        self._accepted = backend.accepted()

    @property
    def is_accepted(self) -> bool:
        return (
            self._accepted is not None and self._accepted.desired.content_hash == self._desired.content_hash
        )

    def review(self) -> Review:
        observed = observe_for(self._backend, self._desired)
        return review_change(self._change, observed, self._accepted, "live").review

    def check(self, review: Review) -> None:
        check_guards(review, self._desired, self._accepted, self._request.allow)

    def accept(self) -> Loop:
        last = self._accepted
        self._accepted = Accepted(self._desired, self._change.loaded.revision, time.time())
        self._backend.accept(self._accepted, last.desired.content_hash if last else "")
        return Loop(self._backend, self._desired, wait=self._request.wait)


@contextmanager
def begin_apply(request: ApplyRequest) -> Iterator[Application]:
    change = load_change(request.place.folder, request.revision, None, merged=False)
    desired = refuse_errors(change)
    backend = backend_for(request.place, desired)
    if refusal := wrong_backend(desired, backend.target):
        raise ReconcilerError(refusal, "Apply it to that back end, or change `spec.backend` of the Cluster.")
    with backend.lease():
        yield Application(backend, change, request)
