"""The cache of the cluster's Nodes and Pods. Our writes go through it, so that it shows them at once."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from reconciler.backends.kubernetes.annotations import NodeAnnotation, encoded, pod_annotation
from reconciler.backends.kubernetes.api import ALL_PODS, NODES, ApiError, KubeApi, ignoring
from reconciler.backends.kubernetes.device_claims import DeviceClaims
from reconciler.backends.kubernetes.folder_claims import ClaimCache, FolderPlaces
from reconciler.backends.kubernetes.informer import Informer
from reconciler.backends.kubernetes.names import NAMESPACE_LABEL
from reconciler.backends.kubernetes.namespaces import Namespaces
from reconciler.backends.kubernetes.objects import ApiObject, GuestPod, KubeNode, Pod, seconds
from reconciler.backends.kubernetes.prerequisites import PrerequisitesPoller
from reconciler.backends.kubernetes.secret_masks import SecretMasks
from reconciler.backends.kubernetes.statuses import exit_of, has_ended
from reconciler.model.desired import Cluster
from reconciler.wire.versions import Json

Item = TypeVar("Item", bound=ApiObject)

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


class ClusterObjects(NamedTuple):
    nodes: dict[str, KubeNode]
    pods: dict[str, Pod]  # ours, by name
    guests: dict[str, list[GuestPod | Pod]]  # by node
    orphans: list[Pod]  # of a state that has been deleted; those that still run are among the guests
    readers: list[Pod]  # of `cp`; they use nothing, and hold up no drain


class ClusterCache:
    """The informers for Nodes, our Pods and guest Pods. The event `news` is set whenever one of them changes."""

    def __init__(
        self, api: KubeApi, may_write: Callable[[], None], news: threading.Event | None = None
    ) -> None:
        self.api = api
        self._may_write = may_write
        self.namespaces = Namespaces(api)
        self.news = news or threading.Event()
        self.deleted_live: set[str] = set()  # the UIDs of our Pods that were deleted while they ran
        self._others = {"labelSelector": f"{NAMESPACE_LABEL}!={api.namespace}"}
        guests = self._others | {"fieldSelector": f"spec.nodeName!=,{_UNFINISHED}"}
        ours = {"labelSelector": f"{NAMESPACE_LABEL}={api.namespace}"}
        self.nodes = Informer(api, NODES, KubeNode, {}, lambda _: self.news.set())
        self.guests = Informer(api, ALL_PODS, GuestPod, guests, lambda _: self.news.set())
        self.pods = Informer(api, api.path("pods"), Pod, ours, self._on_pod_change)
        self.prerequisites = PrerequisitesPoller(api, self.news.set)
        self.claims = DeviceClaims(api, self.news.set)
        self.folder_claims = ClaimCache(api, self.news.set)
        self.secret_masks = SecretMasks(api)
        self._sources = (
            self.nodes,
            self.guests,
            self.pods,
            self.claims,
            self.folder_claims,
            self.prerequisites,
        )
        self._lock = threading.Lock()
        self._is_loaded = self._is_watching = False

    def _on_pod_change(self, pod: Pod | None) -> None:
        if pod and pod.metadata.deletion_timestamp and not has_ended(pod):
            self.deleted_live.add(pod.metadata.uid)
        self.news.set()

    def refresh(self, *, watch: bool) -> None:
        """The first call only lists, which is all that a short command needs. A second call starts the watches."""
        with self._lock:
            if self._is_watching:
                return
            watch |= self._is_loaded
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda source: source.load(), self._sources))
            self._is_loaded, self._is_watching = True, watch
            for source in self._sources if watch else ():
                source.watch()

    def close(self) -> None:
        for source in self._sources:
            source.close()

    def objects_of(self, store: str) -> ClusterObjects:
        objects = ClusterObjects(
            {each.name: each for each in self.nodes.items()}, {}, defaultdict(list), [], []
        )
        for guest in self.guests.items():
            objects.guests[guest.spec.node_name].append(guest)
        for pod in self.pods.items():
            if pod_annotation(pod).is_reader:
                objects.readers.append(pod)
            elif pod_annotation(pod).store == store:
                objects.pods[pod.name] = pod
            else:
                objects.orphans.append(pod)
                if not has_ended(pod):
                    objects.guests[pod.spec.node_name].append(pod)
        return objects

    def folder_places(self, cluster: Cluster, store: str, objects: ClusterObjects) -> FolderPlaces:
        settings = cluster.kubernetes.folder_claims if cluster.kubernetes else None
        return FolderPlaces(settings, self.folder_claims.of_state(store), objects.pods.values())

    def create_claim(self, body: Json) -> None:
        self._may_write()
        self.folder_claims.create(body)

    def was_deleted_live(self, pod: Pod) -> bool:
        """Whether a deletion, of the Pod or of our namespace, is known to have come while it ran."""
        if pod.metadata.uid in self.deleted_live:
            return True
        end = exit_of(pod) if pod.metadata.deletion_timestamp else None
        ended_at = end and seconds(end.finished_at)
        return bool(ended_at and ended_at >= (self.namespaces.deleted_at() or math.inf))

    def guests_now(self, node: str) -> list[GuestPod]:
        """From the API server, for callers to whom a lagging cache would do harm."""
        query = self._others | {"fieldSelector": f"spec.nodeName={node},{_UNFINISHED}"}
        return self.api.list(ALL_PODS, GuestPod, query)[0]

    def fetch_pod(self, name: str) -> Pod | None:
        pod = self.api.get(self.api.path("pods", name), Pod)
        return self.pods.put(pod) if pod else None

    def create_pod(self, body: Json) -> None:
        self._may_write()
        try:
            self.pods.put(self.api.call("POST", self.api.path("pods"), Pod, body))
        except ApiError as error:
            if error.code != 409 or not self.fetch_pod(body["metadata"]["name"]):
                raise
        self.news.set()

    def ensure_service(self, body: Json) -> None:
        self._may_write()
        with ignoring(409):
            self.api.send("POST", self.api.path("services"), body)

    def delete_pod(self, pod: Pod, grace: int | None = None) -> None:
        self._may_write()
        self.api.delete(self.api.path("pods", pod.name), pod.metadata.uid, grace)

    def patch_pod(self, pod: Pod, metadata: Json, spec: Json) -> Pod | None:
        return self._patch(self.pods, self.api.path("pods", pod.name), pod, metadata, spec)

    def patch_node(
        self,
        node: KubeNode,
        annotation: NodeAnnotation,
        labels: Mapping[str, str | None] = {},
        other_annotations: Mapping[str, str | None] = {},
        **spec: object,
    ) -> None:
        metadata = {"labels": labels, "annotations": {**encoded(annotation), **other_annotations}}
        self._patch(self.nodes, f"{NODES}/{node.name}", node, metadata, spec)

    def _patch(
        self, informer: Informer[Item], path: str, item: Item, metadata: Json, spec: Json
    ) -> Item | None:
        """None where it has changed since we read it. The next pass then decides again, from what it is now."""
        self._may_write()
        body = {"metadata": {**metadata, "resourceVersion": item.metadata.resource_version}, "spec": spec}
        changed = None
        with ignoring(404, 409):
            changed = informer.put(self.api.call("PATCH", path, type(item), body))
        if changed is None and (current := self.api.get(path, type(item))):
            informer.put(current)
        self.news.set()
        return changed

    def evict(self, pod: GuestPod | Pod, *, dry_run: bool) -> str:
        """Returns why it was refused, if it was."""
        self._may_write()
        about = pod.metadata
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": about.name, "namespace": about.namespace},
            "deleteOptions": {"preconditions": {"uid": about.uid}, "dryRun": ["All"] * dry_run},
        }
        try:
            self.api.send("POST", f"/api/v1/namespaces/{about.namespace}/pods/{about.name}/eviction", body)
        except ApiError as error:
            return "" if error.code in (404, 409) else "; ".join(error.causes) or error.reason
        return ""
