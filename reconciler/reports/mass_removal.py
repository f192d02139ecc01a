"""Judges whether a revision is a mass removal, which `control.applying.guards` then refuses.

It is one if it stops most running jobs, evicts most Pods of others, releases most nodes, or runs many finished jobs
again. A job that is removed, changed, suspended or tainted away always counts. One that is stopped for another job's
claim never does, as that is the scheduler's everyday work. Any other stop counts if it leaves the job waiting, so a
rollout after which the jobs run again passes.

A plan lets no time pass, but a drain that is held up, or waits for a node or a window, goes on later with nobody
watching. So the judgement also plays such drains to their end. What an earlier revision set going is not held against
this one.
"""

from typing import NamedTuple

from msgspec.structs import replace

from reconciler.model.calendar import Calendar
from reconciler.model.desired import DesiredState
from reconciler.model.job_diff import changed_jobs
from reconciler.model.jobs import project_of
from reconciler.model.names import counted
from reconciler.model.observed import Observed
from reconciler.model.plan import Action, Evict, Rerun, Start, Stop
from reconciler.planning.guards import RevisionReach, released_nodes, running_jobs
from reconciler.planning.options import StepOptions
from reconciler.planning.predict import end_wait, predict
from reconciler.planning.world import World
from reconciler.reports.forecast import Forecast, forecast, run_to_rest
from reconciler.reports.reruns import reruns

_FEW_JOBS = 5
_FEW_NODES = 1
_REMOVING = ("removed", "changed", "suspended", "taint")


class MassRemoval(NamedTuple):
    message: str  # what the revision does, with the threshold that it passes
    jobs: frozenset[str]  # those that were counted, as stopped or as running again

    @property
    def projects(self) -> frozenset[str]:
        return frozenset(map(project_of, self.jobs))


def stops_too_many(stopped: int, running: int) -> bool:
    return stopped > max(running / 2, _FEW_JOBS)


def find_mass_removal(
    desired: DesiredState,
    last: DesiredState | None,
    observed: Observed,
    calendar: Calendar,
    ahead: Forecast | None = None,
) -> MassRemoval | None:
    """`last` is the revision in force, where that is known. `ahead` is the forecast, where one has been made."""
    if desired.content_hash == (last.content_hash if last else observed.records.counters.content_hash):
        return None  # a revision is judged only when it is first applied
    ahead = ahead or forecast(desired, observed, observed.at, calendar)
    found, jobs = _disruptions(RevisionReach(desired, last, observed), observed, ahead)
    released, managed = released_nodes(desired, last, observed)
    if released > max(managed / 2, _FEW_NODES):
        found.append(
            f"releases {released:,} of the {managed:,} managed nodes (more than half, and more than {_FEW_NODES})"
        )
    if len(again := _unasked(ahead.plan.reruns)) > _FEW_JOBS:
        found.append(f"runs {len(again):,} finished jobs again (more than {_FEW_JOBS})")
        jobs |= again
    return MassRemoval(f"this revision {' and '.join(found)}", frozenset(jobs)) if found else None


def is_small_change(desired: DesiredState, last: DesiredState, observed: Observed) -> bool:
    """Whether it can be no mass removal, told without a forecast. The planner must have stepped on `last`."""
    if (changed := changed_jobs(last, desired)) is None:
        return False
    running = {
        job_id
        for job_id, job in observed.records.jobs.items()
        if job.attempt and not (job.attempt.stop or job.attempt.stranded)
    }
    ended = sum(each.state != "running" for node in observed.nodes.values() for each in node.replicas)
    touched = len(changed & running)
    if touched and 2 * touched > len(running) - ended:
        return False
    if len(written := [job_id for job_id in changed if job_id in desired.jobs]) <= _FEW_JOBS:
        return True
    unsettled = sum(bool(record.attempt) for record in map(observed.records.jobs.get, changed) if record)
    may_have_finished = min(unsettled, ended)
    return len(reruns(desired.jobs, observed.records, written)) + may_have_finished <= _FEW_JOBS


def _unasked(again: tuple[Rerun, ...]) -> set[str]:
    """Whoever edits a job that has failed wants it to run again."""
    return {each.job for each in again if each.outcome == "succeeded" or not each.changed}


def _disruptions(reach: RevisionReach, observed: Observed, ahead: Forecast) -> tuple[list[str], set[str]]:
    """The thresholds that stops and evictions pass, and the jobs that count toward them."""
    actions = list(ahead.plan.actions)
    stopped = _stopped(actions, reach)
    if ahead.world.draining or any(reach.has_node(each.node) for each in ahead.plan.blocked):
        actions += _after_the_waits(ahead.world)
        stopped |= _stopped(actions, reach)
    running = running_jobs(observed)
    stopped &= running
    evicted = {
        (each.node, each.pod) for each in actions if isinstance(each, Evict) and reach.has_node(each.node)
    }
    nodes = observed.records.nodes.keys() | ahead.world.records.nodes.keys()
    pods = sum(
        not guest.terminating
        for name in nodes & observed.nodes.keys()
        for guest in observed.nodes[name].guests
    )
    are_too_many_together = stops_too_many(len(stopped) + len(evicted), len(running) + pods)
    found = []
    if stops_too_many(len(stopped), len(running)) or (stopped and are_too_many_together):
        found.append(f"stops {len(stopped):,} of the {counted(len(running), 'running job')}")
    else:
        stopped = set()
    if stops_too_many(len(evicted), pods) or (evicted and are_too_many_together):
        found.append(f"evicts {len(evicted):,} of the {counted(pods, 'Pod')} of others")
    return [f"{' and '.join(found)} (more than half, and more than {_FEW_JOBS})"] * bool(found), stopped


def _stopped(actions: list[Action], reach: RevisionReach) -> set[str]:
    removed, waiting = set(), set()
    for action in actions:
        if isinstance(action, Start):
            waiting.discard(action.job)
        elif isinstance(action, Stop) and action.reason in _REMOVING:
            removed.add(action.job)
        elif isinstance(action, Stop) and not action.claimant and reach.has_caused(action):
            waiting.add(action.job)
    return removed | waiting


def _after_the_waits(blocked: World) -> list[Action]:
    """What follows a plan, once silent nodes are back, windows are open, and each held drain gets its way."""
    observed = blocked.observed()
    nodes = {
        name: report
        if (record := observed.records.nodes.get(name)) and record.lost
        else replace(report, ready=True, silent_since=None)
        for name, report in observed.nodes.items()
    }
    pools = {
        name: replace(pool, rollout=replace(pool.rollout, window=None))
        for name, pool in blocked.desired.pools.items()
    }
    world = World(
        replace(blocked.desired, pools=pools), replace(observed, nodes=nodes), blocked.now, blocked.calendar
    )
    predict(world)
    actions, seen = run_to_rest(world, StepOptions()), set[str]()
    while held := sorted(world.draining - seen):
        seen.update(held)
        for name in held:
            actions += end_wait(world, name)
        actions += run_to_rest(world, StepOptions())
    return actions
