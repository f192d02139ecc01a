"""The control loop: observe the cluster, run the planner's step, commit its events, sleep until there is news.

`apply` runs it until the cluster is at rest: the step has no events, and no node is still carrying out an
earlier one. `serve` runs the same steps for ever. Events are committed before any node acts on them, so the
loop can be killed at any point and started again.
"""

from collections.abc import Iterator

from reconciler.backends.protocol import Backend
from reconciler.calendars import CALENDAR
from reconciler.control.applying.idle_watch import IdleWatch
from reconciler.control.applying.world_cache import WorldCache
from reconciler.control.inspecting.masking import masked_event
from reconciler.model import events as e
from reconciler.model.approval import Approval
from reconciler.model.desired import DesiredState
from reconciler.model.progress import ApplyResult, IdleState, NodeFailure, Progress, StepSummary
from reconciler.planning.nodes.evictions import leaving_pods
from reconciler.planning.nodes.health import awaits_results
from reconciler.planning.options import StepOptions
from reconciler.planning.step import advance, waits
from reconciler.planning.world import World
from reconciler.reports.calendar_views import coming_windows
from reconciler.reports.forecast import forecast, pending
from reconciler.reports.views import count_states, job_state

_LONGEST_SLEEP = 30.0
_NEAR_DEADLINE = 30.0  # `apply` waits for a drain that will time out this soon
_MOST_REFUSALS = 3  # after so many failed starts in a row, `--wait` no longer waits for a job


def run_to_rest(
    backend: Backend, desired: DesiredState, options: StepOptions, *, wait: bool, for_checks: bool = False
) -> Iterator[Progress | ApplyResult]:
    """Until there is nothing more to do, or nothing more that has been approved. The result comes last.

    With `for_checks`, also until each health check has run once.
    """
    backend.wait(0)
    cache, idle_watch = WorldCache(), IdleWatch()
    while True:
        world, progress = take_step(backend, desired, options, cache, idle_watch)
        yield from progress
        if world.events:
            continue
        if not (work_is_under_way(world) or (for_checks and awaits_results(world))):
            rest = rest_of(world, options.approval)
            if rest.ends_apply(wait=wait):
                yield rest.result
                return
        sleep(backend, world)


def take_step(
    backend: Backend,
    desired: DesiredState,
    options: StepOptions,
    cache: WorldCache | None = None,
    idle_watch: IdleWatch | None = None,
) -> tuple[World, list[Progress]]:
    """The world that it returns is changed in place by the next step with the same cache."""
    observed, cache = backend.observe(), cache or WorldCache()
    world = cache.check_out(desired, observed, options)
    measured = (idle_watch or IdleWatch()).events(desired, observed, world.marked_idle, backend.samples)
    events, actions = advance(world, options, measured)
    events = [masked_event(backend, each) for each in events]
    if events:
        backend.commit(events, observed.at, observed.records.counters.serial)
    cache.check_in(world)
    tally = StepSummary(*cache.counts(), tuple(waits(world)), world.paused)
    return world, [*_outcomes(events), *actions, tally]


def sleep(backend: Backend, world: World) -> None:
    backend.wait(min(max(world.next_wake() - world.now, 0.0), _LONGEST_SLEEP))


def rest_of(world: World, approval: Approval | None) -> IdleState:
    return IdleState(
        _result(world, approval is not None and exceeds(world, approval)),
        any(
            each.node in world.draining and 0 < (each.deadline or 0) - world.now <= _NEAR_DEADLINE
            for each in waits(world)
        ),
        any(
            (record.attempt and not record.attempt.stranded)
            or (record.not_before and record.refusals < _MOST_REFUSALS and not world.jobs[job_id].suspend)
            for job_id, record in world.records.jobs.items()
        ),
    )


def exceeds(world: World, approval: Approval) -> bool:
    """Whether the work that is left would stop, cordon or evict more than was approved."""
    if any(node.phase == "failed" for node in world.records.nodes.values()):
        return False  # a forecast would assume that the failed reset is retried and succeeds
    return not approval.covers(
        forecast(world.desired, world.observed(), world.now, CALENDAR).plan.disruption()
    )


def _outcomes(events: list[e.Event]) -> Iterator[Progress]:
    closed = {event.node for event in events if isinstance(event, e.ClosedByChecks)}
    for event in events:
        if isinstance(event, e.Ended) and event.how != "stopped":
            yield event
        elif isinstance(event, e.ResetEnded) and event.status.state == "failed":
            yield NodeFailure(event.node, event.status.message, event.status.output)
        elif isinstance(event, e.CheckFailed) and event.node in closed:
            message = f"the health check {event.result.name} {event.result.failure}, so it takes no new jobs"
            yield NodeFailure(event.node, message, event.result.output)


def work_is_under_way(world: World) -> bool:
    """Whether a node that can answer has yet to finish a start, a stop, a drain or a reset."""
    if world.paused:  # the back end is still hearing from its nodes
        return True
    for name, node in world.records.nodes.items():
        report = world.reports.get(name)
        if not (report and report.ready):
            continue
        if report.serial < node.serial or (node.phase == "resetting" and not report.guests):
            return True
        if report.guests and node.phase != "steady" and leaving_pods(report, node):
            return True
    for job in world.records.jobs.values():
        for rank, placement in enumerate(job.attempt.placements) if job.attempt else ():
            report = world.reports.get(placement.node)
            if job.attempt and report and report.ready:
                status = world.replica(placement.node, job.attempt.serial, rank)
                if status is None or (job.attempt.stop and status.state == "running"):
                    return True
    return False


def _result(world: World, needs_approval: bool) -> ApplyResult:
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
    return ApplyResult(
        count_states(world),
        tuple(pending(world)),
        tuple(waits(world)),
        failed_nodes,
        tuple(failed_jobs),
        needs_approval,
        tuple(coming_windows(world)),
    )
