"""What the caller of a step decides, as opposed to the repo."""

from typing import NamedTuple

from reconciler.model.approval import Approval


class Options(NamedTuple):
    retry_up_to: int = 0  # failed resets ordered at or before this serial are tried again
    approval: Approval | None = None  # None: any job may be stopped, and any node cordoned
    no_hold_for: frozenset[str] = frozenset()  # jobs that are given up unless they start now

    def may_stop(self, job_id: str) -> bool:
        return self.approval is None or job_id in self.approval.stops

    def may_cordon(self, node: str) -> bool:
        return self.approval is None or node in self.approval.cordons
