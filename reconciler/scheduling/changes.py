"""What has changed that might let a job start which couldn't before. `turn_filter` reads it."""

from dataclasses import dataclass, field
from math import inf

from reconciler.scheduling.accounts import Account, Accounts
from reconciler.scheduling.queue import JobClass


@dataclass(slots=True)
class Changed:
    freed: int = 0  # nodes with more room, or with room that is open to more jobs
    exposed: int = 0  # nodes with a job that may have become easier to displace
    grown: set[Account] = field(default_factory=set)  # any of their jobs may have become so
    relieved: dict[Account, float] = field(default_factory=dict)
    """Their pending jobs have a better claim if they use less than this."""
    enqueued: set[Account] = field(default_factory=set)  # they have a job that has had no turn


class Changes:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self.version = 0
        self.latest = Changed()
        self.started: dict[int, int] = {}  # by epoch, the nodes of the jobs that started in it
        self.touched = 0  # the nodes on which anything has changed since the holds were last renewed
        self._promised: dict[Account, int] = {}  # by top-level account, the nodes of its drafts and claims

    def free(self, nodes: int) -> None:
        self.latest.freed |= nodes
        self.version += 1

    def expose(self, nodes: int) -> None:
        self.latest.exposed |= nodes
        self.version += 1

    def grow(self, account: Account) -> None:
        self.latest.grown.add(account)
        self.version += 1

    def relieve(self, account: Account) -> None:
        self.latest.relieved[account] = inf
        self.version += 1

    def promise(self, account: Account, nodes: int) -> None:
        """A draft or a claim raises a standing, but that counts only against other drafts and claims."""
        top = account.path[0]
        self.touched |= nodes
        self._promised[top] = self._promised.get(top, 0) | nodes if top.promised else nodes
        self.expose(self._promised[top] if any(each.used > each.quota for each in account.path) else 0)

    def start(self, account: Account, nodes: int, epoch: int) -> None:
        self.started[epoch] = self.started.get(epoch, 0) | nodes
        self.touched |= nodes
        self.expose(nodes)
        self.grow(next((each for each in account.path if each.used > each.quota), account))

    def release(self, account: Account, nodes: int, charge: int, *, is_limited: bool) -> None:
        """A job has left these nodes. Its department stands lower too, and its limits may span groups."""
        top = account.path[0]
        assert top.parent
        self.free(nodes)
        self.touched |= nodes
        relieved = self.latest.relieved
        if is_limited:
            relieved.update(
                (each, inf) for leaf in top.leaves for each in self._accounts.by_project[leaf.name].values()
            )
        elif top.children:
            relieved.update(dict.fromkeys(top.leaves if len(top.parent.children) > 1 else [account], inf))
        else:
            relieved[account] = max(relieved.get(account, 0), account.used + charge)

    def enqueue(self, account: Account, job_class: JobClass) -> None:
        if job_class.jobs and account not in job_class.failed_in:
            self.latest.enqueued.add(account)
        self.version += 1
