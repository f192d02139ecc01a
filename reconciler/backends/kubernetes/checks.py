"""Kubernetes' executor of health checks: each run is a privileged Pod, as a hook is, and is deleted at its end."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from reconciler.agent.check_schedule import STUCK_SECONDS, CheckEnd, CheckSchedule, timed_out
from reconciler.agent.reset_sequence import ResetStep
from reconciler.backends.kubernetes import names, pod_specs, statuses
from reconciler.backends.kubernetes.annotations import VERSION, PodAnnotation, node_annotation, pod_annotation
from reconciler.backends.kubernetes.api import ApiError
from reconciler.backends.kubernetes.cluster_cache import ClusterCache, ClusterObjects
from reconciler.backends.kubernetes.nodes import is_foreign
from reconciler.backends.kubernetes.objects import Pod, seconds
from reconciler.backends.kubernetes.pod_settings import settings_in
from reconciler.backends.kubernetes.replicas import Write
from reconciler.backends.kubernetes.resets import output_of
from reconciler.backends.kubernetes.state import StoredState
from reconciler.model.health_checks import checks_to_run
from reconciler.model.node_reports import CheckResult
from reconciler.model.policy import HealthCheck


def is_stuck_check(pod: Pod, now: float) -> bool:
    """No reset waits for it."""
    deleted_at = seconds(pod.metadata.deletion_timestamp)
    return bool(pod_annotation(pod).check and deleted_at and now >= deleted_at + STUCK_SECONDS)


class NodeChecks:
    """The schedule of every node that is ready. Only the lease's holder has any."""

    def __init__(self, cache: ClusterCache) -> None:
        self._cache = cache
        self._schedules: dict[str, CheckSchedule] = {}

    @property
    def wake_at(self) -> float:
        return min((each.wake_at for each in self._schedules.values()), default=math.inf)

    def results(self, node: str) -> tuple[CheckResult, ...]:
        """From any thread."""
        schedule = self._schedules.get(node)
        return schedule.results if schedule else ()

    def forget(self) -> None:
        self._schedules = {}

    def writes(self, state: StoredState, objects: ClusterObjects) -> Iterator[Write]:
        pods: defaultdict[str, dict[str, Pod]] = defaultdict(dict)
        for pod in objects.pods.values():
            if (about := pod_annotation(pod)).check:
                pods[about.node][about.check] = pod
        schedules, now = {}, self._cache.api.now()
        for name, node in objects.nodes.items():
            record = state.records.nodes.get(name)
            checks = checks_to_run(state.accepted.desired, record) if state.accepted else ()
            if not (checks or name in pods) or not node.is_ready:
                continue
            if is_foreign(node_annotation(node), self._cache):
                checks = ()
            schedule = schedules[name] = self._schedules.get(name) or CheckSchedule()
            if name in pods or schedule.has_runs or schedule.wake_at <= now or checks != schedule.checks:
                executor = PodCheckExecutor(self._cache, state, name, pods[name])
                yield partial(self._match, schedule, checks, executor)
        self._schedules = schedules

    def _match(
        self, schedule: CheckSchedule, checks: tuple[HealthCheck, ...], executor: "PodCheckExecutor"
    ) -> None:
        before = schedule.results
        schedule.match(checks, executor, self._cache.api.now())
        if schedule.results != before:
            self._cache.news.set()


class PodCheckExecutor:
    """Runs one node's checks. Made anew each time; `pods` are those that it has, by their check."""

    start_seconds = statuses.STUCK_SECONDS

    def __init__(self, cache: ClusterCache, state: StoredState, node: str, pods: dict[str, Pod]) -> None:
        self._cache, self._state, self._node, self._pods = cache, state, node, pods

    def present(self) -> list[str]:
        return list(self._pods)

    def start(self, check: HealthCheck) -> CheckEnd | None:
        accepted, store, record = (
            self._state.accepted,
            self._state.head.store,
            self._state.records.nodes[self._node],
        )
        assert accepted
        pod = pod_specs.hook_pod(
            names.check_pod(self._node, store, check.name),
            self._cache.api.namespace,
            PodAnnotation(VERSION, store, self._node, program=check.run[0], check=check.name),
            ResetStep("verify", replace(record.policy, hook_timeout=check.timeout), check.run),
            pod_specs.hook_image(accepted.desired.cluster),
            settings_in(accepted.desired, record.pool),
        )
        try:
            self._cache.create_pod(pod)
        except ApiError as error:
            if error.code not in (400, 403, 422):
                raise
            return CheckEnd("couldn't start", error.reason)
        return None

    def end_of(self, check: HealthCheck) -> CheckEnd | None:
        pod = self._pods.get(check.name)
        if pod is None or pod.metadata.deletion_timestamp or statuses.disruption(pod):
            return CheckEnd("keeps vanishing", "its Pod was deleted or evicted", vanished=True)
        if not statuses.has_ended(pod):
            obstacle = statuses.is_starting(pod) and statuses.start_obstacle(pod)
            return CheckEnd("couldn't start", obstacle, vanished=True) if obstacle else None
        if pod.status.reason == "DeadlineExceeded":
            return timed_out(check, output_of(self._cache, pod))
        if (end := statuses.exit_of(pod)) is None:
            return CheckEnd(
                "keeps vanishing", pod.status.message or "its Pod left no exit status", vanished=True
            )
        if end.exit_code:
            return CheckEnd(
                f"exited {end.exit_code}", statuses.cannot_run(pod) or output_of(self._cache, pod)
            )
        return CheckEnd()

    def remove(self, name: str) -> bool:
        if not (pod := self._pods[name]).metadata.deletion_timestamp:
            self._cache.delete_pod(pod)
        return False  # until the cache no longer has it
