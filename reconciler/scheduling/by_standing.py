"""Accounts in the order of their standings, so that those above or below some standing are found without a scan."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from reconciler.scheduling.accounts import Account

_Key = tuple[float, str]  # a standing, and the account's key
_standing = itemgetter(0)


class ByStanding(Struct):
    """A standing often changes many times before anybody looks, so changes are sorted in only then."""

    changes: "dict[Account, float | None]" = {}  # write to this; None takes the account out
    _key_of: "dict[Account, _Key]" = {}
    _keys: list[_Key] = []
    _accounts: "list[Account]" = []

    def above(self, standing: float) -> "list[Account]":
        self._sort_in()
        return self._accounts[bisect_right(self._keys, standing, key=_standing) :]

    def between(self, one: float, other: float) -> "list[Account]":
        """From the lower of these standings, up to but not including the higher."""
        self._sort_in()
        first, end = sorted(bisect_left(self._keys, each, key=_standing) for each in (one, other))
        return self._accounts[first:end]

    def is_below(self, account: "Account", standing: float) -> bool:
        self._sort_in()
        return account in self._key_of and self._key_of[account][0] < standing

    def highest_first(self) -> "Iterator[tuple[float, Account]]":
        self._sort_in()
        return zip(map(_standing, reversed(self._keys)), reversed(self._accounts), strict=True)

    def _sort_in(self) -> None:
        while self.changes:
            account, standing = self.changes.popitem()
            if old := self._key_of.pop(account, None):
                at = bisect_left(self._keys, old)
                del self._keys[at], self._accounts[at]
            if standing is not None:
                key = self._key_of[account] = standing, account.key
                self._keys.insert(at := bisect_left(self._keys, key), key)
                self._accounts.insert(at, account)
