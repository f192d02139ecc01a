"""A drained node's way from one policy to another: one Pod for each hook, with our place kept on the Node."""

import time
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec.structs import replace

from reconciler.backends.kubernetes import names, pod_specs, statuses
from reconciler.backends.kubernetes.api import ApiError
from reconciler.backends.kubernetes.marks import VERSION, PodMark, Progress, annotation, node_mark, pod_mark
from reconciler.backends.kubernetes.nodes import stays
from reconciler.backends.kubernetes.objects import Node, Pod, seconds
from reconciler.backends.kubernetes.state import Contents
from reconciler.backends.kubernetes.view import View
from reconciler.model.names import first_few
from reconciler.model.policy import Hook, Policy
from reconciler.model.records import NodeRecord, ResetOrder
from reconciler.model.reports import ResetStage, ResetStatus

_TRIES = 3  # of a hook that keeps vanishing
_OUTPUT_CHARACTERS = 4000
_KILLED_BY_SHUTDOWN = (137, 143)
_BUSY = 75
_UNINSTALL = "/usr/local/cgpu-installer/uninstall.sh"
_USUAL_RESET = ("sh", "-c", f"[ ! -f {_UNINSTALL} ] || exec bash {_UNINSTALL}")
# A driver too broken to answer may be what the hooks are there to mend.
_IDLE_CHECK = (
    "sh",
    "-c",
    "nvidia-smi --query-compute-apps=pid,process_name --format=csv,noheader 2>/dev/null"
    f" | grep '^[0-9]*, ' && exit {_BUSY} || true",
)


class _Step(NamedTuple):
    stage: ResetStage
    policy: Policy
    hook: Hook
    must_succeed: bool = True

    @property
    def name(self) -> str:
        if self.hook is _IDLE_CHECK:
            return "the check for GPU processes"
        return "the maintenance command" if self.stage == "maintenance" else f"the {self.stage} hook"


def _steps(order: ResetOrder) -> list[_Step]:
    steps = []
    for undo in order.undo:
        usual = _USUAL_RESET if undo.policy.schedule in ("cgpu", "core_mem") else ()
        steps.append(_Step("reset", undo.policy, undo.policy.reset or usual, undo.must_succeed))
    target = order.target
    steps.append(_Step("maintenance", target, order.maintenance.run if order.maintenance else ()))
    steps += (_Step("setup", target, target.setup), _Step("verify", target, target.verify))
    steps = [step for step in steps if step.hook]
    # Kubernetes knows nothing of processes outside Pods, which a hook could harm.
    return [_Step("reset", Policy(), _IDLE_CHECK), *steps] if steps else []


def runs_hooks(order: ResetOrder) -> bool:
    return bool(_steps(order))


class Reset:
    """One move of one node's reset. `pods` are all of ours that are there."""

    def __init__(self, view: View, state: Contents, node: Node, record: NodeRecord, pods: list[Pod]) -> None:
        assert record.order
        self._view, self._state, self._node, self._record, self._pods = view, state, node, record, pods
        self._order = record.order
        self._steps = _steps(record.order)

    def advance(self) -> None:
        mark, serial = node_mark(self._node), self._order.serial
        progress = mark.reset
        if progress is None or progress.status.serial != serial:
            progress = Progress(ResetStatus(serial, "running", "reset"))
        if progress.status.state == "running":
            progress = self._move(progress)
        if progress != mark.reset:
            self._view.patch_node(self._node, {"annotations": annotation(replace(mark, reset=progress))}, {})

    def _move(self, progress: Progress) -> Progress:
        status = progress.status
        if not self._steps:
            return Progress(replace(status, state="done", stage="verify")) if self._is_empty() else progress
        step, node = self._steps[progress.step], self._node.name
        name = names.hook_pod(node, self._state.head.store, status.serial, progress.step, progress.tries)
        pod = next((each for each in self._pods if each.name == name), None)
        cause: str | None
        if pod is None:
            cause = self._start(name, step) if self._is_empty() else None
        elif statuses.has_ended(pod) and self._has_vanished(pod, step) and progress.tries + 1 < _TRIES:
            return replace(progress, tries=progress.tries + 1)
        else:
            cause = self._outcome(pod, step)
        if cause is None:
            return progress
        if cause and step.must_succeed:
            output = self._output(pod)[-_OUTPUT_CHARACTERS:] if pod else ""
            return Progress(replace(status, state="failed", message=cause, output=output))
        if progress.step + 1 == len(self._steps):
            return Progress(replace(status, state="done", stage="verify"))
        return Progress(replace(status, stage=self._steps[progress.step + 1].stage), progress.step + 1)

    def _is_empty(self) -> bool:
        """A Pod may have been bound just before the cordon, and not have reached us yet."""
        return all(map(statuses.has_ended, self._pods)) and all(
            map(stays, self._view.guests_now(self._node.name))
        )

    def _start(self, name: str, step: _Step) -> str | None:
        node, accepted = self._node, self._state.accepted
        boot = node.status.node_info.boot_id
        mark = PodMark(
            VERSION, self._state.head.store, node.name, self._order.serial, program=step.hook[0], boot=boot
        )
        image = pod_specs.settings_of(accepted.desired.cluster).hook_image if accepted else ""
        timeout = None if step.stage == "maintenance" else step.policy.hook_timeout
        try:
            self._view.create_pod(
                pod_specs.hook_pod(
                    name, self._view.api.namespace, mark, step.hook, step.policy, timeout, image
                )
            )
        except ApiError as error:
            if error.code not in (400, 403, 422):
                raise
            return f"{step.name} couldn't start: {error.reason}"
        return None

    def _has_rebooted(self, pod: Pod, step: _Step) -> bool:
        return step.stage == "maintenance" and pod_mark(pod).boot != self._node.status.node_info.boot_id

    def _has_vanished(self, pod: Pod, step: _Step) -> bool:
        if step.stage == "maintenance" or pod.status.reason == "DeadlineExceeded":
            return False
        return statuses.exit_of(pod) is None or bool(
            statuses.disruption(pod) or pod.metadata.deletion_timestamp
        )

    def _outcome(self, pod: Pod, step: _Step) -> str | None:
        """None while it isn't known, and empty for success."""
        if not statuses.has_ended(pod):
            is_late = statuses.is_starting(pod) and time.time() >= statuses.start_deadline(pod)
            return f"{step.name} couldn't start: {statuses.why_not_started(pod)}" if is_late else None
        if pod.status.reason == "DeadlineExceeded":
            return f"{step.name} timed out after {step.policy.hook_timeout:g}s"
        end = statuses.exit_of(pod)
        if step.stage == "maintenance" and (end is None or end.exit_code in _KILLED_BY_SHUTDOWN):
            if self._has_rebooted(pod, step):
                return ""
            last = statuses.container(pod).terminated
            ended_at = seconds((last and last.finished_at) or pod.metadata.creation_timestamp) or 0
            if time.time() < ended_at + step.policy.hook_timeout:
                return None  # the node may be on its way down
        if end is None or self._has_vanished(pod, step):
            return f"{step.name} vanished: {pod.status.message or 'its Pod left no exit status'}"
        if step.hook is _IDLE_CHECK and end.exit_code == _BUSY:
            return self._busy(pod)
        if end.exit_code:
            return f"{step.name} exited {end.exit_code}" + (
                f": {why}" if (why := statuses.cannot_run(pod)) else ""
            )
        return ""

    def _busy(self, pod: Pod) -> str:
        lines = [line.partition(", ") for line in self._output(pod).splitlines()]
        if not lines:
            return "GPU processes that aren't ours still run"
        ignored = self._record.rollout.ignore_processes
        found = [
            f"{name}, pid {pid}"
            for pid, _, name in lines
            if not any(
                fnmatchcase(each, pattern) for pattern in ignored for each in (name, name.rpartition("/")[2])
            )
        ]
        return f"GPU processes that aren't ours still run ({first_few(found)})" if found else ""

    def _output(self, pod: Pod) -> str:
        api = self._view.api
        try:
            query = {"container": names.CONTAINER, "tailLines": "200"}
            return api.send("GET", api.path("pods", pod.name) + "/log", query=query).decode(errors="replace")
        except ApiError:
            end = statuses.exit_of(pod)
            return end.message if end else ""
