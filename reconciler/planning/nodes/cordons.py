"""An administrator's cordon, for what can't wait for a pull request."""

from difflib import get_close_matches

from reconciler.model import events as e
from reconciler.model.errors import ReconcilerError
from reconciler.model.observed import Observed


def set_cordon(observed: Observed, node: str, on: bool) -> list[e.Event]:
    """What to commit; nothing where it is already so."""
    is_on = node in observed.records.counters.operator_cordons
    if node not in observed.nodes and not is_on:
        close = get_close_matches(node, observed.nodes, n=1)
        hint = f"Did you mean {close[0]}?" if close else "`reconciler nodes` lists them."
        raise ReconcilerError(f"there is no node {node!r}", hint)
    if on == is_on:
        return []
    return [e.OperatorCordoned(node) if on else e.OperatorUncordoned(node)]
