"""Closes the nodes whose health checks fail to new jobs, and reopens them. It never stops a job.

Only a result changes what is recorded of a check. So a node stays as it is while it says nothing: while it is silent or
being reset, after a restart of its agent or the server, and until an edited check has run.

A check may itself be what is broken. So checks close at most `maxUnavailable` nodes of a pool, and always the same
ones. Nodes that are out of service for another cause don't count toward that, or one long drain would keep a broken
node open.
"""

from collections import defaultdict

from reconciler.model import events as e
from reconciler.model.health_checks import checks_of, checks_to_run, result_of
from reconciler.planning.world import World


def reconcile_health(world: World) -> None:
    if not (world.failing or any(pool.health_checks for pool in world.desired.pools.values())):
        return
    nodes = world.state.nodes.by_name
    known = (world.nodes_with_news | world.failing) & world.records.nodes.keys() & nodes.keys()
    failing: defaultdict[str, list[str]] = defaultdict(list)  # by pool
    world.failing = set()
    for name in sorted(known, key=lambda each: nodes[each].index):
        _record_results(world, name)
        record = world.records.nodes[name]
        if record.failed_checks:
            world.failing.add(name)
            if world.goals[name].is_active and not record.lost:
                failing[record.pool].append(name)
        elif record.closed_by_checks:
            world.emit(e.Reopened(name))
    for pool, names in failing.items():
        _close(world, names, world.budgets.allowed(pool))


def awaits_results(world: World) -> bool:
    """Whether a node that can answer has yet to run one of its checks."""
    return any(
        result_of(check, report) is None
        for name, report in world.reports.items()
        if report.ready and report.checks is not None
        for check in checks_to_run(world.desired, world.records.nodes.get(name))
    )


def _record_results(world: World, name: str) -> None:
    report, record = world.reports[name], world.records.nodes[name]
    checks = () if report.runs_no_checks else checks_of(world.desired, record)
    failed = {each.name: each.fingerprint for each in record.failed_checks}
    for gone in sorted(failed.keys() - {each.name for each in checks}):
        world.emit(e.CheckCleared(name, gone, passed=False))
    for result in filter(None, (result_of(each, report) for each in checks if report.ready)):
        if result.failure and failed.get(result.name) != result.fingerprint:
            world.emit(e.CheckFailed(name, result))
        elif not result.failure and result.name in failed:
            world.emit(e.CheckCleared(name, result.name, passed=True))


def _close(world: World, failing: list[str], allowed: int) -> None:
    """Of one pool's failing nodes."""
    records = world.records.nodes
    for position, name in enumerate(sorted(failing, key=lambda each: not records[each].closed_by_checks)):
        if (position < allowed) != records[name].closed_by_checks:
            world.emit(e.ClosedByChecks(name) if position < allowed else e.Reopened(name, still_failing=True))
