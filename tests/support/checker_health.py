"""The checker's own account of which nodes their health checks close."""

from collections import defaultdict

from tests.support.checker_cluster import MILLION


def most_unavailable(rollout, size):
    if rollout.max_unavailable_share:
        return max(1, size * rollout.max_unavailable_share // MILLION)
    return rollout.max_unavailable


def close_failing_nodes(desired, nodes):
    """Up to each pool's budget: those that are closed already, and then by name."""
    failing = defaultdict(list)
    for _, node in sorted(nodes.items()):
        _take_in_results(node, desired.pools.get(node.pool))
        if not node.failed_checks:
            node.closed = False
        elif (node.state == "active" or not node.matches) and not (node.record and node.record.lost):
            failing[node.pool].append(node)
    for pool, found in failing.items():
        size = sum(pool in (each.pool, each.wanted and each.wanted.name) for each in nodes.values())
        most = most_unavailable(desired.pools[pool].rollout, size)
        for at, node in enumerate(sorted(found, key=lambda each: not each.closed)):
            node.closed = at < most


def _take_in_results(node, pool):
    checks = {each.name: each.fingerprint for each in pool.health_checks} if pool else {}
    results = [x for x in node.check_results if node.report.ready and checks.get(x.name) == x.fingerprint]
    unanswered = (node.failed_checks & checks.keys()) - {each.name for each in results}
    node.failed_checks = unanswered | {each.name for each in results if each.failure}
