"""Which hooks a node's reset runs.

A reset undoes the old policy, runs any maintenance, and then sets up and verifies the new policy. One that fails may
leave a policy half set up, which the record lists in `dirty` and the next reset undoes first. A failed node must
always have a way out through the repo: revert the change, or fix the hook. So after a revert the undo hooks may fail,
and recorded hooks are replaced by the repo's where those are for the same policy.
"""

from msgspec.structs import replace

from reconciler.model.desired import DesiredState
from reconciler.model.policy import Policy, same_hook
from reconciler.model.records import NodeRecord, ResetOrder, Undo
from reconciler.planning.jobs.placeholders import with_recorded_hooks
from reconciler.planning.nodes.goals import Goal


def reset_order(record: NodeRecord, goal: Goal, serial: int) -> ResetOrder:
    """The last policy that was set up in full is undone last."""
    target, maintenance = goal.policy, goal.maintenance_due(record)
    # Where a policy is about to be set up again, its undo may fail: its set-up and verify hooks decide.
    is_revert = record.dirty is not None and record.policy.same_setup(target) and maintenance is None
    half_done = [each for each in record.dirty or () if not each.same_setup(record.policy)]
    undo = [Undo(each, not is_revert and each.schedule != target.schedule) for each in half_done]
    return ResetOrder(serial, (*undo, Undo(record.policy, not is_revert)), target, maintenance)


def with_current_hooks(policy: Policy, record: NodeRecord, goal: Goal, desired: DesiredState) -> Policy:
    """A recorded policy, with the hooks that git now has for it, placeholders aside."""
    return with_recorded_hooks(_as_in_git(policy, record, goal, desired), policy)


def _as_in_git(policy: Policy, record: NodeRecord, goal: Goal, desired: DesiredState) -> Policy:
    if goal.pool and policy.same_setup(goal.policy) and not goal.needs_transition(record):
        return goal.policy
    current = desired.policies.get(policy.name)
    if current is None:
        return policy
    if policy.same_setup(current):
        return current
    # The policy of that name now sets up something else, so its reset hook may not undo this one.
    # Take it only as a fix, after the recorded hook has failed.
    if record.failure and record.order and record.failure.stage == "reset" and not record.is_retrying:
        tried = record.order.target
        is_fixed = not same_hook(tried.reset, current.reset) if tried.name == current.name else False
        if is_fixed or (tried.name != current.name and current.schedule == policy.schedule):
            return replace(policy, reset=current.reset, hook_timeout=current.hook_timeout)
    return policy


def retry_would_differ(record: NodeRecord, goal: Goal) -> bool:
    """Whether another try of a failed reset would run something else."""
    assert record.order and record.failure
    tried, fresh = record.order, reset_order(record, goal, 0)
    # After a later stage the next order also undoes the half-done set-up, which is not a change worth a retry.
    compared = slice(None) if record.failure.stage == "reset" else slice(-1, None)
    undone, to_undo = ([each.policy for each in order.undo[compared]] for order in (tried, fresh))
    return (tried.target, tried.maintenance, undone) != (fresh.target, fresh.maintenance, to_undo)
