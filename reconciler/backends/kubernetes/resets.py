"""Kubernetes' executor of the reset sequence: hooks are privileged Pods, and progress is kept on the Node."""

import time

from msgspec.structs import replace

from reconciler.agent.gpus.limits import CGPU_UNINSTALL
from reconciler.agent.reset_sequence import HookResult, ResetProgress, ResetStep, advance, begin, steps_of
from reconciler.backends.kubernetes import names, pod_specs, statuses
from reconciler.backends.kubernetes.annotations import (
    VERSION,
    PodAnnotation,
    encoded,
    node_annotation,
    pod_annotation,
)
from reconciler.backends.kubernetes.api import ApiError
from reconciler.backends.kubernetes.cluster_cache import ClusterCache
from reconciler.backends.kubernetes.idle_check import BUSY, IDLE_CHECK
from reconciler.backends.kubernetes.nodes import survives_drain
from reconciler.backends.kubernetes.objects import KubeNode, Pod, seconds
from reconciler.backends.kubernetes.pod_settings import settings_in
from reconciler.backends.kubernetes.state import StoredState
from reconciler.model.names import first_few
from reconciler.model.policy import LIMITED_SCHEDULES, NO_POLICY
from reconciler.model.records import NodeRecord, ResetOrder

_LOG_READS, _LOG_PAUSE = 10, 0.1
_KILLED_BY_SHUTDOWN = (137, 143)
_UNINSTALL_CGPU = ("sh", "-c", f"[ ! -f {CGPU_UNINSTALL} ] || exec bash {CGPU_UNINSTALL}")
_WAIT_UNTIL_EMPTY = ResetStep("reset", NO_POLICY, ())


def hook_steps(order: ResetOrder) -> list[ResetStep]:
    """The steps that need a Pod. A check comes first, as Kubernetes can't see processes that a hook would harm."""
    steps = steps_of(order, lambda policy: _UNINSTALL_CGPU if policy.schedule in LIMITED_SCHEDULES else ())
    with_hooks = [step for step in steps if step.hook]
    return [IDLE_CHECK, *with_hooks] if with_hooks else []


def output_of(cache: ClusterCache, pod: Pod) -> str:
    try:
        return _last_lines(cache, pod).decode(errors="replace")
    except ApiError:
        end = statuses.exit_of(pod)
        return end.message if end else ""


def _last_lines(cache: ClusterCache, pod: Pod) -> bytes:
    """A container's exit can be reported while its runtime is still writing the log, which ends with the error."""
    lines = None
    for _ in range(_LOG_READS):
        before, lines = lines, cache.api.pod_log(pod.name, {"tailLines": 200})
        if lines == before:
            break
        time.sleep(_LOG_PAUSE)
    return lines or b""


class PodResetExecutor:
    """Advances one node's reset, with hooks as Pods. Made anew each time; `pods` are all of ours on the node."""

    def __init__(
        self, cache: ClusterCache, state: StoredState, node: KubeNode, record: NodeRecord, pods: list[Pod]
    ) -> None:
        self._cache, self._state, self._node, self._record = cache, state, node, record
        self._pods = {pod.name: pod for pod in pods}

    def advance(self) -> None:
        annotation, order = node_annotation(self._node), self._record.order
        assert order
        steps = hook_steps(order) or [_WAIT_UNTIL_EMPTY]
        progress = annotation.reset
        if progress is None or progress.status.serial != order.serial:
            progress = begin(order, steps)
        if (progress := advance(progress, steps, self)) != annotation.reset:
            self._cache.patch_node(self._node, replace(annotation, reset=progress))

    def run_hook(self, step: ResetStep, progress: ResetProgress) -> HookResult | None:
        pod = self._pods.get(self._pod_name(progress))
        if pod is None:
            if not self._is_empty():
                return None
            return self._start(step, progress) if step.hook else HookResult()
        if not statuses.has_ended(pod):
            if noted := statuses.noted_obstacle(pod, self._cache.api.now()):
                self._cache.patch_pod(pod, {"annotations": encoded(noted)}, {})
            is_late = statuses.is_starting(pod) and self._cache.api.now() >= statuses.start_deadline(pod)
            return step.failed("couldn't start", statuses.why_not_started(pod)) if is_late else None
        if pod.status.reason == "DeadlineExceeded":
            return step.timed_out()
        end, is_maintenance = statuses.exit_of(pod), step.stage == "maintenance"
        if is_maintenance and (end is None or end.exit_code in _KILLED_BY_SHUTDOWN):
            if pod_annotation(pod).boot != self._node.status.node_info.boot_id:
                return HookResult()  # a maintenance command may end by rebooting
            last = statuses.container(pod).terminated
            ended_at = seconds((last and last.finished_at) or pod.metadata.creation_timestamp) or 0
            if self._cache.api.now() < ended_at + step.policy.hook_timeout:
                return None  # the node may be on its way down
        is_disrupted = statuses.disruption(pod) or pod.metadata.deletion_timestamp
        if end is None or (is_disrupted and not is_maintenance):
            cause = pod.status.message or "its Pod left no exit status"
            return step.failed("vanished", cause, vanished=not is_maintenance)
        if step is IDLE_CHECK and end.exit_code == BUSY:
            return self._foreign_processes(self.hook_output(progress))
        if end.exit_code:
            return step.failed(f"exited {end.exit_code}", statuses.cannot_run(pod))
        return HookResult()

    def hook_output(self, progress: ResetProgress) -> str:
        pod = self._pods.get(self._pod_name(progress))
        return output_of(self._cache, pod) if pod else ""

    def configure_gpus(self, step: ResetStep) -> str:
        return ""  # the device plugin does that, when it sees the node's new labels

    def _pod_name(self, progress: ResetProgress) -> str:
        serial, store = progress.status.serial, self._state.head.store
        return names.hook_pod(self._node.name, store, serial, progress.step, progress.tries)

    def _is_empty(self) -> bool:
        """Asks the API server: a Pod that was bound just before the cordon may not be in the cache yet."""
        ours_have_ended = all(map(statuses.has_ended, self._pods.values()))
        return ours_have_ended and all(map(survives_drain, self._cache.guests_now(self._node.name)))

    def _start(self, step: ResetStep, progress: ResetProgress) -> HookResult | None:
        node, accepted, store = self._node, self._state.accepted, self._state.head.store
        boot, name = node.status.node_info.boot_id, self._pod_name(progress)
        annotation = PodAnnotation(
            VERSION, store, node.name, progress.status.serial, program=step.hook[0], boot=boot
        )
        assert accepted
        image = pod_specs.hook_image(accepted.desired.cluster)
        settings = settings_in(accepted.desired, self._record.pool)
        pod = pod_specs.hook_pod(name, self._cache.api.namespace, annotation, step, image, settings)
        try:
            self._cache.create_pod(pod)
        except ApiError as error:
            if error.code not in (400, 403, 422):
                raise
            return step.failed("couldn't start", error.reason)
        return None

    def _foreign_processes(self, output: str) -> HookResult:
        failure = "GPU processes that aren't ours still run"
        lines = [line.partition(", ") for line in output.splitlines()]
        if not lines:
            return HookResult(failure)
        found = [f"{name}, pid {pid}" for pid, _, name in lines if not self._record.rollout.ignores(name)]
        return HookResult(f"{failure} ({first_few(found)})" if found else "")
