"""The rules of reclaim and priority: whom a pending job may displace."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from math import inf

from reconciler.scheduling.accounts import Account, Standing, parting
from reconciler.scheduling.board import Board, Booking
from reconciler.scheduling.queue import Ticket

Taken = Mapping[Account, int]
"""What the victims chosen so far would take off each account."""

_MOST_SETBACKS = 3


@dataclass(slots=True)
class Moment:
    """What holds for one pass of the scheduler."""

    now: float
    epoch: int
    approved: frozenset[str] | None = None  # the only running jobs that may be stopped
    served: set[str] = field(default_factory=set)  # jobs that got the room held for them
    setbacks: Counter[str] = field(default_factory=Counter)
    wake_at: float = inf
    no_hold_for: frozenset[str] = frozenset()

    def shields(self, booking: Booking) -> bool:
        """Whether this is a running job that no claimant may displace for the rest of the pass."""
        if booking.state != "running":
            return False
        # Nothing has changed since it was started, so stopping it would mean that starting it was wrong.
        if booking.protected or booking.epoch == self.epoch:
            return True
        min_runtime = booking.account.min_runtime
        if min_runtime and (safe_until := booking.started_at + min_runtime) > self.now:
            self.wake_at = min(self.wake_at, safe_until)
            return True
        return self.approved is not None and booking.id not in self.approved


def with_victim(taken: Taken, victim: Booking, sign: int = 1) -> Taken:
    more = dict(taken)
    for account in victim.account.path:
        more[account] = more.get(account, 0) + sign * victim.charge
    return more


def in_stop_order(victims: Iterable[Booking]) -> list[Booking]:
    """Smallest first, which keeps each project's standing up for longest."""
    return sorted(victims, key=lambda victim: (victim.charge, victim.id))


@dataclass(slots=True)
class Claimant:
    board: Board
    moment: Moment
    ticket: Ticket
    account: Account
    charge: int

    def rivals(self) -> list[Account]:
        """The other projects that it may reclaim from."""
        found: list[Account] = []
        for own in self.account.path:
            assert own.parent
            if not (borrowers := own.parent.borrowers()):
                continue
            ours = self._standing(own, {})
            if ours[0] > 0 and self.ticket.displaced:
                continue
            for theirs, sibling in borrowers:
                if theirs <= ours or sibling is own:
                    continue
                if sibling.children:
                    found += (leaf for leaf in sibling.leaves() if self.may_take_from(leaf, {}))
                else:
                    found.append(sibling)
        return found

    def outranks_its_own(self) -> bool:
        """Whether its project has room booked for a job of lower priority."""
        priorities = self.board.priorities[self.account]
        return bool(priorities) and min(priorities) < self.ticket.job.terms.priority

    def possible_victims(self, leaf: Account) -> Iterator[Booking]:
        bookings: Iterable[Booking] = self.board.of_account[leaf]
        if leaf is self.account:
            priority = self.ticket.job.terms.priority
            bookings = [each for each in bookings if each.job.terms.priority < priority]
        return filter(self.may_displace, bookings)

    def might_get_under_limits(self, leaves: Collection[Account]) -> bool:
        """Only victims under a limit make way there."""
        for limit in self.account.limits if self.charge else ():
            if (over := limit.used + self.charge - limit.most) <= 0:
                continue
            victims = (
                each for leaf in leaves if limit in leaf.limits for each in self.possible_victims(leaf)
            )
            if not any(freed >= over for freed in accumulate(victim.charge for victim in victims)):
                return False
        return True

    def _standing(self, own: Account, taken: Taken) -> Standing:
        return own.standing(own.used - taken.get(own, 0) + self.charge)

    def may_take_from(self, leaf: Account, taken: Taken, amount: int = 0) -> bool:
        if leaf is self.account:
            return True
        depth = parting(self.account, leaf)
        own, other = self.account.path[depth], leaf.path[depth]
        standing = self._standing(own, taken)
        beyond_quota = standing[0] > 0
        if other.standing(other.used - taken.get(other, 0)) <= standing:
            return False
        if beyond_quota and self.ticket.displaced:
            return False
        for account in leaf.path[depth:]:
            if account is not other and account.parent and account.parent.oversubscribed:
                continue  # its department can't keep that guarantee
            over = account.used - taken.get(account, 0) - account.quota
            if over <= 0 or (beyond_quota and amount > over):
                return False
        return True

    def may_displace(self, victim: Booking) -> bool:
        """The conditions on the job itself, whatever the standings."""
        moment = self.moment
        if victim.protected or not self.board.is_preemptible(victim):
            return False
        if moment.setbacks.get(victim.id, 0) >= _MOST_SETBACKS:  # so that a pass always ends
            return False
        if victim.account is self.account:
            if victim.job.terms.priority >= self.ticket.job.terms.priority:
                return False
        elif victim.id in moment.served:
            return False
        return not moment.shields(victim)

    def is_fair(self, victims: Iterable[Booking], taken: Taken) -> bool:
        """Judges a whole set. The claimant's own victims go first, as they lower its standing."""
        ordered = sorted(in_stop_order(victims), key=lambda victim: victim.account is not self.account)
        own = [victim.charge for victim in ordered if victim.account is self.account]
        for victim in ordered:
            if not self.may_take_from(victim.account, taken, victim.charge):
                return False
            taken = with_victim(taken, victim)
        grows = bool(own) and self.charge > sum(own)
        if not grows or self._standing(self.account, taken)[0] == 0:
            return True
        return not self.ticket.displaced and not self._another_ranks_ahead(taken)

    def _another_ranks_ahead(self, taken: Taken) -> bool:
        board, group = self.board, self.account.group
        leaves = (board.accounts.by_project[project][group] for project in board.queue.projects())
        return any(self._ranks_ahead(leaf, taken) for leaf in leaves if leaf is not self.account)

    def _ranks_ahead(self, leaf: Account, taken: Taken) -> bool:
        """Whether any of its pending jobs does."""
        board, depth = self.board, parting(self.account, leaf)
        own, other = self.account.path[depth], leaf.path[depth]
        ours, used = (self._standing(own, taken), own.last_start, own.name), other.used - taken.get(other, 0)

        def is_ahead(charge: int) -> bool:
            return (other.standing(used + charge), other.last_start, other.name) < ours

        for lane in board.queue.lanes_of(leaf.name) if is_ahead(0) else ():
            job = lane.tickets[0].job
            scope = board.sites.scopes(job.terms).get(leaf.group)
            if not (scope and is_ahead(scope.smallest) and board.matrix_room(job)):
                continue
            if scope.within(leaf.headroom(job.terms.preemptible)):
                return True
        return False
