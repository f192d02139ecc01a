"""The annotation in which a Node or a Pod says what we have done to it. It changes in the same write as they do."""

from functools import lru_cache
from typing import Any, Literal

import msgspec

from reconciler.agent.reset_sequence import ResetProgress
from reconciler.backends.kubernetes.names import MARK
from reconciler.backends.kubernetes.objects import Node, NodeTaint, Pod
from reconciler.backends.kubernetes.resources import Cards
from reconciler.model.value import Value
from reconciler.wire.versions import JsonFormat

FORMAT = JsonFormat()
VERSION = FORMAT.version


class NodeMark(Value, frozen=True):
    version: int
    namespace: str = ""  # whose it is; empty once it is released
    store: str = ""
    serial: int = 0
    labels: dict[str, str | None] = {}  # those that are ours, each with the value that we found
    taints: tuple[tuple[str, str], ...] = ()  # the keys and effects of ours
    found_taints: tuple[NodeTaint, ...] = ()  # those that ours stand in the place of
    cards: Cards = Cards()
    reset: ResetProgress | None = None
    obstacles: dict[str, str] = {}  # by Pod's UID, why its eviction was refused


class PodMark(Value, frozen=True):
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


def node_mark(node: Node) -> NodeMark:
    return _decoded(node.metadata.annotations.get(MARK, ""), NodeMark) or NodeMark(VERSION)


def pod_mark(pod: Pod) -> PodMark:
    return _decoded(pod.metadata.annotations.get(MARK, ""), PodMark) or PodMark(VERSION)


def annotation(mark: NodeMark | PodMark) -> dict[str, str]:
    return {MARK: msgspec.json.encode(mark, order="sorted").decode()}


@lru_cache(maxsize=1 << 16)
def _decoded(text: str, kind: Any) -> Any:
    """None where it is missing, or somebody has garbled it."""
    try:
        return FORMAT.decode(text.encode(), kind, f"the annotation {MARK}")
    except msgspec.DecodeError:
        return None
