"""Takes back every stop of a pass that later decisions have made needless or unfair."""

from collections.abc import Callable
from functools import partial

from reconciler.scheduling.accounts import Limit
from reconciler.scheduling.board import Board, Booking, less_all, plus_all
from reconciler.scheduling.claimant import Claimant, Moment, Taken, with_victim
from reconciler.scheduling.holds import Holds
from reconciler.scheduling.ledger import Spot
from reconciler.scheduling.placing import Placer, has_room


class Stops:
    """The running jobs that a pass has displaced so far, each for a claimant."""

    def __init__(self, board: Board, moment: Moment, placer: Placer, holds: Holds) -> None:
        self._board = board
        self._moment = moment
        self._placer = placer
        self._holds = holds
        self._claimant_of: dict[Booking, Booking] = {}
        self.victims_of: dict[Booking, list[Booking]] = {}

    def __len__(self) -> int:
        return len(self._claimant_of)

    def add(self, claimant: Booking, victims: list[Booking]) -> None:
        for victim in victims:
            self._tie(victim, claimant)

    def _tie(self, victim: Booking, claimant: Booking | None) -> None:
        if (old := self._claimant_of.pop(victim, None)) is not None:
            self.victims_of[old].remove(victim)
            if not self.victims_of[old]:
                del self.victims_of[old]
                old.protected = False
        if claimant is not None:
            self._claimant_of[victim] = claimant
            self.victims_of.setdefault(claimant, []).append(victim)
            claimant.protected = True

    def review(self) -> bool:
        """Whether anything was taken back."""
        changed = self.spare()
        for claimant in reversed(list(self.victims_of)):
            if claimant in self.victims_of and (
                self._fits_elsewhere(claimant) or not self._still_fair(claimant)
            ):
                self._board.requeue(claimant)
                self.spare(self.victims_of[claimant])
                changed = True
        return changed

    def spare(self, victims: list[Booking] | None = None) -> bool:
        now, changed = self._moment.now, False
        candidates = sorted(victims or self._claimant_of, key=lambda each: (-each.work(now), each.id))
        while spared := {each for each in candidates if each in self._claimant_of and self._spare(each)}:
            changed = True
            orphans = [each for each, claimant in self._claimant_of.items() if not claimant.sequence]
            candidates = list(dict.fromkeys(each for each in candidates + orphans if each not in spared))
        return changed

    def _fits_elsewhere(self, claimant: Booking) -> bool:
        """Whether room has come free for all of it, as in another group, where sparing wouldn't move it."""
        board, job = self._board, claimant.job
        cleared = {node for victim in self.victims_of[claimant] for node in victim.nodes()}
        others = ~sum(node.bit for node in cleared)
        leaves = board.accounts.by_project[job.project]
        return any(
            has_room(board, job.terms, scope.within(leaves[group].headroom(job.terms.preemptible)) & others)
            for group, scope in board.sites.scopes(job.terms).items()
        )

    def _still_fair(self, booking: Booking) -> bool:
        """Judges the displacement as the last decision of the pass, but for those that only it made possible."""
        victims = self.victims_of[booking]
        before: Taken = with_victim({}, booking)
        neighbours = {
            each for victim in victims for node in victim.nodes() for each in self._board.on_node[node]
        }
        followers = [
            each
            for each in neighbours
            if each.state == "draft" and each.sequence > booking.sequence and each not in self.victims_of
        ]
        for each in followers:
            before = with_victim(before, each)
        for victim in victims:
            again = self._board.bookings.get(victim.id)
            if again is None or again in followers:
                before = with_victim(before, victim, -1)
        claimant = Claimant(self._board, self._moment, booking.ticket(), booking.account, booking.charge)
        priority = booking.job.terms.priority
        if any(each.account is booking.account and each.job.terms.priority >= priority for each in victims):
            return False
        return claimant.is_fair(victims, before)

    def _spare(self, victim: Booking) -> bool:
        """Puts the victim back if every claimant can do without its room. Other drafts give way to it."""
        board, claimant = self._board, self._claimant_of[victim]
        again = board.bookings.get(victim.id)
        if again is None and self._is_plainly_needed(victim, claimant):
            return False
        cancelled = [again] if again else []
        needed_by = self._make_way_under_bounds(victim, cancelled)
        moves: dict[Booking, list[tuple[Spot, Spot]]] = {}
        with board.ledger.trial() as trial:
            needed_by = needed_by or self._make_way_on_nodes(victim, cancelled, moves)
            trial.kept = needed_by is None
        if needed_by is not None:
            if not claimant.sequence or set(claimant.nodes()).isdisjoint(victim.nodes()):
                self._tie(victim, needed_by)
            return False
        for booking, pairs in moves.items():
            if booking not in cancelled:
                board.move(booking, pairs)
        for booking in cancelled:
            board.requeue(booking, given=True)
        self._tie(victim, None)
        board.queue.discard(victim.id)
        self._holds.drop(victim.id)
        board.book(victim, taken=True)
        self._holds.refit(victim.nodes())
        return True

    def _is_plainly_needed(self, victim: Booking, claimant: Booking) -> bool:
        """The usual case, which needs no trial: they can't share the node, and there is no other room."""
        board, node, terms = self._board, victim.spots[0].node, claimant.job.terms
        here = board.on_node[node]
        if len(victim.spots) > 1 or claimant not in here:
            return False
        drafted = (spot for booking, spots in here.items() if booking.state == "draft" for spot in spots)
        room = less_all(plus_all(node.room, (*drafted, *self._holds.spots_on([node]))), victim.spots)
        others = board.sites.scopes(terms)[claimant.account.group].mask & ~node.bit
        return not node.kind.fit(room, terms.request) and board.ledger.best(terms.request, others) is None

    def _make_way_under_bounds(self, victim: Booking, cancelled: list[Booking]) -> Booking | None:
        """Returns the claimant that needs the victim's part of a limit, or its place in a matrix."""
        bounds: list[tuple[int, Callable[[Booking], int]]] = [
            (limit.most - limit.used, partial(_charge_under, limit)) for limit in victim.account.limits
        ]
        if victim.job.max_parallel:
            bounds.append(
                (self._board.matrix_room(victim.job), lambda each: each.job.matrix == victim.job.matrix)
            )
        for free, amount in bounds:
            over = amount(victim) - free - sum(map(amount, cancelled))
            if over <= 0 or not amount(victim):
                continue
            drafts = [each for each in self._board.drafts if amount(each) and each not in cancelled]
            for draft in sorted(drafts, key=lambda each: (each in self.victims_of, -each.sequence)):
                if draft in self.victims_of:
                    claimant = self._claimant_of[victim]
                    return claimant if claimant in drafts else draft
                cancelled.append(draft)
                if (over := over - amount(draft)) <= 0:
                    break
        return None

    def _make_way_on_nodes(
        self, victim: Booking, cancelled: list[Booking], moves: dict[Booking, list[tuple[Spot, Spot]]]
    ) -> Booking | None:
        """Returns the claimant that needs the victim's room.

        A claimant may use room that is held on the victim's nodes: no job is stopped to keep its neighbour idle.
        """
        board, claimant = self._board, self._claimant_of[victim]
        held = self._holds.spots_on(victim.nodes())
        in_the_way = [
            (booking, spot)
            for node in victim.nodes()
            for booking, spots in board.on_node[node].items()
            if booking.state == "draft" and booking not in cancelled
            for spot in spots
        ]
        for spot in (
            *held,
            *(spot for each in cancelled for spot in each.spots),
            *(each[1] for each in in_the_way),
        ):
            board.ledger.give(spot)
        for spot in victim.spots:
            board.ledger.take(spot)
        in_the_way.sort(key=lambda each: (each[0] is claimant, each[0].sequence))

        def has_moved(booking: Booking, spot: Spot) -> bool:
            if new := self._replace(booking, spot):
                moves.setdefault(booking, []).append((spot, new))
            return new is not None

        for booking, spot in in_the_way:
            if booking in self.victims_of and not has_moved(booking, spot):
                return booking
        for spot in held:
            board.ledger.take(spot)
        homeless = dict.fromkeys(
            booking
            for booking, spot in in_the_way
            if booking not in self.victims_of and not has_moved(booking, spot)
        )
        for booking in homeless:
            kept = [spot for spot in booking.spots if spot.node not in victim.nodes()]
            for spot in kept + [new for _, new in moves.get(booking, ())]:
                board.ledger.give(spot)
            cancelled.append(booking)
        return None

    def _replace(self, booking: Booking, spot: Spot) -> Spot | None:
        ledger, sites, terms = self._board.ledger, self._board.sites, booking.job.terms
        if spot.node.room.holds(spot.take):
            ledger.take(spot)
            return spot
        scope = sites.scopes(terms)[booking.account.group]
        mask = next(domain for domain in sites.domains(terms, scope.mask) if domain & spot.node.bit)
        new = self._placer.place_one(terms.request, mask, scope.avoided)
        if new is not None and new.take.charge > spot.take.charge:
            ledger.give(new)
            return None
        return new


def _charge_under(limit: Limit, booking: Booking) -> int:
    return booking.charge if limit in booking.account.limits else 0
