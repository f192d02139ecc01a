"""Questions on the terminal."""

import sys

from reconciler.model.approval import Approval
from reconciler.model.errors import ReconcilerError
from reconciler.model.names import first_few


def ask_for_more(approved: Approval, needed: Approval) -> Approval:
    more = [f"stop {each}" for each in sorted(needed.stops - approved.stops)]
    more += [f"cordon {each}" for each in sorted(needed.cordons - approved.cordons)]
    if more and not sys.stdin.isatty():
        raise ReconcilerError(
            f"the cluster has changed, and more is needed than was approved: {first_few(more, 6)}",
            "Make a new plan, and apply that.",
        )
    if more:
        confirm(f"More is needed than was approved: {first_few(more, 6)}. Go on?", "apply")
    return Approval(approved.stops | needed.stops, approved.cordons | needed.cordons)


def confirm(question: str, command: str) -> None:
    if not sys.stdin.isatty():
        raise ReconcilerError(
            f"`{command}` asks first, and there is no terminal to ask on", "Pass --yes to go ahead."
        )
    sys.stderr.write(f"{question} [y/N] ")
    sys.stderr.flush()
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ReconcilerError("not approved, so nothing more was done")
