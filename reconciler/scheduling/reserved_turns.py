"""The turns of a project whose reservation is in force. They come before all others, and no hold keeps them out.

A job has one if it fits in what is unused of the reservation, or in that and its project's unused quota. It takes free
room if there is any, and otherwise the cheapest victims, from as few kinds of job as will do. A job that needs the
quota too takes nothing from another reservation, or the two would take turns for ever.

A job that isn't preemptible may also take the place of its project's preemptible jobs in the reservation. For that it
has only the usual rights, as it would under a quota that such jobs have filled.
"""

from enum import IntEnum
from math import inf

from msgspec.structs import replace

from reconciler.scheduling.accounts import Account
from reconciler.scheduling.booking import Booking
from reconciler.scheduling.context import PassContext
from reconciler.scheduling.displacement import Claimant
from reconciler.scheduling.drafts import Drafts
from reconciler.scheduling.eligibility import Candidate, candidate
from reconciler.scheduling.holds import Holds
from reconciler.scheduling.queue import JobClass, QueuedJob
from reconciler.scheduling.reservations import Reserved
from reconciler.scheduling.state import SchedulerState
from reconciler.scheduling.victim_search import cheapest_victims, find_victims


class _Reach(IntEnum):
    """Whose jobs may go. Each includes those before it."""

    BORROWERS = 0
    WITHIN_QUOTA = 1
    LATER_RESERVATIONS = 2  # they have more nodes to choose from


class _ReservedClaimant(Claimant):
    def __init__(
        self,
        state: SchedulerState,
        context: PassContext,
        job: Candidate,
        charge: int,
        reserved: Reserved,
        reach: _Reach,
    ) -> None:
        super().__init__(state, context, job, charge, "others")
        self._reserved, self._reach = reserved, reach
        self._needs_quota = charge > reserved.unused
        self.max_work_lost = self.most_lost_by_one = inf
        self.idle = {each: None for each in state.idle if each.account not in reserved.leaves}
        self.loans, self.by_right, self.takes_cpu = {}, self.idle, False
        self.losers = {
            each
            for each in state.accounts.roots[job.account.group].leaves
            if each not in reserved.leaves and (reach > _Reach.BORROWERS or each.used > each.quota)
        }

    def is_within_quota(self, rival: Account, own_victims: int | None = None) -> bool:
        return True

    def _may_take_gpus(self, booking: Booking, taken: dict[Account, int], own_victims: int) -> bool:
        rival = booking.account
        is_its_equal = self._needs_quota and booking.id in self.state.reservations.users
        is_borrowing = rival.used - taken.get(rival, 0) > rival.quota
        return is_borrowing or (self._reach > _Reach.BORROWERS and not is_its_equal)

    def _is_covered(self, booking: Booking) -> bool:
        theirs = self.state.reservations.covered.get(booking.id)
        may_go = self._reach == _Reach.LATER_RESERVATIONS and theirs and theirs.rank > self._reserved.rank
        return theirs is not None and (self._needs_quota or not may_go)


class ReservedTurns:
    """Those of one pass."""

    def __init__(self, state: SchedulerState, context: PassContext, holds: Holds, drafts: Drafts) -> None:
        self._state, self._context, self._holds, self._drafts = state, context, holds, drafts

    def take_all(self) -> bool:
        """Whether a job has started."""
        started = False
        for reserved in self._state.reservations.coming:
            failed: set[tuple[Account, JobClass]] = set()
            while reserved.firm_left and self._start_one(reserved, failed):
                started = True
        return started

    def _start_one(self, reserved: Reserved, failed: set[tuple[Account, JobClass]]) -> bool:
        """Of a department's projects, the one that uses the fewest GPUs goes first."""
        for account in sorted(reserved.leaves, key=lambda each: (each.used, each.key)):
            most = _most_claimed(reserved, account)
            for job_class in list(self._state.turn_order(account)):
                queued, charge = job_class.jobs[0], job_class.charges[account]
                has_a_turn = 0 < charge <= most or _lacks_only_its_quota(queued, account, charge, reserved)
                if has_a_turn and (account, job_class) not in failed:
                    if self._start_in_any_group(reserved, account, job_class):
                        return True
                    failed.add((account, job_class))
        return False

    def _start_in_any_group(self, reserved: Reserved, account: Account, job_class: JobClass) -> bool:
        """A stop is the last resort, where the reservation's nodes are in several groups."""
        queued, others = job_class.jobs[0], [each for each in job_class.charges if each is not account]
        turns = [(each, False) for each in ([account, *others] if others else ())] + [(account, True)]
        return any(self._take_turn(reserved, each, queued, may_displace=may) for each, may in turns)

    def _take_turn(
        self, reserved: Reserved, account: Account, queued: QueuedJob, *, may_displace: bool
    ) -> bool:
        most = _most_claimed(reserved, account)
        state, reservations, is_firm = self._state, self._state.reservations, not queued.job.terms.preemptible
        if is_firm and any(each.used > each.most for each in account.quotas):
            return False  # only as much as the job takes is added to a quota, so that would stay overfull
        reservations.add_to_quota(account, reserved.unused, reserved.firm_left * is_firm)
        job = candidate(state, queued, account.group)
        assert job, "a backlog has only jobs that its group could take"
        mask = job.preferred & job.eligible & reserved.nodes
        may_displace = may_displace and not queued.past.on_probation
        if job.scope.charge > most:
            self._start_as_usual(job, mask, may_displace=may_displace)
        elif mask := mask & job.scope.within(most):
            self._start(job, mask, reserved, may_displace=may_displace)
        if booking := state.bookings.get(queued.id):
            reservations.users[queued.id] = reserved
            if booking.charge <= (reserved.firm_left if is_firm else reserved.unused):
                reservations.covered[queued.id] = reserved
            reserved.unused -= min(booking.charge, reserved.unused)
            reserved.firm_left -= min(booking.charge, reserved.firm_left) * is_firm
        reservations.add_to_quota(account, -reserved.unused, -reserved.firm_left * is_firm)
        return booking is not None

    def _start_as_usual(self, job: Candidate, mask: int, *, may_displace: bool) -> None:
        access, job = self._holds.access(job), replace(job, preferred=mask)
        if not mask or self._drafts.place(job, mask, access) or not may_displace:
            return
        if found := find_victims(self._state, self._context, job, access):
            self._drafts.displace(job, found, access)

    def _start(self, job: Candidate, mask: int, reserved: Reserved, *, may_displace: bool) -> None:
        access = self._holds.full_access()
        if self._drafts.place(job, mask, access) or not may_displace:
            return
        charge = next(charge for charge, nodes in job.scope.charges if nodes & mask == mask)
        for reach in _Reach:
            claimant = _ReservedClaimant(self._state, self._context, job, charge, reserved, reach)
            if found := cheapest_victims(claimant, access, mask):
                self._drafts.displace(job, found, access)
                return


def _most_claimed(reserved: Reserved, leaf: Account) -> int:
    """What is unused of it, and of the quota that is safe: less, in a department that has promised more than it has."""
    bounds = (each for each in leaf.path if each is leaf or each.oversubscribed)
    return reserved.unused and reserved.unused + max(min(each.quota - each.used for each in bounds), 0)


def _lacks_only_its_quota(queued: QueuedJob, account: Account, charge: int, reserved: Reserved) -> bool:
    if queued.job.terms.preemptible:
        return False
    return 0 < max(quota.excess(charge) for quota in account.quotas) <= reserved.firm_left
