"""Which health checks a node has, and what it says of them."""

from reconciler.model.desired import DesiredState
from reconciler.model.node_reports import CheckResult, NodeReport
from reconciler.model.policy import HealthCheck
from reconciler.model.records import NodeRecord


def checks_of(desired: DesiredState, record: NodeRecord | None) -> tuple[HealthCheck, ...]:
    """Those of the pool that the node is in now, not of the one that it is moving to."""
    pool = desired.pools.get(record.pool) if record else None
    return pool.health_checks if pool else ()


def checks_to_run(desired: DesiredState, record: NodeRecord | None) -> tuple[HealthCheck, ...]:
    """None from the moment that a reset is ordered until one has succeeded."""
    return checks_of(desired, record) if record and record.dirty is None else ()


def result_of(check: HealthCheck, report: NodeReport) -> CheckResult | None:
    """None until the check has been run as it is written now."""
    found = next((each for each in report.checks or () if each.name == check.name), None)
    return found if found and found.fingerprint == check.fingerprint else None
