"""What the repo wants of one node, and whether getting there takes a transition."""

from msgspec import Struct

from reconciler.model import mig
from reconciler.model.desired import DesiredState, NodeSettings, Pool
from reconciler.model.gpu_models import former_model
from reconciler.model.membership import NO_SETTINGS, Membership, managed_labels, managed_taints, policy_labels
from reconciler.model.node_reports import NodeReport
from reconciler.model.policy import NO_POLICY, Maintenance, Policy
from reconciler.model.records import NodeRecord
from reconciler.model.taints import Taint
from reconciler.planning.jobs.placeholders import is_placeholder, placeholder_hooks

_NO_RECORD = NodeRecord()


class Goal(Struct, frozen=True):
    """The pool, labels, taints and settings that a node should have."""

    pool: Pool | None  # None: it is in no pool, or is leaving its last
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    settings: NodeSettings = NO_SETTINGS
    problem: str = ""  # why the node has to be left as it is
    operator_cordon: bool = False
    foreign_cordon: bool = False
    window_opens: float = 0.0  # while the window that it keeps to is closed

    @property
    def is_active(self) -> bool:
        """False where the repo or an administrator has taken it out of service."""
        return self.settings.state == "active" and not self.operator_cordon and not self.foreign_cordon

    @property
    def policy(self) -> Policy:
        return self.pool.policy if self.pool else NO_POLICY

    def maintenance_due(self, record: NodeRecord) -> Maintenance | None:
        maintenance = self.pool.maintenance if self.pool else None
        return maintenance if maintenance and maintenance.id != record.maintenance_id else None

    def needs_transition(self, record: NodeRecord) -> bool:
        if self.problem:
            return False
        if self.pool is None:
            return bool(record.pool) or record.dirty is not None or record.policy != NO_POLICY
        return (
            record.dirty is not None
            or not record.policy.same_setup(self.policy)
            or self.maintenance_due(record) is not None
        )

    def waits_for_window(self, record: NodeRecord) -> bool:
        """A transition that has begun is finished, and a node that is to be drained anyway has nothing to lose."""
        if not self.window_opens or record.phase != "steady" or self.settings.state == "drained":
            return False
        return self.needs_transition(record)

    def is_only_released(self, record: NodeRecord) -> bool:
        """Whether the node leaves its last pool with nothing to undo, and so needs no reset."""
        is_leaving = self.pool is None and not self.problem
        return is_leaving and record.policy.leaves_nothing_to_undo and record.dirty is None

    def is_met(self, record: NodeRecord) -> bool:
        """Whether the node is in service, and recorded just as the repo wants it."""
        if (pool := self.pool) is None or record.cordoned or self.settings.state != "active":
            return False
        wanted = "steady", None, pool.name, pool.quota_group, pool.rollout, pool.policy
        return (
            (record.phase, record.dirty, record.pool, record.group, record.rollout, record.policy) == wanted
            and (record.labels, record.taints) == (self.labels, self.taints)
            and self.maintenance_due(record) is None
        )

    def cause(self, record: NodeRecord) -> str:
        """Why it needs a transition."""
        old, new = record.policy.schedule, self.policy.schedule
        if self.pool is None:
            return f"leaves the pool {record.pool}" if record.pool else "is in no pool"
        if old != new:
            return f"{old} to {new}"
        if maintenance := self.maintenance_due(record):
            return f"maintenance {maintenance.id}"
        return f"new settings for {new}"


class GoalFinder:
    """Works out each node's goal in one revision. A pool's nodes share one, unless a Node document names them."""

    def __init__(self, desired: DesiredState) -> None:
        self._desired = desired
        self._membership = Membership(desired.pools.values())
        self._shared: dict[str, Goal] = {}  # by pool

    def of(self, name: str, report: NodeReport, record: NodeRecord | None) -> Goal:
        desired, membership = self._desired, self._membership
        own_labels = report.own_labels() if membership.goes_by_labels else None
        pools = [] if report.retired else membership.pools_of(name, own_labels)
        settings = desired.nodes.get(name, NO_SETTINGS)
        if (
            own_labels
            and record
            and record.pool not in pools
            and (problem := _renamed_model(membership, name, report, record))
        ):
            return Goal(None, settings=settings, problem=problem)
        if not pools:
            return Goal(None, policy_labels(desired.cluster, NO_POLICY))
        if len(pools) > 1:
            problem = f"it matches the pools {' and '.join(pools)}; make it match one"
            return Goal(None, settings=settings, problem=problem)
        pool, is_plain = desired.pools[pools[0]], settings is NO_SETTINGS and not report.cordoned
        if (goal := self._shared.get(pool.name) if is_plain else None) is None:
            labels, taints = managed_labels(desired, pool, name), managed_taints(desired, pool, name)
            goal = Goal(pool, labels, taints, settings, foreign_cordon=report.cordoned)
            if is_plain:
                self._shared[pool.name] = goal
        if problem := _policy_problem(desired, pool, report, record) or _placeholder_problem(goal, record):
            return Goal(None, settings=settings, problem=problem)
        return goal


def found_schedule(desired: DesiredState, report: NodeReport) -> str:
    """The policy that a node's own label claims."""
    key = desired.cluster.schedule_label
    return report.carried_labels.get(key) or report.labels.get(key) or "default"


def _renamed_model(membership: Membership, name: str, report: NodeReport, record: NodeRecord) -> str:
    """A node isn't drained out of its pool only because an upgrade has given its card a label of its own."""
    if report.retired or not report.hardware.gpus or "gpu-model" in report.labels:
        return ""
    labels, former = report.own_labels(), former_model(report.hardware.gpus[0].model)
    if record.pool not in membership.pools_of(name, labels | {"gpu-model": former}):
        return ""
    if membership.pools_of(name, labels) != membership.pools_of(name, labels | {"gpu-model": "another"}):
        return ""  # a pool names the new label
    return (
        f"its gpu-model is now {labels['gpu-model']}, and the pool {record.pool} selects it as {former}; "
        "select the new label, in that pool or another"
    )


def _placeholder_problem(goal: Goal, record: NodeRecord | None) -> str:
    """Adopting a node records its policy's hooks, and a transition runs them."""
    hooks = placeholder_hooks(goal.policy)
    if hooks and (record is None or goal.needs_transition(record)):
        return f"the {hooks[0]} hook of the policy {goal.policy.name} is a placeholder; fill it in"
    maintenance = goal.maintenance_due(record or _NO_RECORD)
    if maintenance and is_placeholder(maintenance.run):
        return f"the command of the maintenance {maintenance.id} is a placeholder; fill it in"
    return ""


def _policy_problem(desired: DesiredState, pool: Pool, report: NodeReport, record: NodeRecord | None) -> str:
    if record is None:
        found = found_schedule(desired, report)
        if found != "default" and not pool.policy.name:
            label = f"{desired.cluster.schedule_label}={found}"
            return f"it is labelled {label}, which we didn't set; give the pool {pool.name} a gpuPolicy"
    elif (record.policy.schedule == "mig") != (pool.policy.schedule == "mig"):
        if record.pool == pool.name:
            return f"the pool {pool.name} can't change to or from mig; delete it and declare another"
        if record.policy.schedule == "mig" and record.pool in desired.pools:
            return f"it stays in the mig pool {record.pool} for as long as that pool exists"
    profiles = pool.policy.mig_profiles
    return mig.layout_problem(report.hardware.gpus, profiles) if profiles else ""
