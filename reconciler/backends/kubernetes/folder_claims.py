"""Working folders on volume claims, which follow a job to any node that can reach their volume.

With the Cluster's `folderClaims`, each rank of a job gets a PersistentVolumeClaim as it first starts. The claims say
themselves whose they are, so the records know nothing of them, and a lost state loses none.

No checkpoint is given up to a change of that setting. A rank that has a claim keeps using it, and one that has a folder
on a node keeps using those, whatever claims its refused starts have left.

Some volumes can be reached only from one node or zone. A replica that starts elsewhere gets a new claim, as it would
get a new folder on another node, and the old one is kept for its return.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import NamedTuple

import msgspec

from reconciler.backends.kubernetes import names, statuses
from reconciler.backends.kubernetes.annotations import PodAnnotation, encoded, pod_annotation
from reconciler.backends.kubernetes.api import ApiError, KubeApi, ignoring
from reconciler.backends.kubernetes.informer import Informer
from reconciler.backends.kubernetes.objects import ApiObject, ApiStruct, KubeNode, Pod
from reconciler.model.desired import FolderClaims
from reconciler.model.records import JobRecord, Records
from reconciler.model.value import digest
from reconciler.planning.apply_event import folder_nodes
from reconciler.wire.versions import Json

_CLAIMS = "persistentvolumeclaims"
_VOLUMES = "/api/v1/persistentvolumes"
_SETTINGS = f"{names.PREFIX}settings"
_ASKED_SINGLY = 8  # volumes; for more, all are listed


class _ClaimSpec(ApiStruct, frozen=True):
    volume_name: str = ""


class VolumeClaim(ApiObject, frozen=True):
    """Its annotation names the replica that it was made for."""

    spec: _ClaimSpec = msgspec.field(default_factory=_ClaimSpec)


class _Requirement(ApiStruct, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, labels: Mapping[str, str]) -> bool:
        """Gt and Lt, which no provisioner uses, are left to Kubernetes' scheduler."""
        is_in, exists = labels.get(self.key) in self.values, self.key in labels
        return {"In": is_in, "NotIn": not is_in, "Exists": exists, "DoesNotExist": not exists}.get(
            self.operator, True
        )


class _Term(ApiStruct, frozen=True):
    match_expressions: tuple[_Requirement, ...] = ()
    match_fields: tuple[_Requirement, ...] = ()

    def selects(self, node: KubeNode) -> bool:
        return all(each.holds(node.metadata.labels) for each in self.match_expressions) and all(
            each.holds({"metadata.name": node.name}) for each in self.match_fields
        )


class _NodeSelector(ApiStruct, frozen=True):
    node_selector_terms: tuple[_Term, ...] = ()


class _Affinity(ApiStruct, frozen=True):
    required: _NodeSelector = _NodeSelector()


class _VolumeSpec(ApiStruct, frozen=True):
    node_affinity: _Affinity = _Affinity()


class _Volume(ApiObject, frozen=True):
    spec: _VolumeSpec = _VolumeSpec()


class Reach(NamedTuple):
    """The nodes that can reach a volume. With no terms, all can."""

    terms: tuple[_Term, ...] = ()

    def has(self, node: KubeNode) -> bool:
        return not self.terms or any(each.selects(node) for each in self.terms)


class FolderClaim(NamedTuple):
    name: str
    reach: Reach
    pending_under: str  # while it has no volume, the digest of the settings that it was made with


def _selector(api: KubeApi) -> dict[str, str]:
    return {"labelSelector": f"{names.NAMESPACE_LABEL}={api.namespace}"}


def list_claims(api: KubeApi) -> list[VolumeClaim]:
    """Of every state that the namespace has had. An earlier release's roles can't list them, and have made none."""
    with ignoring(403):
        return api.list(api.path(_CLAIMS), VolumeClaim, _selector(api))[0]
    return []


def delete_claim(api: KubeApi, claim: VolumeClaim) -> None:
    api.delete(api.path(_CLAIMS, claim.name), claim.metadata.uid)


class ClaimCache:
    """An informer for our claims, with where their volumes are. Any thread may use it."""

    def __init__(self, api: KubeApi, on_news: Callable[[], None]) -> None:
        self._api = api
        self._informer = Informer(api, api.path(_CLAIMS), VolumeClaim, _selector(api), lambda _: on_news())
        self._may_list = False
        self._lock = threading.Lock()
        self._reaches: dict[str, Reach] = {}  # by volume; its affinity never changes

    def load(self) -> None:
        with ignoring(403):
            self._informer.load()
            self._may_list = True

    def watch(self) -> None:
        if self._may_list:
            self._informer.watch()

    def close(self) -> None:
        self._informer.close()

    def create(self, body: Json) -> None:
        if not self._may_list:  # or it could make a second claim for a folder that has one
            raise ApiError(
                "list claims",
                403,
                b"`folderClaims` needs the roles of deploy/kubernetes/rbac.yaml; apply them, and restart the server",
            )
        with ignoring(409):
            self._informer.put(self._api.call("POST", self._api.path(_CLAIMS), VolumeClaim, body))

    def of_state(self, store: str) -> dict[tuple[int, int], list[FolderClaim]]:
        """By the job's serial and the rank, newest first."""
        claims = [each for each in self._informer.items() if not each.metadata.deletion_timestamp]
        reaches = self._reaches_of({each.spec.volume_name for each in claims} - {""})
        found = defaultdict(list)
        for each in sorted(claims, key=lambda each: -pod_annotation(each).serial):
            if (about := pod_annotation(each)).store == store:
                reach = reaches.get(each.spec.volume_name, Reach())
                pending_under = "" if each.spec.volume_name else each.metadata.annotations.get(_SETTINGS, "")
                found[about.job_serial, about.rank].append(FolderClaim(each.name, reach, pending_under))
        return dict(found)

    def _reaches_of(self, volumes: set[str]) -> dict[str, Reach]:
        """One that can't be read is taken to be in reach. At worst a start is then refused, and no folder is left."""
        with self._lock:
            known, unknown = self._reaches, volumes - self._reaches.keys()
            found: Iterable[_Volume | None] = ()
            with ignoring(403):
                if len(unknown) > _ASKED_SINGLY:
                    found = self._api.list(_VOLUMES, _Volume, {})[0]
                else:
                    found = [self._api.get(f"{_VOLUMES}/{name}", _Volume) for name in unknown]
            new = {
                each.name: Reach(each.spec.node_affinity.required.node_selector_terms)
                for each in found
                if each
            }
            self._reaches = {name: known.get(name) or new.get(name, Reach()) for name in volumes}
            return self._reaches


class FolderPlaces:
    """Where each rank of each job has its working folder, at one moment."""

    def __init__(
        self,
        settings: FolderClaims | None,
        claims: Mapping[tuple[int, int], list[FolderClaim]],
        pods: Iterable[Pod],
    ) -> None:
        self.settings = settings
        self._settings_digest = digest(settings) if claims else ""
        self._claims = claims
        self._last_pods: dict[tuple[int, int], PodAnnotation] = {}
        self._begun: dict[tuple[int, int], list[PodAnnotation]] = {}  # those whose command ran, oldest first
        for pod in sorted(pods, key=lambda each: pod_annotation(each).serial) if settings or claims else ():
            if (about := pod_annotation(pod)).job:
                self._last_pods[about.job_serial, about.rank] = about
                if statuses.began_at(pod):
                    self._begun.setdefault((about.job_serial, about.rank), []).append(about)

    def _usable_claims(self, record: JobRecord, rank: int) -> list[FolderClaim]:
        """The one with the latest work first: a newer claim may be of a start that was refused.

        Not one that has found no volume under other settings, as with a mistyped class. It has nothing to lose.
        """
        claims = self._claims.get((record.serial, rank), [])
        last_use = {each.claim: each.serial for each in self._begun.get((record.serial, rank), ())}
        usable = (each for each in claims if each.pending_under in ("", self._settings_digest))
        return sorted(usable, key=lambda each: (-last_use.get(each.name, 0), bool(each.pending_under)))

    def uses_claims(self, record: JobRecord, rank: int) -> bool:
        begun = self._begun.get((record.serial, rank))
        if begun and all(each.folder for each in begun):
            return False
        if self._usable_claims(record, rank):
            return True
        last = self._last_pods.get((record.serial, rank))
        is_running = bool(last and record.attempt and last.serial == record.attempt.serial)
        has_run = is_running or rank < len(folder_nodes(record))
        is_on_a_node = has_run and (last is None or bool(last.folder))
        return self.settings is not None and not is_on_a_node

    def claim_for(self, record: JobRecord, rank: int, node: KubeNode) -> str:
        """The existing claim that a replica on this node would use, if there is one."""
        return next((each.name for each in self._usable_claims(record, rank) if each.reach.has(node)), "")

    def staying(self, records: Records, nodes: Mapping[str, KubeNode]) -> dict[int, tuple[str, ...]] | None:
        """For `Prerequisites.staying_folders`."""
        if self.settings is None and not self._claims:
            return None
        ours = [node for name, node in nodes.items() if name in records.nodes]

        @cache
        def in_reach(reaches: frozenset[Reach]) -> tuple[str, ...]:
            return tuple(sorted(node.name for node in ours if all(each.has(node) for each in reaches)))

        found: dict[int, tuple[str, ...]] = {}
        for record in (*records.jobs.values(), *(each.record for each in records.removed_jobs.values())):
            ranks = range(len(record.attempt.placements if record.attempt else folder_nodes(record)))
            reaches = frozenset(filter(None, (self._reach_in_use(record, rank) for rank in ranks)))
            if not all(self.uses_claims(record, rank) for rank in ranks):
                found[record.serial] = ()
            elif len(reached := in_reach(reaches)) < len(ours):
                found[record.serial] = reached
        return found

    def _reach_in_use(self, record: JobRecord, rank: int) -> Reach | None:
        """Of the claim that it last used, if only some nodes can reach that."""
        claims = self._usable_claims(record, rank)
        return claims[0].reach if claims and claims[0].reach.terms else None


def claim_manifest(namespace: str, about: PodAnnotation, settings: FolderClaims) -> Json:
    labels = {names.NAMESPACE_LABEL: namespace, names.JOB_LABEL: names.job_label(about.job)}
    metadata = {
        "name": about.claim,
        "labels": labels,
        "annotations": encoded(about) | {_SETTINGS: digest(settings)},
    }
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": str(settings.size)}},
        "storageClassName": settings.storage_class or None,
    }
    return {"metadata": metadata, "spec": spec}
