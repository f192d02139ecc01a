"""The annotation in which each Node and Pod of ours records what we have done to it.

It is written in the same request as the change that it describes, so no crash can make the two disagree.
"""

from functools import lru_cache
from typing import Any, Literal

import msgspec

from reconciler.agent.reset_sequence import ResetProgress
from reconciler.backends.kubernetes.names import ANNOTATION
from reconciler.backends.kubernetes.objects import ApiObject, KubeNode, NodeTaint
from reconciler.backends.kubernetes.resources import NodeGpus
from reconciler.model.value import Value
from reconciler.wire.versions import JsonFormat, additions_only

FORMAT = JsonFormat(additions_only)
VERSION = FORMAT.version


class NodeAnnotation(Value, frozen=True):
    """Which of a Node's labels and taints are ours, what they replaced, and how far its reset has come."""

    version: int
    namespace: str = ""  # of the installation that manages it; empty once it is released
    store: str = ""
    serial: int = 0
    labels: dict[str, str | None] = {}  # those that are ours, each with the value that we found
    taints: tuple[tuple[str, str], ...] = ()  # the keys and effects of ours
    found_taints: tuple[NodeTaint, ...] = ()  # other people's, which ours have replaced
    cards: NodeGpus = NodeGpus()
    reset: ResetProgress | None = None
    obstacles: dict[str, str] = {}  # by Pod's UID, why its eviction was refused


class PodAnnotation(Value, frozen=True):
    """Which replica or hook a Pod is, and whether we have stopped it."""

    version: int
    store: str = ""
    node: str = ""
    serial: int = 0  # of its attempt, or of its reset
    job: str = ""  # empty for a hook
    job_serial: int = 0
    attempt: int = 0
    rank: int = 0
    replicas: int = 1
    program: str = ""
    ports: dict[str, int] = {}
    boot: str = ""  # for a hook, the node's boot id when it began
    stop: Literal["ordered", "timeout", "refused"] | None = None
    cause: str = ""  # of a refusal
    stopped_at: float = 0.0
    folder: str = ""  # on the node; with no `claim` either, its working folder ends with the Pod
    sources: tuple[str, ...] = ()  # the paths on the node that it mounts
    image: str = ""
    borrowed_image: str = ""  # the one that prepares its volumes, where its own can't
    check_image: str = ""  # the one that looks for its sources, where the administrator has named one
    obstacle: str = ""  # the kind of thing that keeps it from starting
    obstacle_since: float = 0.0  # when a writer first saw that
    claim: str = ""  # the volume claim that has its working folder, in the place of `folder`
    outcome: str = ""  # of a submitted job, as its copy of the records has it
    is_reader: bool = False  # it only shows a working folder to `cp`
    check: str = ""  # the health check that it runs

    @property
    def keeps_folder(self) -> bool:
        return bool(self.folder or self.claim)


def node_annotation(node: KubeNode) -> NodeAnnotation:
    return _decoded(node.metadata.annotations.get(ANNOTATION, ""), NodeAnnotation) or NodeAnnotation(VERSION)


def pod_annotation(pod: ApiObject) -> PodAnnotation:
    return _decoded(pod.metadata.annotations.get(ANNOTATION, ""), PodAnnotation) or PodAnnotation(VERSION)


def encoded(annotation: NodeAnnotation | PodAnnotation) -> dict[str, str]:
    return {ANNOTATION: msgspec.json.encode(annotation, order="sorted").decode()}


@lru_cache(maxsize=1 << 16)
def _decoded(text: str, kind: Any) -> Any:
    """None where it is missing, or somebody has garbled it."""
    try:
        return FORMAT.decode(text.encode(), kind, f"the annotation {ANNOTATION}")
    except msgspec.DecodeError:
        return None
