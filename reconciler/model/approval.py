"""The stops and cordons that somebody agreed to when they applied a plan."""

from reconciler.model.value import Value


class Approval(Value, frozen=True):
    stops: frozenset[str]  # jobs
    cordons: frozenset[str]  # nodes

    def covers(self, needed: "Approval") -> bool:
        return needed.stops <= self.stops and needed.cordons <= self.cordons
