"""Checks that the cluster allows the privileged Pods that hooks need, before a node is drained for them."""

from reconciler.agent.reset_sequence import ResetStep
from reconciler.backends.kubernetes import pod_specs
from reconciler.backends.kubernetes.annotations import VERSION, PodAnnotation
from reconciler.backends.kubernetes.api import ApiError, KubeApi
from reconciler.backends.kubernetes.resets import hook_steps
from reconciler.model.desired import DesiredState, PodSettings
from reconciler.model.errors import ReconcilerError
from reconciler.model.names import first_few, natural_key
from reconciler.model.observed import Observed
from reconciler.model.policy import MODE_TAKEN, NO_POLICY, Policy
from reconciler.model.records import NodeRecord
from reconciler.planning.nodes.goals import GoalFinder, found_schedule
from reconciler.planning.nodes.resets import reset_order


def refuse_forbidden_hooks(
    api: KubeApi, desired: DesiredState, last: DesiredState | None, observed: Observed
) -> None:
    """Only where this revision adds hooks or health checks, so that a revert or an unrelated change gets through."""
    nodes = _due_for_hooks(desired, observed)
    if nodes and last:
        nodes -= _due_for_hooks(last, observed)
    pools = _with_checks(desired) - _with_checks(last)
    if (nodes or pools) and (reason := _why_forbidden(api, desired)):
        what = "the transition" if nodes else "each health check"
        raise ReconcilerError(
            f"{what} of {first_few(sorted(nodes or pools, key=natural_key))} needs a privileged Pod,"
            f" which the cluster forbids: {reason}",
            f"Allow privileged Pods in the namespace {api.namespace}, as deploy/kubernetes/namespace.yaml does,"
            " and on the API server (--allow-privileged). No node or job was changed.",
        )


def _with_checks(desired: DesiredState | None) -> set[str]:
    return {name for name, pool in desired.pools.items() if pool.health_checks} if desired else set()


def _due_for_hooks(desired: DesiredState, observed: Observed) -> set[str]:
    goals, found = GoalFinder(desired), set()
    for name, report in observed.nodes.items():
        record = observed.records.nodes.get(name)
        goal = goals.of(name, report, record)
        if record is None:
            label = found_schedule(desired, report)
            if goal.pool is None or label == goal.policy.schedule:
                continue
            record = NodeRecord(policy=Policy(schedule=label) if label in MODE_TAKEN else NO_POLICY)
        is_due = record.phase == "steady" and goal.needs_transition(record)
        if is_due and hook_steps(reset_order(record, goal, 0)):
            found.add(name)
    return found


def _why_forbidden(api: KubeApi, desired: DesiredState) -> str:
    """By a dry run. Any other refusal, such as a full quota, may have passed by the time that a hook is due."""
    image = pod_specs.hook_image(desired.cluster)
    step = ResetStep("maintenance", NO_POLICY, ("true",))
    pod = pod_specs.hook_pod("hook-trial", api.namespace, PodAnnotation(VERSION), step, image, PodSettings())
    try:
        api.send("POST", api.path("pods"), pod, {"dryRun": "All"})
    except ApiError as error:
        return error.reason if "privileged" in error.reason.lower() else ""
    return ""
