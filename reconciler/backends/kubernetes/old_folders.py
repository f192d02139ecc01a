"""`gc` on Kubernetes. A job leaves its ended Pods, which hold its logs, and a working folder on each of its nodes.

Or its folders are on volume claims. Each of those is listed under the node that it was first used on.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from reconciler.backends.kubernetes import statuses
from reconciler.backends.kubernetes.annotations import pod_annotation
from reconciler.backends.kubernetes.api import KubeApi
from reconciler.backends.kubernetes.folder_claims import VolumeClaim, delete_claim, list_claims
from reconciler.backends.kubernetes.names import FINALIZER, NAMESPACE_LABEL
from reconciler.backends.kubernetes.node_folders import NodeFolder, NodeFolders
from reconciler.backends.kubernetes.objects import Pod
from reconciler.backends.kubernetes.state import StoredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.folders import FolderReport, JobFolder

_Key = tuple[str, int, str]  # the node, the job's serial, and the job


def old_folders(api: KubeApi, state: StoredState) -> FolderReport:
    return _Leftovers(api, state, None).report(remove=False)


def remove_folders(api: KubeApi, state: StoredState, folders: Sequence[JobFolder]) -> FolderReport:
    return _Leftovers(api, state, {(each.node, each.serial) for each in folders}).report(remove=True)


class _Leftovers:
    """Of jobs that the state no longer knows. It was read first, so a later serial is of a job that is new to it."""

    def __init__(self, api: KubeApi, state: StoredState, only: Collection[tuple[str, int]] | None) -> None:
        self._api, self._state, self._only = api, state, only
        records = state.records
        self._kept = {each.serial for each in records.jobs.values()}
        self._kept |= {old.record.serial for old in records.removed_jobs.values()}
        self._on_nodes = NodeFolders(api, state)

    def report(self, *, remove: bool) -> FolderReport:
        query = {"labelSelector": f"{NAMESPACE_LABEL}={self._api.namespace}"}
        ours = self._api.list(self._api.path("pods"), Pod, query)[0]
        pods, in_use = self._old_and_in_use(ours)
        nodes = {node for node, *_ in self._only or pods}
        if self._only is None:
            nodes |= self._state.records.nodes.keys()
        old = [
            each
            for each in self._on_nodes.find(nodes)
            if self._is_old(each.node, each.store, each.serial) and (each.node, each.path) not in in_use
        ]
        folders = defaultdict[_Key, list[NodeFolder]](list)
        for each in self._on_nodes.measure(old, remove=remove):
            folders[each.node, each.serial, each.job].append(each)
        problems, found = self._on_nodes.problems, []
        if self._on_nodes.is_forbidden and not any(pod_annotation(pod).folder for pod in ours):
            problems = {}  # that policy has kept jobs from having folders too
        claims = self._old_claims(ours)
        for key in sorted(pods.keys() | folders.keys() | claims.keys()):
            try:
                for pod in pods[key] if remove else ():
                    self._api.delete(self._api.path("pods", pod.name), pod.metadata.uid)
                for claim in claims[key] if remove else ():
                    delete_claim(self._api, claim)
            except ReconcilerError as error:
                problems[key[0]] = error.message
                continue
            paths = (*(each.path for each in folders[key]), *(f"pod/{pod.name}" for pod in pods[key]))
            paths += tuple(f"persistentvolumeclaim/{claim.name}" for claim in claims[key])
            found.append(JobFolder(*key, paths, sum(each.size for each in folders[key])))
        return FolderReport(tuple(found), problems)

    def _old_claims(self, ours: list[Pod]) -> defaultdict[_Key, list[VolumeClaim]]:
        in_use = {pod_annotation(pod).claim for pod in ours if not statuses.has_ended(pod)}
        old = defaultdict[_Key, list[VolumeClaim]](list)
        for claim in list_claims(self._api):
            about = pod_annotation(claim)
            is_idle = claim.name not in in_use and not claim.metadata.deletion_timestamp
            if about.job and is_idle and self._is_old(about.node, about.store, about.job_serial):
                old[about.node, about.job_serial, about.job].append(claim)
        return old

    def _is_old(self, node: str, store: str, serial: int) -> bool:
        if self._only is not None and (node, serial) not in self._only:
            return False
        is_known = serial in self._kept or serial > self._state.records.counters.serial
        return not (is_known and self._state.head.store.startswith(store))

    def _old_and_in_use(self, ours: list[Pod]) -> tuple[defaultdict[_Key, list[Pod]], set[tuple[str, str]]]:
        """The old Pods, and the nodes and folders of those that aren't over yet."""
        old, in_use = defaultdict[_Key, list[Pod]](list), set()
        for pod in ours:
            about = pod_annotation(pod)
            if not statuses.has_ended(pod) or FINALIZER in pod.metadata.finalizers:
                in_use.add((about.node, about.folder))
            elif about.job and self._is_old(about.node, about.store, about.job_serial):
                old[about.node, about.job_serial, about.job].append(pod)
        return old, in_use
