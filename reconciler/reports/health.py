"""What the health checks say of the nodes, in words."""

from collections import defaultdict
from collections.abc import Iterator

from reconciler.model.health_checks import checks_of, checks_to_run, result_of
from reconciler.model.names import counted, first_few
from reconciler.model.views import CheckView
from reconciler.planning.world import World


def check_views(world: World, name: str) -> Iterator[CheckView]:
    """With the latest result, or else the recorded failure."""
    report, record = world.reports[name], world.records.nodes.get(name)
    recorded = {each.name: each for each in record.failed_checks} if record else {}
    for check in checks_of(world.desired, record):
        result = (result_of(check, report) if report.ready else None) or recorded.get(check.name)
        if report.runs_no_checks:
            yield CheckView(check.name, "unknown", "its agent is too old to run it", "")
        elif result:
            yield CheckView(
                check.name, "fails" if result.failure else "passes", result.failure, result.output
            )
        elif not report.ready:
            yield CheckView(check.name, "unknown", "the node is not ready", "")
        elif not checks_to_run(world.desired, record):
            yield CheckView(check.name, "unknown", "it runs once the node has been reset", "")
        else:
            yield CheckView(check.name, "unknown", "no failure is recorded", "")


def health_reason(world: World, name: str) -> str:
    """What its failing checks mean for the node; empty if none fails."""
    record = world.records.nodes.get(name)
    if not (record and record.failed_checks):
        return ""
    checks = [each.name for each in record.failed_checks]
    fails = f"it fails the health check{'s' * (len(checks) > 1)} {first_few(checks)}"
    if record.closed_by_checks:
        return f"{fails}, so it takes no new jobs; those that are running there go on"
    return (
        f"{fails}, but isn't closed: {_budget(world, record.pool)}" if _is_left_open(world, name) else fails
    )


def health_warnings(world: World) -> Iterator[str]:
    if not any(pool.health_checks for pool in world.desired.pools.values()):
        return
    failing: defaultdict[tuple[str, str], list[str]] = defaultdict(list)  # by pool and check
    too_old = []
    for name, report in world.reports.items():
        record = world.records.nodes.get(name)
        if record and (checks := {each.name for each in checks_of(world.desired, record)}):
            too_old += [name] * report.runs_no_checks
            for check in checks.intersection(each.name for each in record.failed_checks):
                failing[record.pool, check].append(name)
    for (pool, check), names in sorted(failing.items()):
        parts = [f"the health check {check} fails on {counted(len(names), 'node')} of {pool}"]
        if closed := [each for each in names if world.records.nodes[each].closed_by_checks]:
            parts.append(f"closed to new jobs: {first_few(closed)}")
        if left_open := [each for each in names if _is_left_open(world, each)]:
            parts.append(f"left open, as {_budget(world, pool)}: {first_few(left_open)}")
        yield "; ".join([*parts, f"`reconciler explain {(closed or names)[0]}` shows its output"])
    if too_old:
        yield f"no health check runs on {first_few(too_old)}: the agent is too old; upgrade it"


def _is_left_open(world: World, name: str) -> bool:
    record = world.records.nodes[name]
    return world.goals[name].is_active and not (record.closed_by_checks or record.lost or record.cordoned)


def _budget(world: World, pool: str) -> str:
    if pool not in world.desired.pools:
        return "its pool is deleted"
    return f"checks close at most the pool's maxUnavailable of {world.budgets.allowed(pool)}"
