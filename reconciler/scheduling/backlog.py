"""The queue as each account sees it: its lanes in order, and what they ask for."""

from collections.abc import Collection
from operator import itemgetter

from reconciler.scheduling.accounts import Account, Accounts
from reconciler.scheduling.queue import Lane, Order, Queue
from reconciler.scheduling.sites import Scope, Sites

Entry = tuple[Order, Lane, Scope, int | None]
"""A lane in one group, at the place of its first job, and its demand: None where a maxParallel decides that."""

order_of = itemgetter(0)


def entry_of(lane: Lane, scope: Scope) -> Entry:
    first = lane.tickets[0]
    return first.order, lane, scope, None if first.job.max_parallel else scope.smallest * len(lane.tickets)


class Backlogs:
    """An entry is made anew only when its lane or a node has changed."""

    def __init__(self, queue: Queue, sites: Sites, accounts: Accounts) -> None:
        self._queue = queue
        self._sites = sites
        self._accounts = accounts
        self._updates = -1
        self._by_leaf: dict[Account, list[Entry]] = {}

    def by_leaf(self) -> dict[Account, list[Entry]]:
        queue = self._queue
        if self._updates != self._sites.updates:
            self._updates, self._by_leaf = self._sites.updates, {}
            for project in queue.projects():
                self._renew(project, queue.lanes_of(project))
        else:
            for project, lanes in queue.changed.items():
                self._renew(project, lanes)
        queue.changed.clear()
        return self._by_leaf

    def _renew(self, project: str, lanes: Collection[Lane]) -> None:
        leaves, scopes = self._accounts.by_project[project], self._sites.scopes
        by_group = {
            group: [entry for entry in self._by_leaf.pop(leaf, ()) if entry[1] not in lanes]
            for group, leaf in leaves.items()
        }
        for lane in lanes:
            for group, scope in scopes(lane.terms).items() if lane.tickets else ():
                by_group[group].append(entry_of(lane, scope))
        for group, entries in by_group.items():
            if entries:
                entries.sort(key=order_of)
                self._by_leaf[leaves[group]] = entries
