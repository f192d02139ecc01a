"""Groups a plan's actions for a reader. The text and the Markdown of a plan are both made from this."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from reconciler.model.jobs import project_of
from reconciler.model.names import counted, first_few, natural_key
from reconciler.model.plan import (
    Blocked,
    ComingWindow,
    Cordon,
    Drain,
    Evict,
    Pending,
    Relabel,
    Rerun,
    Reset,
    Start,
    StartEstimate,
    Stop,
    Uncordon,
)
from reconciler.model.records import where
from reconciler.model.review import RepoChange, Review
from reconciler.render.text import grouped

_REASONS = {
    "removed": "removed from the repo",
    "changed": "changed",
    "suspended": "suspended",
    "timeout": "timed out",
    "drain": "drain",
    "taint": "a NoExecute taint",
    "lost": "lost",
    "failed": "a replica failed",
    "cancelled": "cancelled",
    "folder": "its working folder can't be moved",
}


OFFLINE_NOTICE = (
    "This plan is offline: it doesn't know what has finished or what is running on the real cluster,"
    " so it can't say which finished jobs would run again."
)


class NodeGroup(NamedTuple):
    """Nodes of one pool to which the same happens."""

    pool: str
    nodes: list[str]
    steps: list[str]
    cause: str
    details: list[str]
    is_new: bool
    is_drained: bool


class PlanSummary:
    """A plan's stops, starts by project, nodes by what happens to them, and waiting jobs by reason."""

    def __init__(self, review: Review) -> None:
        actions = review.plan.actions
        self.stops = [each for each in actions if isinstance(each, Stop)]
        # A job may be stopped more than once in a rollout; only the first loses work.
        self.first_stops = sorted(
            {each.job: each for each in reversed(self.stops)}.values(),
            key=lambda each: (-each.gpu_hours, natural_key(each.job)),
        )
        # However long the list is cut short, everyone whose job stops is named.
        self.stops_by_owner = Counter(each.owner for each in self.first_stops if each.owner).most_common()
        self.evictions = list(
            {(each.node, each.pod): each for each in actions if isinstance(each, Evict)}.values()
        )
        last = {each.job: each for each in actions if isinstance(each, (Start, Stop))}
        self.started = {job: each for job, each in last.items() if isinstance(each, Start)}
        in_order = sorted(self.started, key=natural_key)
        self.starts_by_project = grouped((project_of(job), self.started[job]) for job in in_order)
        self._pending = {each.job: each for each in review.plan.pending}
        self.gpu_hours = sum(each.gpu_hours for each in self.stops)
        self.node_groups = _node_groups(review)
        self.drained = [group for group in self.node_groups if group.is_drained and not group.is_new]
        self.nodes_drained = sum(len(group.nodes) for group in self.drained)
        cordoned = {each.node for each in actions if isinstance(each, Cordon)}
        self.windows = [each for each in review.plan.windows if each.pool not in review.windows_of_base]
        self.blocked = not_in_windows(review.plan.blocked, self.windows)
        self.held_drains = [each.node for each in self.blocked if each.node in cordoned]
        self.expected = _expected_starts(review.plan.pending)
        # Between "now" and "unknown" alone, the list would only repeat the starts and stops.
        has_dates = any(
            max(each.before or 0, each.after or 0) > review.plan.at for each in review.moved_starts
        )
        self.moved = review.moved_starts if has_dates else ()
        self.stranded = list(review.stranded)
        self.stranded += (
            f"{stop.job}: {waits.reason}"
            for stop in self.first_stops
            if (waits := self._pending.get(stop.job)) and not waits.placeable
            and not any(f" {stop.job}:" in each for each in review.stranded)
        )  # fmt: skip
        self.total = self._total(review)
        self.target, self.revision = _target(review), _revision(review)

    def why(self, stop: Stop) -> str:
        if stop.reason == "idle":
            return f"its GPUs are idle, and {stop.claimant} needs the room"
        return _REASONS.get(stop.reason) or f"{stop.reason} for {stop.claimant}"

    def fate(self, stop: Stop) -> str:
        if stop.job in self.started:
            return f"restarts on {first_few(list(dict.fromkeys(p.node for p in self.started[stop.job].placements)))}"
        if waits := self._pending.get(stop.job):
            return "waits" if waits.placeable else "can run nowhere"
        return "stays stopped until it is retried" if stop.reason == "idle" else "stays stopped"

    def _total(self, review: Review) -> str:
        plan = review.plan
        if not review.has_nodes:
            kinds = Counter(change.change for change in review.changes)
            return ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()) or "no changes"
        others = sum(len(group.nodes) for group in self.node_groups) - self.nodes_drained
        done = [
            f"{counted(len(self.started), 'job')} to start",
            f"{len(self.first_stops):,} to stop",
            *[f"{counted(len(self.evictions), 'Pod')} of others to evict"] * bool(self.evictions),
            f"{counted(self.nodes_drained, 'node')} to drain",
            f"{others:,} to update",
        ]
        left = [f"{counted(len(plan.reruns), 'finished job')} to run again"] * bool(plan.reruns)
        left += [f"{counted(len(plan.pending), 'job')} waiting"] * bool(plan.pending)
        left += [f"{counted(len(self.moved), 'expected start')} moved"] * bool(self.moved)
        cutting = sum(bool(each.cuts) for each in plan.reservations if each.name not in review.cuts_of_base)
        left += [f"{counted(cutting, 'reservation')} cutting into quotas"] * bool(cutting)
        left += [f"{counted(len(self.blocked), 'node')} blocked"] * bool(self.blocked)
        now = ", ".join(done) if plan.actions else "no changes" + " now" * bool(self.windows)
        return "; ".join(filter(None, (now, self._total_in_windows(), ", ".join(left))))

    def _total_in_windows(self) -> str:
        if not self.windows:
            return ""
        nodes = sum(len(each.nodes) for each in self.windows)
        stops = {job for each in self.windows for job in each.stops}
        when = "in a window" if len(self.windows) == 1 else "in windows"
        return f"{when}, {counted(nodes, 'node')} to drain and {counted(len(stops), 'job')} to stop"


def not_in_windows(nodes: Sequence[Blocked], windows: Sequence[ComingWindow]) -> list[Blocked]:
    listed = {name for each in windows for name in each.nodes}
    return [each for each in nodes if each.node not in listed]


def _expected_starts(jobs: Sequence[Pending]) -> list[tuple[Pending, StartEstimate]]:
    """Those of which anything is known, the soonest first."""
    known = [(each, start) for each in jobs if (start := each.estimated_start) and start.likely is not None]
    return sorted(known, key=lambda each: each[1].likely or 0)


def _node_groups(review: Review) -> list[NodeGroup]:
    by_node = grouped(
        (each.node, each) for each in review.plan.actions if not isinstance(each, (Start, Stop, Evict))
    )
    groups: dict[str, NodeGroup] = {}
    for node in sorted(by_node, key=natural_key):
        group = _describe(by_node[node], review.pools.get(node, ""))
        groups.setdefault(repr(group), group).nodes.append(node)
    return sorted(groups.values(), key=lambda group: natural_key(group.pool))


def _describe(actions: Sequence[Cordon | Drain | Reset | Relabel | Uncordon], pool: str) -> NodeGroup:
    steps, details, cause, is_new = [], [], "", False
    for action in actions:
        steps.append(type(action).__name__.lower())
        if isinstance(action, Cordon):
            cause = action.cause
        elif isinstance(action, Reset):
            cause = cause or f"{action.old} to {action.new}"
        elif isinstance(action, Relabel):
            pool, is_new = action.pool or action.old_pool or pool, is_new or action.old_pool is None
            if action.pool != action.old_pool:
                moved = f"moves from {action.old_pool}" if action.pool else "leaves the pool"
                details.append(moved if action.old_pool else "joins the pool")
            details += [f"+ {key}={value}" for key, value in action.set.items()]
            details += [f"- {key}" for key in action.remove]
            details += [f"+ taint {each}" for each in action.add_taints]
            details += [f"- taint {each}" for each in action.remove_taints]
    return NodeGroup(pool, [], steps, cause, details, is_new, "drain" in steps)


def describe_start(start: Start) -> str:
    return f"on {where(start.placements)}{describe_move(start)}"


def describe_move(start: Start) -> str:
    return f", with its working folder from {first_few(start.folder_from)}" if start.folder_from else ""


def describe_eviction(eviction: Evict) -> tuple[str, str]:
    """Why, and what becomes of the Pod."""
    owner = eviction.owner or "its controller"
    return _REASONS[eviction.reason], f"{owner} replaces it" if eviction.recreated else "nothing recreates it"


def describe_rerun(rerun: Rerun) -> str:
    causes = [f"it was {rerun.was}"] * (rerun.was != rerun.job) + ["it has changed"] * rerun.changed
    return ", and ".join(causes)


def describe_fields(change: RepoChange) -> list[str]:
    texts = []
    for each in change.fields:
        if change.change == "added":
            texts.append(f"{each.field}: {each.after}")
        elif each.before or each.after:
            texts.append(f"{each.field}: {each.before or 'none'} -> {each.after or 'none'}")
        else:
            texts.append(each.field)
    return texts or ["run"] * (change.change == "changed")


def _target(review: Review) -> str:
    target = review.plan.target
    if review.source == "offline":
        return "offline, on the repo's simulated nodes" if review.has_nodes else "offline"
    place = f"{target.backend} back end" + (f", {target.location}" if target.location else "")
    return f"a snapshot of the {place}" if review.source == "snapshot" else place


def _revision(review: Review) -> str:
    commit, edits = review.revision.commit, ", with edits" * review.revision.modified
    text = f"commit {commit[:8]}{edits}" if commit else "the folder"
    return f"{text}, against the base {review.base[:8]}" if review.base else text
