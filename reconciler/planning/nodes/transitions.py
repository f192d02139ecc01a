"""Moves each node toward its goal. A change of GPU policy, or maintenance, takes it through a transition.

    cordon    when the pool's window and its disruption budget allow, so that no new job lands on the node
    drain     because hooks reconfigure the GPUs, which no job may be using
    reset     the hooks undo the old policy and set up the new one
    relabel   only now, so that no label promises what the node doesn't have yet
    uncordon  which gives the budget back for the next node

Any other change needs only the relabel. So does a node that leaves its pool with nothing to undo, once our own jobs are
gone from it. Each step follows from the node's record and report alone, so the planner may be killed after any of them
and carries on from there.
"""

from functools import partial
from heapq import heapify, heappop, heappush

from reconciler.model import events as e
from reconciler.model.names import counted, first_few
from reconciler.model.plan import Blocked, Cordon, Drain, Relabel, Reset, Uncordon
from reconciler.model.policy import MODE_TAKEN, NO_POLICY, Policy
from reconciler.model.records import NodeRecord
from reconciler.model.taints import Taint, merge_taints, untolerated
from reconciler.planning import queries
from reconciler.planning.jobs.stops import stop
from reconciler.planning.nodes.disruption_budget import DrainRank
from reconciler.planning.nodes.drains import (
    continue_drain,
    evict_latecomers,
    is_empty,
    unapproved,
    would_wait,
)
from reconciler.planning.nodes.evictions import cancel_evictions, evict, repelled_by
from reconciler.planning.nodes.goals import found_schedule
from reconciler.planning.nodes.node_info import drifted_labels, foreign_processes, rollout_of
from reconciler.planning.nodes.resets import reset_order, retry_would_differ, with_current_hooks
from reconciler.planning.options import StepOptions
from reconciler.planning.world import World


def reconcile_nodes(world: World, options: StepOptions) -> None:
    """Nodes under way go first, as one that finishes frees the budget that a waiting node needs."""
    world.nodes_with_news |= world.draining  # a drain also depends on the time, and on quotas
    while True:
        while world.nodes_with_news:
            _sweep(world, options)
        if (name := world.budgets.next_turn()) is None:
            break
        _NodeStep(world, name, options).cordon()
        world.budgets.wait(name, None)
    if world.awaiting_window or world.budgets.waiting:
        world.wake_at = min(world.wake_at, world.windows.next_change)


def _sweep(world: World, options: StepOptions) -> None:
    """Visits the nodes with news, by name, but for those that are still at rest.

    A later node that gets news on the way joins in, so that a kept `World` decides as a new one would.
    """
    nodes = world.state.nodes.by_name
    due = (name for name in world.nodes_with_news if name in nodes and not world.is_still_at_rest(name))
    ahead = [(nodes[name].index, name) for name in due]
    heapify(ahead)
    behind: set[str] = set()
    last = ""
    while ahead:
        position, name = heappop(ahead)
        if name == last:
            continue
        last, world.nodes_with_news = name, set()
        _NodeStep(world, name, options).move()
        world.refresh_node(name)
        for other in filter(nodes.__contains__, world.nodes_with_news):
            if (key := nodes[other].index) > position:
                heappush(ahead, (key, other))
            else:
                behind.add(other)
    world.nodes_with_news = behind


class _NodeStep:
    """Takes the next step of one node, or notes in `world.blocked` what it waits for."""

    def __init__(self, world: World, name: str, options: StepOptions) -> None:
        self._world = world
        self._name = name
        self._options = options
        self._report = world.reports[name]
        self._goal = world.goals[name]

    @property
    def _record(self) -> NodeRecord:
        return self._world.records.nodes[self._name]

    def _block(self, reason: str) -> None:
        self._world.blocked[self._name] = Blocked(self._name, reason)

    def move(self) -> None:
        world, name, goal = self._world, self._name, self._goal
        world.blocked.pop(name, None)
        world.await_window(name, 0.0)
        rank = None
        record = world.records.nodes.get(name)
        if world.is_as_wanted(name):
            self._evict_untolerating()
        elif record or self._adopt():
            self._record_reset_result()
            if self._record.phase == "resetting":
                self._await_reset()
            elif goal.problem:
                cancel_evictions(world, name)
                self._block(goal.problem)
            else:
                self._update_record()
                record = self._record
                if goal.window_opens and self._waits_for_window():
                    self._await_window()
                elif goal.is_only_released(record):
                    rank = self._release()
                elif goal.needs_transition(record):
                    rank = self._transition()
                else:
                    self._finish()
            self._evict_untolerating()
        world.budgets.wait(name, rank)

    def _adopt(self) -> bool:
        """Gives a new node a record. One whose label shows the wanted policy is trusted, and needs no reset."""
        goal = self._goal
        if goal.problem:
            self._block(goal.problem)
        elif goal.pool and not self._report.ready:
            self._block(f"the node is not ready: {self._report.problem}".removesuffix(": "))
        elif goal.pool:
            found, policy, dirty = found_schedule(self._world.desired, self._report), goal.policy, None
            if found != policy.schedule or (found == "default" and policy.setup):
                known = next((each for each in MODE_TAKEN if each == found), None)
                policy, dirty = (Policy(schedule=known), None) if known else (NO_POLICY, ())
            self._world.emit(e.Noted(self._name, policy, dirty, goal.pool.quota_group, goal.pool.rollout))
            return True
        return False

    def _record_reset_result(self) -> None:
        record, status = self._record, self._report.reset
        if record.phase != "resetting" or not record.order or not status:
            return
        if status.serial == record.order.serial and status.state != "running":
            self._world.emit(e.ResetEnded(self._name, status))

    def _await_reset(self) -> None:
        reason = f"resetting: {self._goal.cause(self._record)}"
        if self._report.guests:
            reason += f"; waits for {evict_latecomers(self._world, self._name, self._record, self._options)}"
        order = self._record.order
        if order and order.maintenance and (leaving := self._world.folders_leaving(self._name)):
            reason += f"; waits until it has sent the working folder of {first_few(leaving)}"
        self._block(reason)

    def _update_record(self) -> None:
        """Copies in the hooks, group and rollout settings, which are needed even after the pool is deleted."""
        record, goal, desired = self._record, self._goal, self._world.desired
        updated = partial(with_current_hooks, record=record, goal=goal, desired=desired)
        policy, dirty = updated(record.policy), record.dirty and tuple(map(updated, record.dirty))
        stays = goal.pool and (goal.pool.name == record.pool or not goal.needs_transition(record))
        group = goal.pool.quota_group if goal.pool and stays else record.group
        notes = (policy, dirty, group, rollout_of(record, goal))
        if notes != (record.policy, record.dirty, record.group, record.rollout):
            self._world.emit(e.Noted(self._name, *notes))

    def _has_others_work(self) -> bool:
        return bool(
            self._report.guests or foreign_processes(self._report, rollout_of(self._record, self._goal))
        )

    def _waits_for_window(self) -> bool:
        """A new node with nothing on it is set up at once, and so is one released that needs no drain."""
        goal, record = self._goal, self._record
        if not goal.waits_for_window(record):
            return False
        if goal.is_only_released(record):
            return bool(self._world.attempts_on.get(self._name))
        return bool(record.pool) or self._has_others_work()

    def _await_window(self) -> None:
        """The node goes on as it is, but for its taints and its state."""
        world, name, goal, record = self._world, self._name, self._goal, self._record
        stays = goal.pool is not None and goal.pool.name == record.pool
        if record.pool and not self._relabel(
            record.pool, record.labels, goal.taints if stays else record.taints
        ):
            return
        if goal.settings.state == "active" and record.cordoned:
            world.emit(e.Uncordoned(name), Uncordon(name))
        elif goal.settings.state != "active" and not record.cordoned:
            self.cordon()
        opens = world.describe_time(goal.window_opens)
        reason = f"{goal.cause(record)}: waits for its window, which opens {opens}"
        world.blocked[name] = Blocked(name, reason, goal.window_opens)
        world.await_window(name, goal.window_opens)

    def _release(self) -> DrainRank | None:
        """Takes a node with nothing to undo out of its last pool. Only jobs of ours make it drain."""
        world, name, record = self._world, self._name, self._record
        cancel_evictions(world, name)
        jobs = len(world.attempts_on.get(name, ()))
        is_away = record.pool and (record.lost or not self._report.ready)
        if not record.cordoned and (is_away or queries.running_on(world, name)):
            return self._leave_service(record)
        if record.cordoned and (jobs or record.phase == "draining"):
            self._drain()
        elif jobs:
            self._block(f"{self._goal.cause(record)}: waits for {counted(jobs, 'job')} to exit")
        else:
            self._finish()
        return None

    def _transition(self) -> DrainRank | None:
        """Returns the node's rank if it has to wait for its turn."""
        world, name, record, goal = self._world, self._name, self._record, self._goal
        if record.pool:
            # Labels may describe the node as it will be, so they wait. A new taint is a warning, so it doesn't.
            stays = goal.pool is not None and goal.pool.name == record.pool
            taints = merge_taints(record.taints, goal.taints) if stays and goal.taints else record.taints
            if not self._relabel(record.pool, record.labels, taints):
                return None
            record = self._record
        if not record.cordoned:
            return self._leave_service(record)
        if record.phase == "failed":
            self._retry(record)
        elif self._drain():
            order = reset_order(self._record, goal, world.records.counters.serial + 1)
            maintenance = order.maintenance.id if order.maintenance else ""
            action = Reset(name, record.policy.schedule, order.target.schedule, maintenance)
            world.emit(e.ResetOrdered(name, order), action)
        return None

    def _leave_service(self, record: NodeRecord) -> DrainRank | None:
        """A node that takes no jobs anyway is cordoned at once. Any other queues for the budget."""
        world, goal = self._world, self._goal
        # Were silent nodes cordoned, they might all come back to a drain at once.
        if record.lost or not self._report.ready:
            self._block("the node is not ready")
        elif not goal.is_active or not (record.pool or self._has_others_work()):
            self.cordon()
        elif promised := queries.displacing_claims_on(world, self._name):
            self._block(f"waits for {first_few(promised)} to start, as other jobs were stopped for it")
        elif self._may_cordon():
            running = queries.running_on(world, self._name)
            is_held = would_wait(world, self._name, record) or any(
                not each.terms.preemptible for each in running
            )
            work = sum(each.work_at_risk for each in running)
            index = self._world.state.nodes.by_name[self._name].index
            is_open, is_healthy = not record.closed_by_checks, not record.failed_checks
            return DrainRank(is_held, is_open, is_healthy, bool(running), work, len(running), index)
        return None

    def _is_due_for_transition(self) -> bool:
        return self._goal.needs_transition(self._record) and not self._waits_for_window()

    def _may_cordon(self) -> bool:
        world, name, options, record = self._world, self._name, self._options, self._record
        drains = self._is_due_for_transition() or self._goal.settings.state == "drained"
        allowed = options.may_cordon(name) and not (
            drains and unapproved(world, name, record, options) and not would_wait(world, name, record)
        )
        if not allowed:
            self._block("cordoning it has not been approved")
        return allowed

    def cordon(self) -> None:
        goal, record, state = self._goal, self._record, self._goal.settings.state
        if self._may_cordon():
            cause = goal.cause(record) if self._is_due_for_transition() else f"its state is {state}"
            self._world.emit(e.Cordoned(self._name, cause), Cordon(self._name, cause))

    def _retry(self, record: NodeRecord) -> None:
        assert record.order and record.failure
        world, options, due = self._world, self._options, self._options.retry_at(record)
        is_asked_for = record.order.serial <= options.retry_up_to
        if retry_would_differ(record, self._goal) or is_asked_for or due <= world.now:
            world.emit(e.DrainBegan(self._name))
        elif options.back_off:
            world.wake_at = min(world.wake_at, due)
            world.blocked[self._name] = Blocked(self._name, f"failed: {record.failure.message}", due)
        else:
            self._block(f"failed: {record.failure.message}")

    def _drain(self) -> bool:
        """Whether the node is empty."""
        world, name, record = self._world, self._name, self._record
        if record.phase == "steady":
            world.emit(e.DrainBegan(name))
        elif is_empty(world, name, record):
            if record.phase == "draining":
                world.emit(e.Drained(name), Drain(name))
            return True
        else:
            world.blocked[name] = continue_drain(world, name, record, self._options)
        return False

    def _finish(self) -> None:
        """For a node that has the right policy: sets its labels, and cordons or uncordons it as the repo says."""
        world, name, goal = self._world, self._name, self._goal
        if not self._relabel(goal.pool.name if goal.pool else "", goal.labels, goal.taints):
            return
        record, state = self._record, goal.settings.state
        if state == "active":
            if record.cordoned:
                world.emit(e.Uncordoned(name), Uncordon(name))
            elif goal.pool is None and self._report.serial >= record.serial:
                world.emit(e.Released(name))
        elif not record.cordoned:
            self.cordon()
        elif state == "drained" and record.phase != "drained":
            self._drain()
        elif state == "cordoned" and record.phase == "draining":
            world.emit(e.DrainCancelled(name))

    def _relabel(self, pool: str, labels: dict[str, str], taints: tuple[Taint, ...]) -> bool:
        """Sets the node's labels and taints, unless it already has them. False where that needs more approval."""
        name, record = self._name, self._record
        drift = drifted_labels(self._report, record)
        if not drift and (pool, labels, taints) == (record.pool, record.labels, record.taints):
            return True
        evicted = repelled_by((taint for taint in taints if taint not in record.taints), self._report)
        if pods := [each.name for each in evicted if not self._options.may_evict(each)]:
            cancel_evictions(self._world, name)
            self._block(f"evicting {first_few(pods)} by a NoExecute taint has not been approved")
            return False
        changed = (key for key in sorted(labels) if key in drift or record.labels.get(key) != labels[key])
        action = Relabel(
            name,
            {key: labels[key] for key in changed},
            tuple(sorted(record.labels.keys() - labels.keys())),
            tuple(str(taint) for taint in taints if taint not in record.taints),
            tuple(str(taint) for taint in record.taints if taint not in taints),
            pool or None,
            record.pool or None,
        )
        self._world.emit(e.Relabelled(name, pool, labels, taints, bool(drift)), action)
        evict(self._world, name, evicted, "taint")
        return True

    def _evict_untolerating(self) -> None:
        """Stops the jobs that a NoExecute taint repels."""
        world, name = self._world, self._name
        record = world.records.nodes.get(name)
        if not (record and record.taints):
            return
        evicting = [taint for taint in record.taints if taint.effect == "NoExecute"]
        for job in queries.running_on(world, name) if evicting else ():
            tolerations = job.terms.tolerations + world.desired.cluster.default_tolerations
            if untolerated(evicting, tolerations) and self._options.may_stop(job.id):
                stop(world, job.id, "taint")
