"""`reconciler cordon`: closes a node to new jobs when that can't wait for a pull request."""

from difflib import get_close_matches

from reconciler.model import events as e
from reconciler.model.errors import ReconcilerError
from reconciler.model.observed import Observed


def set_cordon(observed: Observed, node: str, on: bool) -> list[e.Event]:
    """The events to commit: none if the node is already in that state."""
    is_on = node in observed.records.counters.operator_cordons
    if node not in observed.nodes and not is_on:
        close = get_close_matches(node, observed.nodes, n=1)
        hint = f"Did you mean {close[0]}?" if close else "`reconciler nodes` lists them."
        raise ReconcilerError(f"there is no node {node!r}", hint)
    if on == is_on:
        return []
    return [e.OperatorCordoned(node) if on else e.OperatorUncordoned(node)]
