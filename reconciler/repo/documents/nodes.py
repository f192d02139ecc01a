"""The documents that describe machines. The docstrings of fields are what an editor shows."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, PlainValidator, WithJsonSchema

from reconciler.model.desired import DEFAULT_GROUP
from reconciler.model.errors import BadValue
from reconciler.model.hardware import GIB
from reconciler.model.policy import SharingMode
from reconciler.model.quantities import parse_duration, parse_percent
from reconciler.model.value import MILLION
from reconciler.repo import limits
from reconciler.repo.documents import fields
from reconciler.repo.documents.job import MigProfile
from reconciler.repo.documents.placement import SelectorsOrMap, Taints
from reconciler.repo.documents.pod_settings import PodSettingsSpec
from reconciler.repo.documents.times import Cron

_GPU_UUID = r"GPU-[A-Za-z0-9_.-]+"


def _budget(text: str) -> tuple[int, int]:
    """A count, and millionths of the pool."""
    if "%" not in text:
        return fields.parse_whole(
            text, 1, 2**31 - 1, "Write a number of nodes, 1 or more, or a share like 25%."
        ), 0
    share = parse_percent(text)
    if share > MILLION:
        raise BadValue(f"{text!r} is more than the whole pool", "Write at most 100%.")
    return 1, share


def _patience(text: str) -> float | None:
    if text == "never":
        return None
    try:
        seconds = parse_duration(text)
    except BadValue:
        seconds = 0
    if not seconds:
        raise BadValue(f"{text!r} is not a time to wait", "Write a duration above zero, like 5m, or never.")
    return seconds


def _gpu(value: Any) -> int | str:
    if isinstance(value, str) and re.fullmatch(_GPU_UUID, value):
        return str(value)
    return fields.parse_whole(
        str(value), 0, limits.GPUS_IN_NODE - 1, "Write a GPU's index, or its UUID (GPU-…)."
    )


_Budget = Annotated[tuple[int, int], fields.from_text(_budget, "a number"), fields.NUMBER_OR_TEXT]
_Patience = Annotated[
    float | None, fields.from_text(_patience, "a duration"), WithJsonSchema({"type": "string"})
]


class HooksSpec(fields.Section):
    setup: fields.Program | None = None
    """Puts a node in this policy. Changing it drains the nodes."""
    reset: fields.Program | None = None
    """Undoes setup."""
    verify: fields.Program | None = None
    """Must succeed before the node takes jobs."""
    timeout: fields.TimeLimit = 600.0
    """How long each hook may run. Default: 10m."""


class GpuPolicySpec(fields.Section):
    """How the GPUs of a pool's nodes are handed out."""

    fallbacks = {"schedule": "default"}

    schedule: SharingMode
    """Whole GPUs (default, topology), shares of one (share, cgpu, core_mem) or MIG instances (mig)."""
    placement: Literal["binpack", "spread"] | None = None
    """Which GPU of a node a share goes to; sharing modes only. Default: binpack."""
    compute_policy: fields.Count | None = None
    """cGPU's setting, passed to hooks. Default: 5 for cgpu, 3 for core_mem."""
    mig_profiles: list[MigProfile] = []
    """The instances of each GPU, like [3g.40gb, 2g.20gb, 1g.10gb]; mig only."""
    hooks: HooksSpec | None = None
    """Argument lists that run on the node. Each must be safe to run twice."""


class MaintenanceSpec(fields.Section):
    id: fields.Line
    """A new id drains each node in turn and runs the command on it."""
    run: fields.Program
    """An argument list. It may reboot the node."""


def _check_interval(seconds: float) -> float:
    if seconds < 1:
        raise BadValue("a health check can't run more often than once a second", "Write 1s or more.")
    return seconds


class HealthCheckSpec(fields.Section):
    name: fields.Name
    """Shown when it fails."""
    run: fields.Program
    """An argument list. It passes if it exits 0. It runs beside jobs, as a hook's user."""
    interval: Annotated[fields.Duration, AfterValidator(_check_interval)] = 300.0
    """From the end of one run to the start of the next. Default: 5m."""
    timeout: fields.TimeLimit = 60.0
    """A run that takes longer fails. Default: 1m."""


class WindowSpec(fields.Section):
    cron: Cron
    """When it opens, in the Cluster's timeZone, like "0 22 * * 6"."""
    duration: Annotated[
        fields.Duration,
        fields.above_zero("a window of no length would never be open", "Write a longer time."),
    ]
    """How long it stays open, like 6h."""


class RolloutSpec(fields.Section):
    max_unavailable: _Budget = (1, 0)
    """The most nodes out of service at once, like 2 or 25%. Default: 1."""
    drain_timeout: fields.Duration = 3600.0
    """How long a drain waits for jobs that are not preemptible. Default: 1h."""
    on_timeout: Literal["hold", "evict"] = "hold"
    """Whether a drain then keeps waiting or stops them. Default: hold."""
    ignore_processes: fields.Lines = []
    """Names or globs of GPU processes that don't hold up a drain."""
    window: WindowSpec | None = None
    """A node begins a transition only inside it. Default: at any time."""


class NodePoolSpec(fields.Section):
    """Nodes that share labels, taints and a GPU policy."""

    nodes: fields.Lines = []
    """Names or globs. A pool with neither nodes nor a selector is a template."""
    selector: SelectorsOrMap | None = None
    """Picks nodes by the labels that their agents report, in place of nodes."""
    extends: fields.Name = ""
    """Another pool, whose labels and taints this one inherits."""
    labels: fields.Labels = {}
    """Labels for each of its nodes."""
    taints: Taints = []
    """Taints for each of its nodes: key=value:Effect, or {key, value, effect}."""
    gpu_policy: fields.Name = ""
    """The name of a GpuPolicy. Default: whole GPUs."""
    quota_group: fields.Name = DEFAULT_GROUP
    """The group that its GPUs count in, for quotas and fairness. Default: default."""
    lost_after: _Patience = 300.0
    """How long a node may be silent before its jobs run elsewhere, or never. Default: 5m."""
    maintenance: MaintenanceSpec | None = None
    """A command to roll through the pool."""
    health_checks: list[HealthCheckSpec] = []
    """Commands that its nodes run at an interval. A node takes no new jobs while one fails."""
    rollout: RolloutSpec | None = None
    """How its nodes are taken out of service."""
    kubernetes: PodSettingsSpec | None = None
    """What is added to jobs' Pods on its nodes. Each field replaces the Cluster's."""


class NodeSpec(fields.Section):
    """One machine's exceptions to its pool."""

    labels: fields.Labels = {}
    """Labels that win over the pool's."""
    taints: Taints = []
    """Taints besides the pool's."""
    disabled_gpus: list[Annotated[int | str, PlainValidator(_gpu), fields.NUMBER_OR_TEXT]] = []
    """Indices or UUIDs of GPUs that take no jobs."""
    state: Literal["active", "cordoned", "drained"] = "active"
    """A cordoned node takes no new jobs; a drained one is emptied too. Default: active."""


def _gpu_memory(text: str) -> int | None:
    return None if text == "unknown" else fields.parse_memory(text)


_GpuMemory = Annotated[int | None, fields.from_text(_gpu_memory, "a size"), fields.NUMBER_OR_TEXT]


class GpuLinkSpec(fields.Section):
    gpus: list[fields.Count]
    """Indices of GPUs."""
    bandwidth: fields.PositiveCount
    """GB/s between any two of them."""


def _utilisation(text: str) -> float:
    if not re.fullmatch(r"(100|[0-9]{1,2}(\.[0-9]+)?)%", text):
        raise BadValue(f"{text!r} is not a utilisation", "Write a percentage from 0% to 100%.")
    return round(float(text[:-1]) / 100, 4)


class JobLoadSpec(fields.Section):
    jobs: fields.Line = "*"
    """A glob of jobs' names, or of PROJECT/NAME. Default: all."""
    utilisation: Annotated[float, fields.from_text(_utilisation, "a percentage"), fields.NUMBER_OR_TEXT]
    """Of each of their GPUs, like 90%."""
    gpu_memory: fields.Memory | None = None
    """What they use of each of their GPUs. Default: unknown."""


class SimulatedNodeSpec(fields.Section):
    """Machines for the local back end and for simulations. Real back ends ignore them."""

    count: fields.Count | None = None
    """Makes NAME-0, NAME-1 and so on. Without it there is one node, NAME."""
    gpus: Annotated[int, fields.whole_number(0, limits.GPUS_IN_NODE), fields.INTEGER_SCHEMA] = 0
    """GPUs in each node. Default: 0."""
    gpu_model: fields.Line = "A100"
    """Default: A100."""
    gpu_memory: _GpuMemory = 80 * GIB
    """Of each GPU, or unknown. Default: 80Gi."""
    cpu: fields.Cpu = 64_000
    """Cores. Default: 64."""
    memory: fields.Memory = 512 * GIB
    """Main memory. Default: 512Gi."""
    labels: fields.Labels = {}
    """Labels that the node reports, as an agent would."""
    gpu_links: list[GpuLinkSpec] = []
    """Groups of GPUs with fast links. Other pairs have 32 GB/s."""
    load: list[JobLoadSpec] = []
    """What jobs seem to do on its GPUs: the first entry that matches counts. Default: their use is unknown."""
