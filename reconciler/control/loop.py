"""Observe, step, commit, and sleep until there is news."""

import time
from collections.abc import Iterator

from reconciler.backends.protocol import Backend
from reconciler.model import events as e
from reconciler.model.approval import Approval
from reconciler.model.desired import DesiredState
from reconciler.model.observed import Observed
from reconciler.model.progress import NodeFailure, Progress, Result, Tally
from reconciler.planning.forecast import forecast, pending
from reconciler.planning.options import Options
from reconciler.planning.step import advance, waits
from reconciler.planning.views import count_states, job_state
from reconciler.planning.world import World

_LONGEST_SLEEP = 5.0
_NEAR_DEADLINE = 30.0  # a drain that times out so soon is seen through
_MOST_REFUSALS = 3  # after so many failed starts in a row, `--wait` no longer waits for a job


class Loop:
    def __init__(self, backend: Backend, desired: DesiredState, *, wait: bool) -> None:
        self._backend = backend
        self._desired = desired
        self._wait = wait
        self._retry_up_to = backend.observe().records.counters.serial
        self.result: Result | None = None
        self.needs_approval = False

    def run(self, approval: Approval | None) -> Iterator[Progress]:
        """Until there is nothing more to do, or nothing more that has been approved."""
        options, checked = Options(self._retry_up_to, approval), -1
        self._backend.wait(0)
        while True:
            observed = self._backend.observe()
            world = World(self._desired, observed, observed.at)
            events, actions = advance(world, options)
            if events:
                self._backend.commit(events, observed.at, observed.records.counters.serial)
                yield from _news(events)
                yield from actions
            counts = count_states(world)
            yield Tally(counts["running"], counts["stopping"], counts["pending"], tuple(waits(world)))
            if events:
                continue
            if not _work_is_under_way(world):
                serial = observed.records.counters.serial
                self.needs_approval = (
                    approval is not None and serial != checked and self._exceeds(approval, observed)
                )
                checked = serial
                if self.needs_approval or not self._is_worth_waiting(world):
                    self.result = _result(world)
                    return
            self._backend.wait(min(max(world.next_wake() - time.time(), 0.0), _LONGEST_SLEEP))

    def _exceeds(self, approval: Approval, observed: Observed) -> bool:
        if any(node.phase == "failed" for node in observed.records.nodes.values()):
            return False  # a forecast would take the retry for granted
        return not approval.covers(forecast(self._desired, observed, observed.at).plan.disruption())

    def _is_worth_waiting(self, world: World) -> bool:
        if any(each.deadline and 0 < each.deadline - world.now <= _NEAR_DEADLINE for each in waits(world)):
            return True
        return self._wait and any(
            record.attempt
            or (record.not_before and record.refusals < _MOST_REFUSALS and not world.jobs[job_id].suspend)
            for job_id, record in world.records.jobs.items()
        )


def _news(events: list[e.Event]) -> Iterator[Progress]:
    for event in events:
        if isinstance(event, e.Ended) and event.how != "stopped":
            yield event
        elif isinstance(event, e.ResetEnded) and event.status.state == "failed":
            yield NodeFailure(event.node, event.status.message, event.status.output)


def _work_is_under_way(world: World) -> bool:
    """Whether a node that can answer has yet to finish something that it was told to do."""
    for name, node in world.records.nodes.items():
        report = world.reports.get(name)
        if report and report.ready and (report.serial < node.serial or node.phase == "resetting"):
            return True
    for job in world.records.jobs.values():
        for rank, placement in enumerate(job.attempt.placements) if job.attempt else ():
            report = world.reports.get(placement.node)
            if job.attempt and report and report.ready:
                status = world.replica(placement.node, job.attempt.serial, rank)
                if status is None or (job.attempt.stop and status.state == "running"):
                    return True
    return False


def _result(world: World) -> Result:
    failed_nodes = tuple(
        NodeFailure(name, node.failure.message, node.failure.output)
        for name, node in world.records.nodes.items()
        if node.phase == "failed" and node.failure
    )
    failed_jobs = sorted(
        job_id
        for job_id, record in world.records.jobs.items()
        if job_state(world.jobs.get(job_id), record) == "failed" or record.refusals >= _MOST_REFUSALS
    )
    return Result(
        count_states(world), tuple(pending(world)), tuple(waits(world)), failed_nodes, tuple(failed_jobs)
    )
