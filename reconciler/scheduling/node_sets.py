"""Sets of nodes as integers, one bit a node, so that no job ever loops over nodes."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, TypeVar

from reconciler.model.selectors import Requirement, Selector
from reconciler.model.taints import Taint, Toleration, untolerated

K = TypeVar("K", bound=Hashable)


def lowest(mask: int) -> int:
    """The index of the first node of a set that isn't empty."""
    return (mask ^ (mask - 1)).bit_length() - 1


def members(mask: int) -> Iterator[int]:
    if mask.bit_count() <= 8:  # quicker than writing out every digit
        while mask:
            rest = mask & (mask - 1)
            yield (mask ^ rest).bit_length() - 1
            mask = rest
        return
    digits = bin(mask)[:1:-1]
    at = digits.find("1")
    while at >= 0:
        yield at
        at = digits.find("1", at + 1)


def with_bit(mask: int, bit: int, present: bool) -> int:
    return mask | bit if present else mask ^ (mask & bit)


class Partition(dict[K, int], Generic[K]):
    """For each value, the nodes that have it."""

    def move(self, bit: int, old: K | None, new: K | None) -> None:
        if old is not None:
            if rest := with_bit(self[old], bit, False):
                self[old] = rest
            else:
                del self[old]
        if new is not None:
            self[new] = self.get(new, 0) | bit


class LabelIndex:
    """Finds the nodes that match a selector or have a taint, as masks. A label key is indexed on first use."""

    def __init__(self, size: int) -> None:
        self._everything = (1 << size) - 1
        self._labels: list[Mapping[str, str]] = [{}] * size
        self._values: dict[str, Partition[str]] = {}
        self._matching: dict[str, dict[Requirement, int]] = {}
        self._taints: Partition[Taint] = Partition()

    def relabel(self, index: int, new: Mapping[str, str]) -> None:
        old, self._labels[index] = self._labels[index], new
        for key, values in self._values.items():
            if old.get(key) != new.get(key):
                values.move(1 << index, old.get(key), new.get(key))
                self._matching.pop(key, None)

    def retaint(self, bit: int, old: tuple[Taint, ...], new: tuple[Taint, ...]) -> None:
        for taint in set(old):
            self._taints.move(bit, taint, None)
        for taint in new:
            self._taints.move(bit, None, taint)

    def values(self, key: str) -> Mapping[str, int]:
        if (values := self._values.get(key)) is None:
            values = self._values[key] = Partition()
            for index, labels in enumerate(self._labels):
                if (value := labels.get(key)) is not None:
                    values[value] = values.get(value, 0) | 1 << index
        return values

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
