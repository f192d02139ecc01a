"""When a waiting job would start if it were smaller: "4 GPUs would start now; 8 in about 3 hours".

The size is its replicas, or else its GPUs. The largest that fits the free room is found as `remedies` finds it. Between
that and its own, its half and its quarter are each put in its place on a copy of the cluster, and estimated. A size is
named only if it starts sooner than the next larger one.
"""

from bisect import bisect_left
from collections.abc import Callable
from math import inf

from msgspec.structs import replace

from reconciler.model.jobs import Job
from reconciler.model.names import counted
from reconciler.planning import queries
from reconciler.planning.blockers import Blockers
from reconciler.planning.world import World
from reconciler.reports.estimates.estimator import Estimator
from reconciler.reports.estimates.words import describe_wait
from reconciler.reports.forecast import what_if
from reconciler.reports.outlook import starts


def compare_sizes(
    world: World, job: Job, likely: float | None, estimator_for: Callable[[World], Estimator]
) -> str:
    """`likely` is its own start. Empty where size makes no difference, or a remedy would say it all."""
    record, terms = world.records.jobs[job.id], job.terms
    own, unit = (terms.replicas, "replica") if terms.replicas > 1 else (terms.request.gpus, "GPU")
    is_queued = not (
        record.is_deferred or record.claim or record.attempt or record.not_before or world.paused
    )
    if own < 2 or not is_queued or queries.nodes_to_start_on(world, job):
        return ""
    at_home = Blockers(world).of(job.id, job, record).checkpoint_on
    if at_home:  # a change of its size would start it from nothing
        return ""
    fitting = bisect_left(
        range(1, own), True, key=lambda size: not queries.nodes_to_start_on(world, _resized(job, size))
    )
    waits = {own: inf if likely is None else max(likely - world.now, 1)}
    for size in (own // 2, own // 4):
        if size > fitting and min(waits.values()) > 0:
            _keep_if_sooner(waits, size, _wait(world, _resized(job, size), estimator_for))
    if fitting:
        _keep_if_sooner(waits, fitting, 0)
    known = [(size, describe_wait(wait)) for size, wait in sorted(waits.items()) if wait < inf]
    if len(waits) < 2 or [size for size, _ in known] == [fitting]:
        return ""
    (smallest, first), *rest = known
    return "; ".join(
        [f"{counted(smallest, unit)} would start {first}", *(f"{n:,} {when}" for n, when in rest)]
    )


def _keep_if_sooner(waits: dict[int, float], size: int, wait: float) -> None:
    best = min(waits.values())
    if wait < best and (best == inf or describe_wait(wait) != describe_wait(best)):
        waits[size] = wait


def _resized(job: Job, size: int) -> Job:
    """An edited job keeps its place in the queue. One from `run` can't be edited, so it is a new job."""
    terms = job.terms
    if terms.replicas > 1:
        terms = replace(terms, replicas=size)
    else:
        terms = replace(terms, request=replace(terms.request, gpus=size))
    mark = f"{job.run_hash}, resized"
    return replace(job, terms=terms, run_hash=mark, uid=mark if job.owner else job.uid)


def _wait(world: World, job: Job, estimator_for: Callable[[World], Estimator]) -> float:
    copy, actions = what_if(world, replace(world.desired, content_hash=f"{world.content_hash}, edited"), job)
    if starts(job.id, actions):
        return 0
    return max(estimator_for(copy).likely([job.id])[job.id] - world.now, 1)
