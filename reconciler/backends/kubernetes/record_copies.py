"""Copies of the records on Pods and Nodes, from which a lost state is rebuilt.

A Pod carries its job's record, as of its creation and again as of its end. A Node carries its own record, and those
of the finished and the removed jobs that last ran on it, because a Node outlives its Pods and even our namespace. Each
copy rides on a write that is mostly due anyway, and bears the serial of the last event before it. Laid over each other
in that order, the copies give every record that keeps work from being stopped or repeated. A job that has never run
needs none.

A job from `run` is in no repo, so its Pods also carry its submission. Nodes never do: more people can read those, and
it has the command and env. So a submitted job is rebuilt only if one of its Pods is left.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from statistics import mode
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from reconciler.backends.kubernetes import names
from reconciler.backends.kubernetes.annotations import node_annotation, pod_annotation
from reconciler.backends.kubernetes.api import NODES, KubeApi
from reconciler.backends.kubernetes.head import FORMAT, Head, Tables, pack, unpack
from reconciler.backends.kubernetes.objects import ApiObject, KubeNode, Pod
from reconciler.model.errors import ReconcilerError
from reconciler.model.job_identity import drop_removed, removal_key
from reconciler.model.jobs import Job
from reconciler.model.records import JobRecord, Records, RemovedJob
from reconciler.model.value import Value

NODE_BYTES = 96_000  # before base64; all of an object's annotations must fit into 256 KiB
_MOST_JOBS = NODE_BYTES // 24  # no more could fit, however well they compress


class RecordCopy(Value, frozen=True):
    """The annotation. Its version is that of the state, whose migrations it shares."""

    version: int
    namespace: str
    store: str
    serial: int
    epoch: int
    tables: bytes  # packed `Tables`
    operator_cordon: str = ""  # the Node's name, if `reconciler cordon` has closed it


def copy_on(item: ApiObject) -> RecordCopy | None:
    """None where it is missing, or somebody has garbled it."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(item.metadata.annotations.get(names.COPY_ANNOTATION, ""), type=RecordCopy)
    return None


def _new_copy(namespace: str, head: Head, tables: bytes, operator_cordon: str = "") -> RecordCopy:
    serial, epoch = head.counters.serial, head.counters.epoch
    return RecordCopy(FORMAT.version, namespace, head.store, serial, epoch, tables, operator_cordon)


def _text(copy: RecordCopy) -> str:
    return msgspec.json.encode(copy).decode()


def for_pod(namespace: str, head: Head, job: str, records: Records) -> dict[str, str]:
    if job not in records.jobs:
        return {}
    submitted = {job: records.submissions[job]} if job in records.submissions else {}
    tables = Tables(jobs={job: records.jobs[job]}, submissions=submitted)
    return {names.COPY_ANNOTATION: _text(_new_copy(namespace, head, pack(tables)))}


def fits_on_a_pod(job: Job) -> bool:
    return len(msgspec.json.encode(job)) <= NODE_BYTES or len(pack(job)) <= NODE_BYTES


class _NodeContents(NamedTuple):
    store: str
    tables: Tables
    operator_cordon: str


class NodeCopies:
    """Works out each Node's copy. It packs one only when its contents have changed."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._made: dict[str, tuple[_NodeContents, str]] = {}
        self._made_from: Records | None = None

    def texts(
        self, head: Head, records: Records, nodes: Mapping[str, KubeNode], uncopied: set[str]
    ) -> dict[str, str]:
        """For Nodes that have a record. They also carry the `uncopied` jobs, whose Pods an earlier release made."""
        if records is not self._made_from or nodes.keys() != self._made.keys():
            made, cordons = {}, set(records.counters.operator_cordons)
            for name, tables in _tables_by_node(records, nodes, uncopied).items():
                contents = _NodeContents(head.store, tables, name if name in cordons else "")
                last = self._made.get(name)
                made[name] = last if last and last[0] == contents else self._make(head, contents, nodes[name])
            self._made, self._made_from = made, records
        return {name: text for name, (_, text) in self._made.items()}

    def _make(self, head: Head, contents: _NodeContents, node: KubeNode) -> tuple[_NodeContents, str]:
        new = _new_copy(self._namespace, head, _packed_to_fit(contents.tables), contents.operator_cordon)
        old = copy_on(node)
        is_same = old is not None and replace(old, serial=new.serial, epoch=new.epoch) == new
        return contents, _text(old if old and is_same else new)


def _tables_by_node(records: Records, nodes: Collection[str], uncopied: set[str]) -> dict[str, Tables]:
    """The jobs of a node that is gone, or no longer ours, are left with the first of the others."""
    fallback = min(nodes, default="")

    def home(record: JobRecord) -> str:
        placements = record.attempt.placements if record.attempt else record.last_placements
        node = placements[0].node if placements else ""
        return node if node in nodes else fallback

    jobs: defaultdict[str, dict[str, JobRecord]] = defaultdict(dict)
    removed: defaultdict[str, dict[str, RemovedJob]] = defaultdict(dict)
    for job, record in records.jobs.items():
        if record.outcome or job in uncopied:
            jobs[home(record)][job] = record
    for key, old in records.removed_jobs.items():
        removed[home(old.record)][key] = old
    return {
        name: Tables(nodes={name: records.nodes[name]}, jobs=jobs[name], removed_jobs=removed[name])
        for name in nodes
    }


def _packed_to_fit(tables: Tables) -> bytes:
    """Removed jobs are left out first, and then the oldest of the finished, which only their Pods then remember."""
    jobs = sorted(
        tables.jobs.items(), key=lambda each: (not each[1].outcome, each[1].ended_at or 0, each[0])
    )[-_MOST_JOBS:]
    removed = sorted(tables.removed_jobs.items(), key=lambda each: (each[1].at, each[0]))[-_MOST_JOBS:]
    while True:
        data = pack(replace(tables, jobs=dict(jobs), removed_jobs=dict(removed)))
        if len(data) <= NODE_BYTES or not (jobs or removed):
            return data
        shortened: list[Any] = removed or jobs
        del shortened[: len(shortened) // 4 + 1]


class FoundCopies(NamedTuple):
    """What one state has left on Nodes and Pods."""

    store: str
    copies: list[RecordCopy]  # oldest first
    last_serial: int  # that any of those objects mentions

    @classmethod
    def among(cls, namespace: str, store: str, nodes: list[KubeNode], pods: list[Pod]) -> "FoundCopies":
        """Without a `store`, of the state that has left the most on Nodes, or else on Pods."""
        on_nodes, on_pods = (
            [copy for copy in map(copy_on, items) if copy and copy.namespace == namespace]
            for items in (nodes, pods)
        )
        store = store or mode([each.store for each in on_nodes or on_pods] or [""])
        copies = sorted((each for each in on_pods + on_nodes if each.store == store), key=lambda c: c.serial)
        marks: list[Any] = [*copies, *map(node_annotation, nodes), *map(pod_annotation, pods)]
        return cls(store, copies, max((each.serial for each in marks if each.store == store), default=0))

    @classmethod
    def fetch(cls, api: KubeApi, store: str) -> "FoundCopies":
        ours = {"labelSelector": f"{names.NAMESPACE_LABEL}={api.namespace}"}
        nodes, pods = api.list(NODES, KubeNode, {})[0], api.list(api.path("pods"), Pod, ours)[0]
        return cls.among(api.namespace, store, nodes, pods)


def rebuilt(api: KubeApi, head: Head, base: Tables | None, found: FoundCopies) -> Head:
    """The head with all its records in `changes`: its own, and what the copies add. `base` is None if it is lost."""
    known, cordons = head.counters, set(head.counters.operator_cordons)
    tables = Tables(**{table: dict(getattr(base or Tables(), table)) for table in Tables.__struct_fields__})
    if base is None:
        _lay_over(api, tables, head.store, (each for each in found.copies if each.serial <= known.serial))
    for table in Tables.__struct_fields__:
        getattr(tables, table).update(getattr(head.changes, table))
    later = [each for each in found.copies if each.serial > known.serial]
    _lay_over(api, tables, head.store, later)
    counters = replace(
        known,
        serial=max(known.serial, found.last_serial),
        epoch=max([known.epoch, *(each.epoch for each in later)]),
        operator_cordons=tuple(sorted(cordons.union(each.operator_cordon for each in later) - {""})),
        oldest_removal=min((each.at for each in tables.removed_jobs.values() if each), default=None),
    )
    return replace(head, counters=counters, base=(), changes=tables)


def _lay_over(api: KubeApi, tables: Tables, store: str, copies: Iterable[RecordCopy]) -> None:
    submissions = {}
    for copy in copies:
        FORMAT.is_outdated(copy.version, f"the annotation {names.COPY_ANNOTATION}")  # refuses a newer one
        try:
            added = unpack(api, copy.tables, str(copy.version), "base", Tables)
        except ReconcilerError:
            continue  # garbled
        tables.nodes.update(added.nodes)
        submissions.update(added.submissions)
        for key, old in added.removed_jobs.items():
            tables.removed_jobs[key] = old
            if (present := tables.jobs.get(old.job)) and present.serial == old.record.serial:
                del tables.jobs[old.job]
        for job, record in added.jobs.items():
            tables.jobs[job] = record
            drop_removed(tables.removed_jobs, job, record)
            # So that a Pod which is gone counts as vanished, and isn't created again under the same name.
            for rank in range(len(record.attempt.placements)) if record.attempt else ():
                tables.launches.setdefault(
                    names.replica_pod(job, store, record.attempt.serial, rank), (None,)
                )
    tables.submissions.update({job: each for job, each in submissions.items() if _is_kept(each.job, tables)})


def _is_kept(job: Job, tables: Tables) -> bool:
    """Not if the submitted job has expired, or another has taken its id. One whose project was deleted is."""
    if record := tables.jobs.get(job.id):
        return bool((record.uid, record.run_hash) == (job.uid, job.run_hash))
    removed = tables.removed_jobs.get(removal_key(job.id, job))
    return removed is not None and not removed.record.outcome
