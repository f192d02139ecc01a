"""With no server, nothing runs the loop. So the commands that change a job or wait for one take its steps.

They hold the lease only for those steps, so that several can be at work at once. What an unfinished `apply` has left
to stop or to cordon is left for the next `apply`, where somebody reviews it.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from reconciler.backends.protocol import Backend
from reconciler.calendars import CALENDAR
from reconciler.control.applying.loop import run_to_rest, work_is_under_way
from reconciler.control.submitting.decisions import Decision, commit_decision, require_applied
from reconciler.control.submitting.submit import with_placement_warning
from reconciler.model.approval import Approval
from reconciler.model.desired import DesiredState
from reconciler.model.errors import AnotherWriter
from reconciler.model.observed import Observed
from reconciler.model.selectors import as_texts
from reconciler.model.wanted_jobs import wanted_job
from reconciler.planning.options import StepOptions
from reconciler.planning.step import advance
from reconciler.planning.world import World
from reconciler.wire.jobs import RunReceipt

T = TypeVar("T")

_LONGEST_TURN = 5.0  # one process that keeps the lease for longer is taken for an `apply` or a server


def decide_and_step(backend: Backend, decide: Decision[T]) -> T:
    with _turn_at_lease(backend):
        _take_steps(backend)  # so that a job which has ended unnoticed counts as finished
        answer = commit_decision(backend, decide)
        _take_steps(backend)
    return answer


def run_and_step(backend: Backend, decide: Decision[RunReceipt]) -> RunReceipt:
    receipt = decide_and_step(backend, decide)
    desired, observed = require_applied(backend).desired, backend.observe()
    world = World(desired, observed, observed.at, CALENDAR)
    advance(world, StepOptions())  # only in memory: it finds the transitions that are held up
    return with_placement_warning(receipt, world)


@contextmanager
def _turn_at_lease(backend: Backend) -> Iterator[None]:
    holder, since = "", 0.0
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(backend.lease())
                break
            except AnotherWriter as error:
                if error.message != holder:
                    holder, since = error.message, time.monotonic()
                if time.monotonic() > since + _LONGEST_TURN:
                    raise
                time.sleep(0.05)
        yield


def _take_steps(backend: Backend) -> None:
    """Under the lease, until the cluster is at rest."""
    desired = require_applied(backend).desired
    options = _displacing_only(desired, backend.observe())
    deque(run_to_rest(backend, desired, options, wait=False), maxlen=0)


def take_due_steps(backend: Backend) -> None:
    """If there are any, and no other process is taking them."""
    desired, observed = require_applied(backend).desired, backend.observe()
    world = World(desired, observed, observed.at, CALENDAR)
    if advance(world, _displacing_only(desired, observed))[0] or work_is_under_way(world):
        with suppress(AnotherWriter), backend.lease():
            _take_steps(backend)


def _displacing_only(desired: DesiredState, observed: Observed) -> StepOptions:
    records, may_stop = observed.records, set()
    for job_id, record in records.jobs.items():
        job, attempt = wanted_job(desired, records, job_id), record.attempt
        if job and attempt and not job.suspend and job.uid == record.uid:
            is_unchanged = (job.run_hash, as_texts(job.terms.constraints)) == (
                attempt.run_hash,
                attempt.constraints,
            )
            nodes = (records.nodes.get(each.node) for each in attempt.placements)
            if is_unchanged and not any(node and node.cordoned for node in nodes):
                may_stop.add(job_id)
    return StepOptions(approval=Approval(frozenset(may_stop), frozenset()))
