"""The decisions of one pass: the starts that it has drafted, and the running jobs that it would stop for them.

Nothing has happened yet, so a decision can be taken back. A large victim can leave more room than its claimant takes,
and an earlier claimant that fits there no longer needs its own victims. That is looked for after each displacement,
and once more when the pass has started all that it can.
"""

from collections import defaultdict
from itertools import islice
from math import inf

from reconciler.scheduling.accounts import Account
from reconciler.scheduling.booking import Booking
from reconciler.scheduling.capacity import ReplicaPlacement
from reconciler.scheduling.context import PassContext
from reconciler.scheduling.displacement import cost
from reconciler.scheduling.eligibility import Candidate, candidates
from reconciler.scheduling.holds import HoldAccess, Holds
from reconciler.scheduling.placement import Placer
from reconciler.scheduling.queue import QueuedJob
from reconciler.scheduling.ranking import Contender
from reconciler.scheduling.state import SchedulerState
from reconciler.scheduling.victim_search import VictimSet

STOPS_RECONSIDERED = 64
"""Each time: the latest so many claimants, and so many victims of each."""


class Drafts:
    """Places jobs, displaces their victims, and takes a stop back where it has become needless."""

    def __init__(self, state: SchedulerState, context: PassContext, holds: Holds) -> None:
        self._state = state
        self._context = context
        self._holds = holds
        self._placer = Placer(state)
        self._serial = context.serial
        self.victims_of: dict[Booking, list[Booking]] = {}  # by draft, the running jobs to stop for it
        self._claimants: defaultdict[Account, set[Booking]] = defaultdict(set)  # those, by top-level account
        # By claimant: the quota that its project had left once the claimant had its room.
        self._spare_quota: dict[str, float] = {}
        self._displacements = self._reviewed = 0
        self.projects: set[str] = set()  # that got a draft, even if it was taken back

    def place(self, job: Candidate, mask: int, access: HoldAccess) -> Booking | None:
        """In free room. Room that is held for another job comes last, even where the job may use it."""
        placer, capacity = self._placer, self._state.capacity
        if mask is not job.eligible:  # as a rule it is, and `&` would copy a large int
            mask &= job.eligible
        replicas = None
        if job.queued.folder_on:
            replicas = placer.at_its_folder(job, mask & ~access.closed & ~access.lent)
        replicas = replicas or placer.anywhere(job, mask & ~access.held if access.held else mask)
        if not replicas and capacity.fits(job.terms.request, mask & access.held):
            kept: list[ReplicaPlacement] = []
            for node in capacity.nodes_in(mask & access.closed):
                if node.type.fit(node.free, job.terms.request) and node.type.fit(
                    access.free_on(node), job.terms.request
                ):
                    kept += access.kept_on(node)
                else:
                    mask ^= node.bit
            for each in kept:
                capacity.take(each)
            replicas = placer.anywhere(job, mask)
            for each in kept:
                capacity.give(each)
        return self._draft(job, replicas, access) if replicas else None

    def place_in_any_group(self, queued: QueuedJob, mask: int = -1) -> Booking | None:
        for each in candidates(self._state, queued):
            if draft := self.place(each, each.preferred & mask, self._holds.access(each)):
                return draft
        return None

    def _draft(self, job: Candidate, replicas: list[ReplicaPlacement], access: HoldAccess) -> Booking:
        state, queued = self._state, job.queued
        self._serial += 1
        draft = Booking(queued.id, queued.job, job.account, replicas, "draft", self._serial, queued)
        state.queue.discard(draft.id)
        draft.was_held = draft.id in state.holds
        for hold in access.yields_to:
            if any(each.node in hold.nodes for each in replicas):
                draft.yields_to += (hold.holder.queued.id,)
        state.book(draft, taken=True)
        if access.held & draft.mask:  # whoever may displace it can now have room that was kept from them
            state.changes.exposed |= draft.mask
        self._holds.note_draft(draft)
        state.note_start(queued.job.project, self._serial)
        if queued.job.owner or state.queue.backlogs[job.account].submitted:
            state.owners.note_draft(job.account, Contender(queued.job.owner, draft.charge > 0), self._serial)
        self.projects.add(queued.job.project)
        return draft

    def displace(self, job: Candidate, found: VictimSet, access: HoldAccess) -> None:
        state = self._state
        for node in {node for victim in found.victims for node in victim.nodes()}:
            access.free_on(node)  # what the victims leave goes to the claimant, and not to a hold
        earlier, cleared = list(islice(reversed(self.victims_of), STOPS_RECONSIDERED)), 0
        for victim in found.victims:
            times = self._context.times_displaced
            times[victim.id] = times.get(victim.id, 0) + 1
            self._requeue(victim)
            cleared |= victim.mask
        running = [each for each in found.victims if each.state == "running"]
        self._placer.note_stops(running)
        (job,) = (each for each in candidates(state, job.queued) if each.account is job.account)
        claimant = self.place(job, found.mask, access)
        assert claimant, "the search has counted the room"
        # The search doesn't count on the GPUs of a job that goes for its CPU or memory, but placement may take them.
        for victim in sorted(running, key=self._dearest_first):
            if state.fits(victim):
                self._restore(victim)
                running.remove(victim)
                self._context.times_displaced[victim.id] -= 1
        self._stop_for(claimant, running)
        self._spare_quota[claimant.id] = self._quota_left(job.account)
        self._displacements += 1
        stops_before = self._stops() if 0 < len(earlier) < STOPS_RECONSIDERED else 0
        for each in earlier:
            if each.mask & cleared or each.limits or state.capacity.fits(each.job.terms.request, cleared):
                self._reconsider(each.id, cleared)
        if (
            stops_before and self._stops() < stops_before
        ):  # a claimant that moved may have left room for this one
            self._reconsider(claimant.id, claimant.mask)

    def review_stops(self) -> bool:
        """Once nothing more starts. Claimants that moved may have left room for others. Whether it spared a job."""
        if self._displacements < 2 or self._displacements == self._reviewed:
            return False
        state, stops_before = self._state, self._stops()
        for each in list(islice(reversed(self.victims_of), STOPS_RECONSIDERED)):
            roomy = state.capacity.with_free_gpus(0)
            has_moved = any(victim.id in state.bookings for victim in self.victims_of.get(each, ()))
            if has_moved or each.mask & roomy or state.capacity.fits(each.job.terms.request, roomy):
                self._reconsider(each.id, -1 if has_moved else roomy, keeps_starts=True)
        if self._stops() < stops_before:
            return True
        self._reviewed = self._displacements
        return False

    def _dearest_first(self, victim: Booking) -> tuple[float, str]:
        return -cost(victim, self._context.now), victim.id

    def _stops(self) -> int:
        return sum(map(len, self.victims_of.values()))

    def _requeue(self, booking: Booking) -> None:
        self._state.release(booking)
        if not booking.is_idle:  # that doesn't come back by itself
            self._state.queue.add(booking.queued or self._context.as_displaced(booking))

    def _restore(self, booking: Booking) -> None:
        self._state.queue.discard(booking.id)
        self._state.book(booking)

    def _stop_for(self, claimant: Booking, victims: list[Booking]) -> None:
        claimant.protected = bool(victims)  # or they would be stopped for a job that has no right to them
        if victims:
            self.victims_of[claimant] = victims
            self._claimants[claimant.account.path[0]].add(claimant)
        elif self.victims_of.pop(claimant, None):
            self._claimants[claimant.account.path[0]].remove(claimant)

    def _reconsider(self, job_id: str, cleared: int, *, keeps_starts: bool = False) -> None:
        """Spares all of a claimant's victims if it can, or else one at a time, dearest first."""
        state = self._state
        claimant = state.bookings.get(job_id)
        if (
            claimant is None
            or not (victims := self.victims_of.get(claimant))
            or self._spare(claimant, victims, keeps_starts)
        ):
            return
        has_room_there = state.capacity.fits(claimant.job.terms.request, cleared)
        for victim in sorted(victims, key=self._dearest_first)[:STOPS_RECONSIDERED]:
            if len(victims) > 1 and (victim.mask & cleared or claimant.limits or has_room_there):
                self._spare(state.bookings[job_id], [victim], keeps_starts)

    def _spare(self, claimant: Booking, victims: list[Booking], keeps_starts: bool) -> bool:
        """Puts them back if every claimant can do without their room.

        Other drafts in the way queue again, unless it `keeps_starts`.
        """
        state = self._state
        again = [state.bookings[each.id] for each in victims if each.id in state.bookings]  # in other room
        if any(each.protected for each in again):
            return False
        regained = self._regained(claimant, victims)
        if any(gpus > self._spare_quota[each] for each, gpus in regained.items()):
            return False
        in_the_way = {each for victim in victims for node in victim.nodes() for each in state.on_node[node]}
        for limit in {limit for each in victims for limit in each.limits}:
            if limit.used + sum([limit.amount(each.charge) for each in victims]) > limit.most:
                in_the_way.update(each for each in state.promised if limit in each.limits)
        drafts = [each for each in in_the_way.union([claimant]).difference(again) if each.state == "draft"]
        drafts.sort(key=lambda each: (not each.protected, each.serial))
        for each in (*drafts, *again):
            self._requeue(each)
        for victim in victims:
            self._restore(victim)
        placed: dict[Booking, tuple[Booking, list[Booking]]] = {}
        for draft in drafts:
            still_stopped = [each for each in self.victims_of.get(draft, ()) if each not in victims]
            if new := self._put_back(draft):
                placed[draft] = new, still_stopped
            needs_them = new and (new is draft or all(each.mask & new.mask for each in still_stopped))
            if (draft.protected or keeps_starts) and not needs_them:
                for each in (*(new for new, _ in placed.values()), *victims):
                    self._requeue(each)
                for each in (*drafts, *again):
                    self._restore(each)
                return False
        for draft, (new, still_stopped) in placed.items():
            self._stop_for(draft, [])
            state.renumber(new, draft.serial)  # it keeps its place among the decisions
            self._stop_for(new, still_stopped)
        for job_id, gpus in regained.items():
            self._spare_quota[job_id] -= gpus
        if len(placed) == len(drafts) and not again:  # no start was undone, so this can't go on for ever
            for victim in victims:
                self._context.times_displaced[victim.id] -= 1
        return True

    def _quota_left(self, account: Account) -> float:
        """The least of its own and its departments'. A claim in a reservation rests on more than quota."""
        if any(account in each.leaves for each in self._state.reservations.coming):
            return -inf
        return min([each.quota - each.used for each in account.path])

    def _regained(self, claimant: Booking, victims: list[Booking]) -> dict[str, int]:
        """By later claimant: the GPUs that its side would have had besides, had these victims not been stopped.

        A claim may rest on that loss, unless it takes only idle jobs or its own.
        """
        regained: dict[str, int] = {}
        for victim in victims:
            again = self._state.bookings.get(victim.id)
            for later in self._claimants[victim.account.path[0]]:
                if later.serial > claimant.serial and not all(
                    each.is_idle or _is_outranked(each, later) for each in self.victims_of[later]
                ):
                    # A victim that had found other room by then was counted already.
                    was_back = again and again.serial < later.serial and again.account is victim.account
                    regained[later.id] = regained.get(later.id, 0) + (0 if was_back else victim.charge)
        return regained

    def _put_back(self, draft: Booking) -> Booking | None:
        """Where it was, or for a claimant in any free room that keeps it in its reservation."""
        if self._state.fits(draft):
            self._restore(draft)
            return draft
        if not (draft.queued and draft.protected):
            return None
        reserved = self._state.reservations.users.get(draft.id)
        return self.place_in_any_group(draft.queued, reserved.nodes if reserved else -1)


def _is_outranked(victim: Booking, claimant: Booking) -> bool:
    return victim.account is claimant.account and victim.job.terms.priority < claimant.job.terms.priority
