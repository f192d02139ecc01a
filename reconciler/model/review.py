"""A plan with its context for a reviewer: the revision, what it was planned against, and what changed in the repo."""

from typing import Literal

from reconciler.model.desired import Revision
from reconciler.model.plan import MovedStart, Plan
from reconciler.model.value import Value

MASS_REMOVAL_TRAILER = "Reconciler-Allow: mass-removal"


class FieldChange(Value, frozen=True):
    field: str
    before: str  # empty where there was none, or where the value isn't shown
    after: str


class RepoChange(Value, frozen=True):
    """One thing in the repo that differs from the base."""

    kind: Literal["cluster", "pool", "node", "project", "reservation", "job"]
    name: str
    change: Literal["added", "removed", "changed"]
    fields: tuple[FieldChange, ...]
    disruption: str  # what it does to whatever is running; empty for nothing


class Review(Value, frozen=True):
    plan: Plan
    revision: Revision
    content_hash: str
    source: Literal["live", "snapshot", "offline"]
    base: str = ""  # the commit whose plan is taken to be applied already
    changes: tuple[RepoChange, ...] = ()  # from the base
    stranded: tuple[str, ...] = ()  # for each job that could run before and now can run nowhere, why
    mass_removal: str = ""  # the count and the threshold, where the guard applies and no trailer lifts it
    has_nodes: bool = True  # False: an offline plan with no SimulatedNode, so only the changes are known
    pools: dict[str, str] = {}  # by node, the pool that it is in or is bound for
    time_zone: str = "UTC"
    moved_starts: tuple[MovedStart, ...] = ()  # by the change from the base; the largest moves first
    windows_of_base: tuple[str, ...] = ()  # the pools whose coming window is just as it is without the change
    changes_sharing: bool = False  # quotas, pools or fair-share settings differ from the base's
    cuts_of_base: tuple[str, ...] = ()  # the reservations that cut into quotas just so without the change
