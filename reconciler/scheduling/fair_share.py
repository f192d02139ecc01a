"""Each project's fair share of a quota group, worked out as if GPUs could be divided freely.

Each department divides what it gets among its children in two steps: by quota, up to their quotas, and then what
is left by weight. No child gets more than it can use. Either step raises all the children that want more to one
common standing, as water fills a basin. That level is kept up to date, so a change costs little however many
projects there are.
"""

from bisect import bisect_left
from collections import defaultdict
from fractions import Fraction
from math import inf

from reconciler.scheduling.accounts import Account
from reconciler.scheduling.by_standing import ByStanding

Amount = int | Fraction


class _Basin:
    """Divides an amount by weight, giving no account more than it wants."""

    def __init__(self) -> None:
        self._claims: dict[Account, tuple[float, int, int, str]] = {}
        self._in_order: list[tuple[float, int, int, str]] = []  # by the level at which each is satisfied
        self._satisfied = 0  # the first so many
        self._given = 0  # to those
        self._weights = 0  # of the others
        self.wanted = 0

    def set(self, account: Account, weight: int, wanted: int) -> None:
        old = self._claims.get(account)
        if old[1:3] == (wanted, weight) if old else not wanted:
            return
        if old:
            del self._claims[account]
            at = bisect_left(self._in_order, old)
            del self._in_order[at]
            self._count(old, at < self._satisfied, -1)
        if weight and wanted:
            claim = self._claims[account] = wanted / weight, wanted, weight, account.key
            at = bisect_left(self._in_order, claim)
            self._in_order.insert(at, claim)
            self._count(claim, at < self._satisfied, 1)

    def _count(self, claim: tuple[float, int, int, str], satisfied: bool, sign: int) -> None:
        self.wanted += sign * claim[1]
        if satisfied:
            self._satisfied += sign
            self._given += sign * claim[1]
        else:
            self._weights += sign * claim[2]

    def level(self, amount: Amount) -> tuple[Amount, int]:
        """What is left for the accounts that aren't satisfied, and the sum of their weights."""
        while self._satisfied and not self._is_satisfied(self._satisfied - 1, amount):
            self._move(self._in_order[self._satisfied - 1], -1)
        while self._weights and self._is_satisfied(self._satisfied, amount):
            self._move(self._in_order[self._satisfied], 1)
        return amount - self._given, self._weights

    def _is_satisfied(self, at: int, amount: Amount) -> bool:
        _, wanted, weight, _ = self._in_order[at]
        return wanted * self._weights <= (amount - self._given) * weight

    def _move(self, claim: tuple[float, int, int, str], sign: int) -> None:
        self._count(claim, False, -sign)
        self._count(claim, True, sign)

    def part(self, account: Account, amount: Amount) -> Amount:
        _, wanted, weight, _ = self._claims.get(account, (0, 0, 0, ""))
        left, weights = self.level(amount)
        return wanted if wanted * weights <= left * weight else Fraction(left * weight, weights)


class FairShares:
    """Each account's fair share, kept up to date as its use and its demand change."""

    def __init__(self) -> None:
        self.gpus: dict[Account, int] = {}  # in service, by the root of each group
        self._basins: defaultdict[Account, tuple[_Basin, _Basin]] = defaultdict(lambda: (_Basin(), _Basin()))
        self._wanting: defaultdict[Account, ByStanding] = defaultdict(ByStanding)  # projects, by parent
        self._levels: dict[Account, float] = {}  # by parent, as of `_below_share`
        self._below_share: set[Account] = set()
        self._is_stale = False
        self.rejudged: set[Account] = set()  # may have joined or left those; whoever records them clears this

    def set_gpus(self, gpus: dict[Account, int]) -> None:
        self.gpus, self._is_stale = gpus, True

    def update(self, leaf: Account, waiting: int) -> None:
        """`waiting` is what its pending jobs ask for."""
        wanted, self._is_stale = leaf.used + waiting, True
        for account in reversed(leaf.path):
            assert account.parent
            for limit in account.own_limits:
                wanted = min(wanted, max(limit.most - limit.used + account.used, 0))
            by_quota, by_weight = self._basins[account.parent]
            by_quota.set(account, account.quota, min(wanted, account.quota))
            by_weight.set(account, account.weight, max(wanted - account.quota, 0))
            if account is leaf:
                wants_more = leaf.used < (wanted if leaf.weight else min(wanted, leaf.quota))
                self._wanting[account.parent].changes[leaf] = leaf.standing(leaf.used) if wants_more else None
            wanted = by_quota.wanted + by_weight.wanted

    def of(self, account: Account) -> Amount:
        if account.parent is None:
            return self.gpus[account]
        amount, (by_quota, by_weight) = self.of(account.parent), self._basins[account.parent]
        return by_quota.part(account, amount) + by_weight.part(account, max(amount - by_quota.wanted, 0))

    def below_share(self) -> set[Account]:
        """The projects that use less than their fair share."""
        for parent, wanting in self._wanting.items() if self._is_stale else ():
            level, changed = self._level(parent), list(wanting.changes)
            changed += wanting.between(self._levels.get(parent, -inf), level)
            self._levels[parent] = level
            for each in changed:
                (self._below_share.add if wanting.is_below(each, level) else self._below_share.discard)(each)
            self.rejudged.update(changed)
        self._is_stale = False
        return self._below_share

    def _level(self, parent: Account) -> float:
        """The standing that each of its children has at its fair share, unless it wants less."""
        amount, (by_quota, by_weight) = self.of(parent), self._basins[parent]
        if amount < by_quota.wanted:
            left, quotas = by_quota.level(amount)
            return float((left - quotas) / quotas)
        left, weights = by_weight.level(amount - by_quota.wanted)
        return float(left / weights) if weights else inf
