"""The stops, cordons and evictions that somebody agreed to when they applied a plan."""

from reconciler.model.value import Value


class Approval(Value, frozen=True):
    stops: frozenset[str]  # jobs
    cordons: frozenset[str]  # nodes
    evictions: frozenset[str] = frozenset()  # the owners of other people's Pods; a Pod that has none, itself
    unattended: frozenset[str] = frozenset()  # nodes that `serve` drains in their window, whatever runs there

    def covers(self, needed: "Approval") -> bool:
        return not self.lacks(needed)

    def lacks(self, needed: "Approval") -> list[str]:
        """In words, such as `stop team-a/train`."""
        return [
            *(f"stop {each}" for each in sorted(needed.stops - self.stops)),
            *(f"cordon {each}" for each in sorted(needed.cordons - self.cordons)),
            *(f"evict {each}" for each in sorted(needed.evictions - self.evictions)),
        ]

    def extended(self, more: "Approval") -> "Approval":
        return Approval(self.stops | more.stops, self.cordons | more.cordons, self.evictions | more.evictions)
