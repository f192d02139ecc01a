"""Applies a node's event to the records, for `apply_event`."""

from msgspec.structs import replace

from reconciler.model import events as e
from reconciler.model.records import NodeRecord, Records, ResetOrder


def record_for_node(records: Records, event: e.NodeEvent, now: float) -> None:
    if isinstance(event, e.Released):
        del records.nodes[event.node]
    elif isinstance(event, e.NodeForgotten):
        records.nodes.pop(event.node, None)
        _set_operator_cordon(records, event.node, on=False)
    elif isinstance(event, (e.OperatorCordoned, e.OperatorUncordoned)):
        _set_operator_cordon(records, event.node, on=isinstance(event, e.OperatorCordoned))
    else:
        node = records.nodes.get(event.node) or NodeRecord()
        records.nodes[event.node] = _changed_node(node, event, records.counters.serial, now)


def _set_operator_cordon(records: Records, node: str, *, on: bool) -> None:
    others = set(records.counters.operator_cordons) - {node}
    cordons = others | {node} if on else others
    records.counters = replace(records.counters, operator_cordons=tuple(sorted(cordons)))


def _changed_node(node: NodeRecord, event: e.NodeEvent, serial: int, now: float) -> NodeRecord:
    match event:
        case e.Noted():
            return replace(
                node, policy=event.policy, dirty=event.dirty, group=event.group, rollout=event.rollout
            )
        case e.Cordoned():
            return replace(node, serial=serial, cordoned=True, since=now)
        case e.DrainBegan():
            failure = node.failure if node.phase == "failed" else None
            return replace(
                node, serial=serial, phase="draining", since=now, order=None, failure=failure, evicting=()
            )
        case e.DrainCancelled():
            return replace(node, phase="steady", since=now, evicting=())
        case e.Drained():
            return replace(node, phase="drained", since=now, evicting=())
        case e.EvictionOrdered():
            return replace(node, evicting=(*node.evicting, event.pod)) if event.reason == "drain" else node
        case e.EvictionsCancelled():
            return replace(node, evicting=())
        case e.ResetOrdered():
            order, earlier = event.order, node.dirty or ()
            dirty = (order.target, *(each for each in earlier if not each.same_setup(order.target)))
            return replace(node, serial=serial, phase="resetting", since=now, order=order, dirty=dirty)
        case e.ResetEnded() if node.order:
            return _reset_ended(replace(node, since=now, evicting=()), node.order, event)
        case e.Relabelled():
            return replace(
                node,
                serial=serial,
                pool=event.pool,
                labels=event.labels,
                taints=event.taints,
                drifted=event.drifted,
            )
        case e.Uncordoned():
            return replace(node, serial=serial, cordoned=False, phase="steady", since=now, evicting=())
        case e.CutOff():
            return replace(node, cut_off_at=event.at)
        case e.Lost():
            return replace(node, serial=serial, lost=True)
        case e.Returned():
            return replace(node, lost=False)
        case e.FaultsCleared():
            cleared = node.faults_cleared | dict.fromkeys(event.gpus, serial)
            return replace(node, serial=serial, faults_cleared=cleared)
        case e.CheckFailed(result=result):
            others = (each for each in node.failed_checks if each.name != result.name)
            return replace(node, failed_checks=(*others, result))
        case e.CheckCleared():
            left = tuple(each for each in node.failed_checks if each.name != event.check)
            return replace(node, failed_checks=left)
        case e.ClosedByChecks():
            return replace(node, closed_by_checks=True)
        case e.Reopened():
            return replace(node, closed_by_checks=False)
    raise AssertionError(f"{event} doesn't apply to {node}")


def _reset_ended(node: NodeRecord, order: ResetOrder, event: e.ResetEnded) -> NodeRecord:
    if event.status.state == "done":
        maintenance_id = order.maintenance.id if order.maintenance else node.maintenance_id
        return replace(
            node,
            phase="drained",
            policy=order.target,
            dirty=None,
            maintenance_id=maintenance_id,
            order=None,
            failure=None,
            failures=0,
        )
    dirty = node.dirty
    if event.status.stage in ("reset", "maintenance"):  # the target's set-up never began
        dirty = tuple(undo.policy for undo in order.undo[:-1])
    return replace(node, phase="failed", failure=event.status, failures=node.failures + 1, dirty=dirty)
