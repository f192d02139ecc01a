"""Sets of nodes as integers, one bit a node, so that no job ever loops over nodes."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, TypeVar

from reconciler.model.selectors import Requirement, Selector
from reconciler.model.taints import Taint, Toleration, untolerated

K = TypeVar("K", bound=Hashable)


def lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def members(mask: int) -> Iterator[int]:
    digits = bin(mask)[:1:-1]
    at = digits.find("1")
    while at >= 0:
        yield at
        at = digits.find("1", at + 1)


def with_bit(mask: int, bit: int, present: bool) -> int:
    return mask | bit if present else mask & ~bit


class Partition(dict[K, int], Generic[K]):
    """For each value, the nodes that have it."""

    def move(self, bit: int, old: K | None, new: K | None) -> None:
        if old is not None:
            if rest := self[old] & ~bit:
                self[old] = rest
            else:
                del self[old]
        if new is not None:
            self[new] = self.get(new, 0) | bit


class LabelIndex:
    def __init__(self, size: int) -> None:
        self._everything = (1 << size) - 1
        self._values: dict[str, Partition[str]] = {}
        self._matching: dict[str, dict[Requirement, int]] = {}
        self._taints: Partition[Taint] = Partition()

    def relabel(self, bit: int, old: Mapping[str, str], new: Mapping[str, str]) -> None:
        for key in old.keys() | new.keys():
            if old.get(key) != new.get(key):
                self._values.setdefault(key, Partition()).move(bit, old.get(key), new.get(key))
                self._matching.pop(key, None)

    def retaint(self, bit: int, old: tuple[Taint, ...], new: tuple[Taint, ...]) -> None:
        for taint in set(old):
            self._taints.move(bit, taint, None)
        for taint in new:
            self._taints.move(bit, None, taint)

    def values(self, key: str) -> Mapping[str, int]:
        return self._values.get(key, {})

    def matching(self, requirement: Requirement) -> int:
        known = self._matching.setdefault(requirement.key, {})
        if requirement not in known:
            labelled = accepted = 0
            for value, mask in self.values(requirement.key).items():
                labelled |= mask
                if requirement.accepts(value):
                    accepted |= mask
            known[requirement] = accepted | (self._everything & ~labelled if requirement.accepts(None) else 0)
        return known[requirement]

    def selected(self, selector: Selector) -> int:
        mask = self._everything
        for requirement in selector:
            mask &= self.matching(requirement)
        return mask

    def repelling(self, tolerations: tuple[Toleration, ...]) -> dict[Taint, int]:
        """Each taint that isn't tolerated, with its nodes."""
        return {taint: self._taints[taint] for taint in untolerated(self._taints, tolerations)}
