"""One pass of the scheduler: rounds of turns, on drafts, until a round changes nothing."""

from math import inf
from typing import NamedTuple

from reconciler.model.records import Hold
from reconciler.scheduling.accounts import Account
from reconciler.scheduling.board import Board, Booking
from reconciler.scheduling.claimant import Moment
from reconciler.scheduling.displacement import Displacer
from reconciler.scheduling.holds import Holds
from reconciler.scheduling.ledger import Spot
from reconciler.scheduling.placing import Placer, has_room
from reconciler.scheduling.prospects import Prospects
from reconciler.scheduling.sparing import Stops
from reconciler.scheduling.turns import Turn, Turns

_MOST_STOPS_SPARED_AT_ONCE = 32  # beyond this they wait for the round's end, as each look costs as many steps
_MOST_STOPS_REVIEWED = (
    2000  # each round reviews them all, so beyond this further stops wait for the next pass
)


class Outcome(NamedTuple):
    """The new placements are the board's drafts."""

    victims: dict[Booking, list[Booking]]  # running jobs, by the draft that displaces them
    holds: dict[str, Hold]  # oldest first
    drafted: set[str]  # the projects that got a draft, even if it was taken back


def schedule(board: Board, moment: Moment, serial: int, *, may_displace: bool = True) -> Outcome:
    """`serial` is above every start counter."""
    return _Pass(board, moment, serial, may_displace).run()


class _Pass:
    def __init__(self, board: Board, moment: Moment, serial: int, may_displace: bool) -> None:
        self._board = board
        self._moment = moment
        self._serial = serial
        self._may_displace = may_displace
        self._placer = Placer(board)
        self._displacer = Displacer(board, moment)
        self._holds = Holds(board, moment)
        self._stops = Stops(board, moment, self._placer, self._holds)
        self._prospects = Prospects(board, moment, self._holds)
        self._drafted: set[str] = set()
        self._turns: Turns | None = None
        self._shares: dict[Account, int] | None = None

    def run(self) -> Outcome:
        first, reviewed = True, 0
        while True:
            before = self._board.sequence
            self._turns = self._shares = None
            self._serve_holds(choose=first)
            self._round()
            if not self._stops.review() and self._board.sequence == before:
                break
            first, reviewed = False, reviewed + len(self._stops)
            if reviewed > _MOST_STOPS_REVIEWED:
                self._displacer.stop_no_more()
        self._holds.lift(self._holds.all)
        return Outcome(self._stops.victims_of, self._holds.all, self._drafted)

    def _serve_holds(self, *, choose: bool) -> None:
        board, holds = self._board, self._holds
        holds.lift(holds.all)
        for job_id, hold in list(holds.all.items()):
            ticket = board.queue.ticket(job_id)
            scopes = board.sites.scopes(ticket.job.terms) if ticket else {}
            if ticket is None or hold.group not in scopes or not board.matrix_room(ticket.job):
                holds.drop(job_id)
                continue
            turn = Turn(ticket, board.accounts.by_project[ticket.job.project][hold.group], scopes[hold.group])
            if self._place(turn) or (not self._has_room_elsewhere(turn) and self._displace(turn)):
                self._moment.served.add(job_id)
            elif holds.holder(turn.account) or not self._allowed(turn):
                holds.drop(job_id)
            else:
                holds.keep(turn, choose=choose)

    def _round(self) -> None:
        self._turns = Turns(self._board)
        self._prospects.forget()
        while turn := self._turns.next():
            if not self._take_turn(turn):
                self._turns.fail(
                    turn, self._prospects.hopeless(turn.account, self._holds_above(turn.account))
                )

    def _holds_above(self, account: Account) -> float:
        """The priority that a job has to exceed for `_hold` to do anything."""
        if holder := self._holds.holder(account):
            return holder.ticket.job.terms.priority
        return inf if self._shares and account.used >= self._shares[account] else -inf

    def _take_turn(self, turn: Turn) -> bool:
        if not self._board.matrix_room(turn.ticket.job):
            return False
        if self._place(turn) or self._backfill(turn):
            return True
        if self._has_room_elsewhere(turn):  # it has a turn there too, and a stop is the last resort
            return False
        holder = self._holds.holder(turn.account)
        if holder and holder.ticket.job is turn.ticket.job:  # it was tried when holds were served
            return False
        if self._displace(turn):
            return True
        if holder is None or holder.ticket.job.terms.priority < turn.ticket.job.terms.priority:
            return self._hold(turn, holder)
        return False

    def _allowed(self, turn: Turn) -> int:
        return turn.scope.within(turn.account.headroom(turn.ticket.job.terms.preemptible))

    def _place(self, turn: Turn, mask: int = -1) -> Booking | None:
        mask &= self._allowed(turn)
        spots = mask and self._placer.place(turn.ticket.job.terms, mask, turn.scope.avoided)
        return self._draft(turn, spots) if spots else None

    def _draft(self, turn: Turn, spots: list[Spot]) -> Booking:
        board, ticket = self._board, turn.ticket
        booking = Booking(
            ticket.id, ticket.job, turn.account, spots, "draft", ticket.first_seen, ticket.displaced
        )
        board.queue.discard(booking.id)
        board.book(booking, taken=True)
        self._holds.drop(booking.id)
        self._serial += 1
        board.accounts.note_start(ticket.job.project, self._serial)
        self._drafted.add(ticket.job.project)
        if self._turns:
            self._turns.refresh(ticket.job.project)
        return booking

    def _backfill(self, turn: Turn) -> Booking | None:
        job = turn.ticket.job
        if job.terms.timeout is None or not self._holds.all:
            return None
        if not self._prospects.might_backfill(turn.ticket, self._allowed(turn)):
            return None
        lifted = self._holds.lift(each for each in self._holds.unused_for(job) if each != turn.ticket.id)
        booking = self._place(turn) if lifted else None
        self._holds.restore(lifted)
        return booking

    def _has_room_elsewhere(self, turn: Turn) -> bool:
        job = turn.ticket.job
        leaves = self._board.accounts.by_project[job.project]
        return len(leaves) > 1 and any(
            has_room(self._board, job.terms, self._allowed(Turn(turn.ticket, leaves[group], scope)))
            for group, scope in self._board.sites.scopes(job.terms).items()
            if group != turn.scope.group
        )

    def _displace(self, turn: Turn) -> bool:
        found = self._displacer.find(turn) if self._may_displace else None
        if found is None:
            return False
        running = [victim for victim in found.victims if victim.state == "running"]
        lanes = [self._board.requeue(victim) for victim in found.victims]
        self._moment.setbacks.update(victim.id for victim in found.victims)
        for victim in running:
            self._placer.note_stopping(victim.spots)
        claimant = self._place(turn, found.mask)
        assert claimant, "the search has counted the room"
        self._stops.add(claimant, running)
        nodes = {spot.node for victim in found.victims for spot in victim.spots}
        room_left = any(node.kind.free_gpus(node.room) for node in nodes)
        if room_left and 1 < len(self._stops) <= _MOST_STOPS_SPARED_AT_ONCE and self._stops.spare():
            self._turns = self._turns and Turns(self._board)
        elif self._turns:
            for lane in dict.fromkeys(lanes):
                self._turns.add(lane)
        self._holds.refit(nodes)
        return True

    def _hold(self, turn: Turn, outranked: Turn | None) -> bool:
        """Holds room for the job, if it is due. True where it took over a hold and could start in that room."""
        job_id = turn.ticket.id
        if job_id in self._holds.all or job_id in self._moment.no_hold_for or not self._allowed(turn):
            return False
        if outranked is None:
            self._shares = self._shares or self._board.whole_shares()
            if turn.account.used < self._shares[turn.account]:
                self._holds.keep(turn, choose=True)
            return False
        self._holds.lift([outranked.ticket.id])
        placed = self._place(turn) is not None
        if not placed and self._holds.keep(turn, choose=True):
            self._holds.drop(outranked.ticket.id)
        else:
            self._holds.restore([outranked])
        return placed
