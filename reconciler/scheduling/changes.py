"""What has changed that might let a job start which couldn't before. `turn_filter` reads it."""

from math import inf

from msgspec import Struct

from reconciler.scheduling.accounts import Account, Accounts


class Changes(Struct):
    """The nodes and accounts that have changed since the turn filter last looked. It empties each field it reads."""

    accounts: Accounts
    freed: int = 0  # nodes with more room, or with room that is open to more jobs
    exposed: int = 0  # nodes with a job that may have become easier to displace
    grown: set[Account] = set()  # any of their jobs may have become so
    relieved: dict[Account, float] = {}  # their pending jobs have a better claim if they use less than this
    enqueued: set[Account] = set()  # they have a job that has had no turn
    started: dict[int, int] = {}  # by epoch, the nodes of the jobs that started in it
    touched: int = 0  # the nodes on which anything has changed since the holds were last renewed
    _promised: dict[Account, int] = {}  # by top-level account, the nodes of its drafts and claims

    def promise(self, account: Account, nodes: int) -> None:
        """A draft or a claim raises a standing, but that counts only against other drafts and claims."""
        top = account.path[0]
        self.touched |= nodes
        self._promised[top] = self._promised.get(top, 0) | nodes if top.promised else nodes
        if _first_borrower(account):
            self.exposed |= self._promised[top]

    def start(self, account: Account, nodes: int, epoch: int) -> None:
        self.started[epoch] = self.started.get(epoch, 0) | nodes
        self.touched |= nodes
        self.exposed |= nodes
        self.grown.add(_first_borrower(account) or account)

    def release(self, account: Account, nodes: int, charge: int, *, is_limited: bool) -> None:
        """A job has left these nodes. Its department stands lower too, and its limits may span groups."""
        top, relieved = account.path[0], self.relieved
        assert top.parent
        self.freed |= nodes
        self.touched |= nodes
        if is_limited:
            relieved.update(
                (each, inf) for leaf in top.leaves for each in self.accounts.by_project[leaf.name].values()
            )
        elif top.children:
            relieved.update(dict.fromkeys(top.leaves if len(top.parent.children) > 1 else [account], inf))
        else:
            relieved[account] = max(relieved.get(account, 0), account.used + charge)


def _first_borrower(leaf: Account) -> Account | None:
    for account in leaf.path:
        if account.used > account.quota:
            return account
    return None
