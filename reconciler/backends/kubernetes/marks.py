"""The annotation in which a Node or a Pod says what we have done to it. It changes in the same write as they do."""

from functools import lru_cache
from typing import Literal, TypeVar

import msgspec

from reconciler.agent.reset_sequence import ResetProgress
from reconciler.backends.kubernetes.names import MARK
from reconciler.backends.kubernetes.objects import Node, NodeTaint, Object, Pod
from reconciler.backends.kubernetes.resources import Cards
from reconciler.model.value import Value
from reconciler.wire import versions

T = TypeVar("T")

VERSION = 1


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
    return _read(node, NodeMark) or NodeMark(VERSION)


def pod_mark(pod: Pod) -> PodMark:
    return _read(pod, PodMark) or PodMark(VERSION)


def annotation(mark: NodeMark | PodMark) -> dict[str, str]:
    return {MARK: msgspec.json.encode(mark, order="sorted").decode()}


def _read(item: Object, kind: type[T]) -> T | None:
    text = item.metadata.annotations.get(MARK)
    found: T | None = _decoded(text, kind) if text else None  # type: ignore[arg-type, assignment]
    return found


@lru_cache(maxsize=1 << 16)
def _decoded(text: str, kind: type[object]) -> object:
    """One that somebody has garbled is as good as none."""
    try:
        return versions.decode(text.encode(), kind, VERSION, f"the annotation {MARK}")
    except msgspec.DecodeError:
        return None
