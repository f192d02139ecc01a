"""What a writer does in a namespace that is being deleted: it lets go of the Nodes, and then of the Pods.

Our finalizer holds such a namespace for as long as a Pod may have an outcome that is recorded nowhere. Nothing new
can be created there, not even the Lease, so this works without it. That is safe, as every writer would do the same.
"""

from functools import partial

from msgspec.structs import replace

from reconciler.backends.kubernetes import nodes
from reconciler.backends.kubernetes.annotations import node_annotation
from reconciler.backends.kubernetes.api import KubeApi
from reconciler.backends.kubernetes.cluster_cache import ClusterCache
from reconciler.backends.kubernetes.cluster_reconciler import run_all
from reconciler.backends.kubernetes.names import FINALIZER
from reconciler.backends.kubernetes.node_reports import reports
from reconciler.backends.kubernetes.record_copies import NodeCopies
from reconciler.backends.kubernetes.replicas import Write
from reconciler.backends.kubernetes.state import StoredState
from reconciler.calendars import CALENDAR
from reconciler.model.errors import ReconcilerError
from reconciler.model.observed import Observed, Target
from reconciler.planning.jobs.lifecycle import record_endings
from reconciler.planning.world import World

_TRIES = 10  # objects that are being deleted change under us


def let_go(api: KubeApi, state: StoredState) -> None:
    cache = ClusterCache(api, may_write=lambda: None)
    cache.refresh(watch=False)
    state = _with_last_endings(cache, state)
    for writes_due in (partial(_node_writes, cache, state), partial(_pod_writes, cache)):
        for _ in range(_TRIES):
            if not (writes := writes_due()):
                break
            if failures := run_all(writes):
                raise failures[0]


def namespace_deleted(api: KubeApi) -> ReconcilerError:
    return ReconcilerError(
        f"the namespace {api.namespace} is being deleted, and its jobs with it;"
        " its Nodes are now released, and nothing of ours holds it up",
        "Once it is gone, an apply creates it anew. Jobs that had finished don't run again.",
    )


def _with_last_endings(cache: ClusterCache, state: StoredState) -> StoredState:
    if state.accepted is None:
        return state
    desired, now = state.accepted.desired, cache.api.now()
    found = reports(cache, state, cache.objects_of(state.head.store), desired.cluster, now)
    target = Target(desired.cluster.name, "kubernetes", "")
    world = World(desired, Observed(target, now, found, state.records.copy()), now, CALENDAR)
    record_endings(world)
    return state._replace(head=replace(state.head, counters=world.records.counters), records=world.records)


def _node_writes(cache: ClusterCache, state: StoredState) -> list[Write]:
    found, namespace = {each.name: each for each in cache.nodes.items()}, cache.api.namespace
    copies = NodeCopies(namespace).texts(state.head, state.records, nodes.managed(cache, state, found), set())
    return [
        partial(nodes.abandon, cache, state, node, copies.get(name))
        for name, node in found.items()
        if node_annotation(node).namespace == namespace
    ]


def _pod_writes(cache: ClusterCache) -> list[Write]:
    return [
        partial(cache.patch_pod, pod, {"finalizers": [each for each in finalizers if each != FINALIZER]}, {})
        for pod in cache.pods.items()
        if FINALIZER in (finalizers := pod.metadata.finalizers)
    ]
