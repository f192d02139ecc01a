"""The queue as each account sees it: its lanes in order, and what they ask for."""

from operator import itemgetter

from msgspec import Struct

from reconciler.scheduling.accounts import Account, Accounts
from reconciler.scheduling.queue import Lane, Order, Queue
from reconciler.scheduling.sites import Scope, Sites

Entry = tuple[Order, Lane, Scope]
"""A lane in one group, at the place that its head had."""

order_of = itemgetter(0)


class Backlog(Struct):
    entries: list[Entry] = []
    demand: int = 0  # but for the lanes under a maxParallel, whose demand depends on what runs
    in_matrices: list[Entry] = []


class Backlogs:
    """A project's are made anew only when its queue or a node has changed."""

    def __init__(self, queue: Queue, sites: Sites, accounts: Accounts) -> None:
        self._queue = queue
        self._sites = sites
        self._accounts = accounts
        self._updates = -1
        self._by_leaf: dict[Account, Backlog] = {}

    def by_leaf(self) -> dict[Account, Backlog]:
        queue = self._queue
        if self._updates != self._sites.updates:
            self._updates = self._sites.updates
            queue.changed.update(queue.projects())
        for project in queue.changed:
            self._renew(project)
        queue.changed.clear()
        return self._by_leaf

    def _renew(self, project: str) -> None:
        leaves, scopes = self._accounts.by_project[project], self._sites.scopes
        backlogs = {group: Backlog() for group in leaves}
        for lane in self._queue.lanes_of(project):
            head = lane.head
            for group, scope in scopes(head.job.terms).items():
                backlog, entry = backlogs[group], (head.order, lane, scope)
                backlog.entries.append(entry)
                if head.job.max_parallel:
                    backlog.in_matrices.append(entry)
                else:
                    backlog.demand += scope.smallest * len(lane.tickets)
        for group, backlog in backlogs.items():
            if backlog.entries:
                backlog.entries.sort(key=order_of)
                self._by_leaf[leaves[group]] = backlog
            else:
                self._by_leaf.pop(leaves[group], None)
