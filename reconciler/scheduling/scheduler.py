"""One pass of the scheduler: projects take turns, in rounds, until a round starts nothing.

    reserved_turns who goes first, as its reservation is in force
    ranking        whose turn it is
    eligibility    which nodes a job may use
    holds          which free room is kept for a large job
    placement      where in the free room it goes
    displacement   whom it may displace, where there is no free room
    victim_search  which of those lose the least work

In a round each class of jobs has turns until one fails. `turn_filter` passes over the turns that are sure to, and
changes no decision.
"""

from bisect import bisect_right
from typing import NamedTuple

from reconciler.model.records import Hold
from reconciler.scheduling.accounts import Account
from reconciler.scheduling.booking import Booking
from reconciler.scheduling.context import PassContext
from reconciler.scheduling.drafts import Drafts
from reconciler.scheduling.eligibility import candidate
from reconciler.scheduling.holds import Holds
from reconciler.scheduling.openings import Opening
from reconciler.scheduling.queue import JobClass, Order
from reconciler.scheduling.reserved_turns import ReservedTurns
from reconciler.scheduling.state import SchedulerState
from reconciler.scheduling.turn_filter import ANYWHERE, TurnFilter
from reconciler.scheduling.victim_search import find_victims


class Decisions(NamedTuple):
    # Each draft, in the order decided, with the running jobs to stop for it.
    starts: dict[Booking, list[Booking]]
    holds: dict[str, Hold]
    projects: set[str]  # whose last start has been moved by a draft
    wake_at: float  # when the passing of time alone may call for another pass


class Scheduler:
    """Decides which pending jobs start, where, and which running jobs stop for them."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self.holds = Holds(state)
        self._filter = TurnFilter(state, self.holds)

    def run(self, context: PassContext) -> Decisions:
        state, holds = self._state, self.holds
        state.reservations.refresh()
        self._filter.begin_pass(context)
        holds.renew(context)
        drafts = Drafts(state, context, holds)
        while self._round(context, drafts) or drafts.review_stops():
            state.reservations.refresh()
        state.owners.end_pass()
        starts = (each for each in state.promised if each.state == "draft")
        return Decisions(
            {each: drafts.victims_of.get(each, []) for each in starts},
            {each.holder.queued.id: each.record for each in holds.active},
            drafts.projects,
            min(self._filter.end_pass(), holds.wake_at, state.reservations.next_change()),
        )

    def _round(self, context: PassContext, drafts: Drafts) -> bool:
        """Whether it started a job."""
        self.holds.begin_round()
        if (
            self._state.reservations.coming
            and ReservedTurns(self._state, context, self.holds, drafts).take_all()
        ):
            return True
        done: set[Account] = set()
        failed_up_to: dict[Account, Order] = {}
        failed: dict[Account, set[JobClass]] = {}  # instead, where owners take turns, and the order changes
        started = just_started = False
        while account := self._filter.next_account(done, just_started):
            backlog = self._state.queue.backlogs[account]
            classes, first, has_owners = backlog.classes, 0, backlog.submitted
            if has_owners:
                passed, in_order = failed.get(account, ()), self._state.turn_order(account)
                first = len(classes := [each for each in in_order if each in passed])
                classes += (each for each in in_order if each not in passed)
            elif account in failed_up_to:
                first = bisect_right(backlog.orders, failed_up_to[account])
            for at, opening in self._filter.turns(account, classes, first):
                if self._take_turn(context, drafts, account, classes[at], opening):
                    started = just_started = True
                    if has_owners:
                        failed[account] = set(classes[:at])
                    elif at:
                        failed_up_to[account] = classes[at - 1].order
                    break
            else:
                done.add(account)
                just_started = False
        return started

    def _take_turn(
        self, context: PassContext, drafts: Drafts, account: Account, job_class: JobClass, opening: Opening
    ) -> bool:
        """Tries to start the first job of the class. A stop is the last resort, but for a node that has refused it."""
        state = self._state
        job = candidate(state, job_class.jobs[0], account.group)
        assert job, "a backlog has only jobs that its group could take"
        roomy = job.eligible if opening is ANYWHERE else job.eligible & opening.free_room
        has_free_room = state.capacity.fits(job.terms.request, roomy)
        access = self.holds.access(job) if has_free_room else None
        if access and drafts.place(job, job.preferred, access):
            return True
        if job.queued.past.on_probation:
            return False
        if self._filter.might_displace(job, opening):
            access = access or self.holds.access(job)
            if found := find_victims(state, context, job, access):
                if len(job_class.charges) == 1 or not drafts.place_in_any_group(job.queued):
                    drafts.displace(job, found, access)
                return True
        return bool(access and job.preferred != job.usable and drafts.place(job, job.usable, access))
