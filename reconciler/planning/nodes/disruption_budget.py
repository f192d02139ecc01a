"""How many nodes of each pool may be out of service (`maxUnavailable`), and which waiting node goes next.

A node that needs a transition joins a queue, and is cordoned when its pool has budget left. The cheapest drain goes
first, which gives the jobs on busy nodes the most time to end. A node that is down counts against the budget, so a
rollout stops when it breaks nodes. So does one that a health check has closed, but not against nodes that fail a check
themselves: the transition may be what mends them.
"""

from collections import Counter, defaultdict
from heapq import heappop, heappush
from typing import NamedTuple

from reconciler.model.desired import DesiredState
from reconciler.model.names import first_few
from reconciler.model.node_reports import NodeReport
from reconciler.model.policy import Rollout
from reconciler.model.records import NodeRecord
from reconciler.model.value import MILLION
from reconciler.planning.nodes.goals import Goal


class DrainRank(NamedTuple):
    """Lowest first."""

    would_wait: bool
    is_open: bool  # not closed by a health check
    is_healthy: bool
    is_busy: bool
    work_lost: float
    jobs: int
    position: int


def _is_out(report: NodeReport, record: NodeRecord | None) -> bool:
    if record and record.lost:
        # A maintenance command that keeps machines from coming back must not go through the whole pool.
        return record.phase == "resetting" and bool(record.order and record.order.maintenance)
    return not report.ready or bool(record and record.cordoned)


class DisruptionBudgets:
    """The budget and queue of every pool. A node that moves between pools needs the budget of both."""

    def __init__(self, desired: DesiredState) -> None:
        self._pools = desired.pools
        self._rollouts: dict[str, Rollout] = {name: pool.rollout for name, pool in desired.pools.items()}
        self._pools_of: dict[str, tuple[str, ...]] = {}
        self._sizes: Counter[str] = Counter()
        self._out: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._closed: defaultdict[str, set[str]] = defaultdict(set)  # by health checks, and not otherwise out
        # By the nodes' pools, and whether they are healthy.
        self._queues: defaultdict[tuple[tuple[str, ...], bool], list[tuple[DrainRank, str]]] = defaultdict(
            list
        )
        self.waiting: dict[str, DrainRank] = {}

    def count(self, name: str, report: NodeReport, record: NodeRecord | None, goal: Goal) -> None:
        """Updates which pools a node counts in, and whether it is out of service."""
        pools: tuple[str, ...] = (goal.pool.name,) if goal.pool else ()
        if record and record.pool and record.pool not in pools and (record.pool in self._pools or not pools):
            self._rollouts.setdefault(record.pool, record.rollout)
            pools = tuple(sorted((*pools, record.pool)))
        if pools != (before := self._pools_of.get(name, ())):
            for pool in before:
                self._sizes[pool] -= 1
                self._out[pool].pop(name, None)
                self._closed[pool].discard(name)
            for pool in pools:
                self._sizes[pool] += 1
        self._pools_of[name] = pools
        is_out = _is_out(report, record) and goal.is_active
        is_closed = not is_out and record and record.closed_by_checks and not record.lost and goal.is_active
        for pool in pools:
            if is_out:
                self._out[pool][name] = None
            else:
                self._out[pool].pop(name, None)
            if is_closed:
                self._closed[pool].add(name)
            else:
                self._closed[pool].discard(name)

    def wait(self, name: str, rank: DrainRank | None) -> None:
        """Queues a node for its turn, or with None takes it out. `next_turn` drops outdated entries."""
        if rank is None:
            self.waiting.pop(name, None)
        elif self.waiting.get(name) != rank:
            self.waiting[name] = rank
            heappush(self._queues[self._pools_of[name], rank.is_healthy], (rank, name))

    def next_turn(self) -> str | None:
        heads = []
        for (pools, is_healthy), queue in self._queues.items():
            while queue and self.waiting.get(queue[0][1]) != queue[0][0]:
                heappop(queue)
            if queue and not any(self._spent(pool, is_healthy) for pool in pools):
                heads.append(queue[0])
        return min(heads)[1] if heads else None

    def allowed(self, pool: str) -> int:
        rollout = self._rollouts[pool]
        if rollout.max_unavailable_share:
            return max(self._sizes[pool] * rollout.max_unavailable_share // MILLION, 1)
        return rollout.max_unavailable

    def _spent(self, pool: str, for_healthy: bool) -> bool:
        return len(self._out[pool]) + len(self._closed[pool]) * for_healthy >= self.allowed(pool)

    def why_waiting(self, name: str) -> str:
        is_healthy = self.waiting[name].is_healthy
        pool = next(each for each in self._pools_of[name] if self._spent(each, is_healthy))
        out = sorted(self._out[pool])
        out += sorted(f"{each} (a health check fails)" for each in self._closed[pool] if is_healthy)
        budget = f"maxUnavailable of {pool} is {self.allowed(pool)}"
        return f"waits for its turn: {budget}, and out of service {'is' if len(out) == 1 else 'are'} {first_few(out)}"
