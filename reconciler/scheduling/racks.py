"""Which racks are in use, so that jobs can fill those first and leave empty racks for gangs.

A rack is the nodes that share a value of a label. Nothing says which labels gangs will name in `sameLabel`, so
every label that groups nodes is followed, and one that is called `rack` is taken to be needed.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence


class Racks:
    def __init__(self, labels: Sequence[Mapping[str, str]]) -> None:
        """`labels` has each node's, in the order of the nodes."""
        nodes: defaultdict[str, defaultdict[str, int]] = defaultdict(lambda: defaultdict(int))
        for at, pairs in enumerate(labels):
            for key, value in pairs.items():
                nodes[key][value] |= 1 << at
        grouping = (key for key, values in nodes.items() if 1 < len(values) < len(labels))
        self._labels = labels
        self._nodes = {key: nodes[key] for key in sorted(grouping, key=lambda key: (-len(nodes[key]), key))}
        self._busy = 0
        # By label, smallest racks first: the nodes of those in use.
        self.in_use = dict.fromkeys(self._nodes, 0)
        # The jobs that have each `sameLabel`.
        self.named = Counter(key for key in self._nodes if key.rpartition("/")[2] == "rack")

    def toggle(self, index: int) -> None:
        """Call when a node gets its first job, or loses its last."""
        self._busy ^= 1 << index
        for key, racks in self._nodes.items():
            if (value := self._labels[index].get(key)) is not None:
                rack = racks[value]
                self.in_use[key] = self.in_use[key] | rack if rack & self._busy else self.in_use[key] & ~rack
