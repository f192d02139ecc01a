"""The documents that set cluster-wide rules. The docstrings of fields are what an editor shows."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from reconciler.model import people
from reconciler.model.desired import DEFAULT_GROUP, BackendKind
from reconciler.model.errors import BadValue
from reconciler.model.label_types import TypeName
from reconciler.model.quantities import parse_duration, parse_size
from reconciler.model.value import MILLION
from reconciler.repo.documents import fields
from reconciler.repo.documents.notify import Notify
from reconciler.repo.documents.placement import Selectors, Tolerations
from reconciler.repo.documents.pod_settings import PodSettingsSpec
from reconciler.repo.documents.runtime_fields import AllowedMounts, ObjectName, UnixUser
from reconciler.repo.documents.times import TimeZone
from reconciler.repo.patterns import check_pattern
from reconciler.repo.reading.source_file import Null


def _amounts(value: Any) -> int | dict[str, int]:
    if isinstance(value, str):
        return fields.parse_amount(value)
    if isinstance(value, list) or not all(isinstance(each, str) for each in value.values()):
        raise fields.WrongType("a number, or a number for each quota group", value)
    return {fields.check_name(group): fields.parse_amount(each) for group, each in value.items()}


def _quota(value: Any) -> dict[str, int]:
    amounts = _amounts(value)
    return amounts if isinstance(amounts, dict) else {DEFAULT_GROUP: amounts}


def _gpu_time(text: str) -> float:
    """GPU-seconds, from a number of GPU-hours or from a duration on one GPU."""
    try:
        return (
            parse_duration(text)
            if text.strip()[-1:].isalpha()
            else fields.parse_amount(text) * 3600 / MILLION
        )
    except BadValue:
        hint = "Write GPU-hours, like 1 or 0.5, or a time on one GPU, like 30m."
        raise BadValue(f"{text!r} is not an amount of GPU time", hint) from None


def _paths(paths: list[str]) -> list[str]:
    if not paths or any(".." in path.split("/") or "\\" in path for path in paths):
        raise BadValue("these are not paths inside the repo", "Write them like [jobs/team-a/].")
    return paths


_AMOUNTS = WithJsonSchema(
    {"anyOf": [fields.NUMERIC_SCHEMA, {"type": "object", "additionalProperties": fields.NUMERIC_SCHEMA}]}
)
_GpuTime = Annotated[float, fields.from_text(_gpu_time, "a number of GPU-hours"), fields.NUMBER_OR_TEXT]
_HalfLife = Annotated[fields.Duration, fields.above_zero("a half-life of zero would forget past use at once")]

Member = Annotated[
    str,
    fields.matching(people.NAME_PATTERN, "the name of a user's token", people.NAME_HINT),
    WithJsonSchema(fields.SCALAR_SCHEMA | {"pattern": f"^{people.NAME_PATTERN}$"}),
]


class JobDefaults(fields.Section):
    constraints: Selectors = ()
    """Selectors added to every job."""
    tolerations: Tolerations = []
    """Tolerations added to every job."""


class PolicyLabels(fields.Section):
    schedule: fields.LabelKey = "gpu.schedule"
    """The label that shows a node's schedule. Default: gpu.schedule."""
    placement: fields.LabelKey = "gpu.placement"
    """The label that shows a node's placement. Default: gpu.placement."""


def _claim_size(text: str) -> int:
    if not 1 << 20 <= (size := parse_size(text)) <= 1 << 50:
        raise BadValue(f"{text!r} is not a size that a volume can have", "Write it with a unit, like 50Gi.")
    return size


class FolderClaimsSpec(fields.Section):
    size: Annotated[int, fields.from_text(_claim_size, "a size"), fields.NUMBER_OR_TEXT]
    """What each claim asks for, like 50Gi."""
    storage_class_name: ObjectName = ""
    """The StorageClass of the claims. Default: the cluster's default one."""


_LABEL_PAIR = "[A-Za-z0-9][-A-Za-z0-9_./]*=[-A-Za-z0-9_.]*"
_Namespace = Annotated[
    str,
    fields.matching(
        "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?",
        "a namespace",
        "Use up to 63 lower-case letters, digits and '-'.",
    ),
]
_PodSelector = Annotated[
    str,
    fields.matching(
        f"{_LABEL_PAIR}(,{_LABEL_PAIR})*",
        "a selector of Pods",
        "Write KEY=VALUE, or several with commas between.",
    ),
]


class DcgmExporterSpec(fields.Section):
    namespace: _Namespace
    """Where its Pods are, like gpu-operator."""
    selector: _PodSelector = "app=nvidia-dcgm-exporter"
    """Their labels. Default: app=nvidia-dcgm-exporter, as NVIDIA's GPU Operator has it."""
    port: Annotated[int, fields.whole_number(1, 65535), fields.INTEGER_SCHEMA] = 9400
    """Default: 9400."""


class KubernetesSpec(PodSettingsSpec):
    resources: Literal["nvidia", "ack"] = "nvidia"
    """Whose resource names Pods ask for GPUs by: NVIDIA's device plugin or Alibaba's ACK. Default: nvidia."""
    hook_image: fields.Text = ""
    """The image that runs hooks and, if set, checks mounts. It needs sh and nsenter. Default: busybox."""
    folder_claims: FolderClaimsSpec | None = None
    """A volume claim for each working folder, which then follows its job. Default: folders stay on the nodes."""
    dcgm_exporter: DcgmExporterSpec | None = None
    """NVIDIA's DCGM exporter, which tells what the GPUs really do. Default: their use is unknown."""


class FairShareSpec(fields.Section):
    max_work_lost: _GpuTime | None = None
    """The GPU-hours of others' work that a job beyond quota may throw away to start at once. Default: 1."""
    patience: fields.Duration | None = None
    """How long a project is below its fair share before it may throw away more. Default: 1d."""
    half_life: _HalfLife | None = None
    """Past use beyond quota lowers a claim on spare GPUs, and fades by half in this time. Default: off."""


class ClusterSpec(fields.Section):
    """The cluster itself. A repo has exactly one, and stored state belongs to its name."""

    backend: BackendKind | None = None
    """Refuse to apply anywhere else. Default: any."""
    labels: fields.Labels = {}
    """Labels for every managed node."""
    job_defaults: JobDefaults | None = None
    """What is added to every job."""
    fair_share: FairShareSpec | None = None
    """How GPUs beyond the quotas are evened out between projects."""
    time_zone: TimeZone = "UTC"
    """For cron, windows and reservations, like Europe/Berlin. Default: UTC."""
    policy_labels: PolicyLabels | None = None
    """The keys of the labels that a GpuPolicy sets."""
    kubernetes: KubernetesSpec | None = None
    """Settings of the Kubernetes back end. The others ignore them."""


class KeySpec(fields.Section):
    description: fields.Text = ""
    """What the label means. It is shown with errors about it."""
    type: TypeName | None = None
    """What values look like, and how gt and lt compare them. Default: string."""
    unit: Annotated[str, fields.matching("[A-Za-z]+", "a unit", "Use letters only, like gb or gbps.")] = ""
    """For a quantity: the unit of a bare number, like gbps."""
    required: fields.Boolean = False
    """Every pool with nodes must set it, unless agents report it."""
    source: Literal["repo", "agent"] = "repo"
    """With agent, agents report it, so pools need not set it."""
    deprecated: fields.Text = ""
    """Using the key is a warning, with this text as its hint."""
    value_schema: Annotated[Any, WithJsonSchema({"type": ["object", "boolean"]})] = Field(
        None, alias="schema"
    )
    """A JSON Schema that the typed value must pass."""


def _empty_if_null(value: object) -> object:
    return {} if type(value) is Null else value


_Key = Annotated[KeySpec, BeforeValidator(_empty_if_null, json_schema_input_type=KeySpec | None)]


class LabelSchemaSpec(fields.Section):
    """The labels that pools, nodes and constraints may use."""

    unknown_keys: Literal["error", "warn", "allow"] = "warn"
    """What an undeclared key is. The strictest schema wins. Default: warn."""
    key_pattern: Annotated[str, AfterValidator(check_pattern)] = ""
    """A regular expression that every key must match."""
    keys: dict[fields.LabelKey, _Key] = {}
    """The declared keys. Each is declared once in the repo."""


class ProjectSpec(fields.Section):
    """A team's claim on the cluster."""

    quota: Annotated[dict[str, int], PlainValidator(_quota), _AMOUNTS] = {}
    """Guaranteed GPUs in the group default, or by group. Default: 0, or its children's sum."""
    weight: fields.Amount | None = None
    """Its claim on spare GPUs. Default: its quota in the group, or 1 where that is 0."""
    limit: Annotated[int | dict[str, int], PlainValidator(_amounts), _AMOUNTS] | None = None
    """The most GPUs it may use, over all groups or by group."""
    parent: fields.Name = ""
    """The Project that is its department."""
    min_runtime: fields.Duration | None = None
    """Reclaim and priority don't displace its jobs sooner. Default: its parent's, or 0s."""
    idle_timeout: fields.Duration | None = None
    """A job whose GPUs are idle for so long makes way for a waiting one. Default: its parent's, or 0 for never."""
    paths: Annotated[fields.Lines, AfterValidator(_paths)] | None = None
    """The only folders, files or globs that may declare its jobs. They hold nothing else."""
    notify: Notify | None = None
    """Where news of its jobs goes: the name of a secret, or entries with secret and events."""
    run_as: UnixUser = ""
    """The Unix user of its jobs on agents. Default: the agent's default user."""
    members: list[Member] | None = None
    """Who may `run` jobs in it, by their tokens' names. Children don't inherit them. Default: nobody."""
    allowed_mounts: AllowedMounts | None = None
    """What its members' jobs may mount. Default: what the agent allows, and on Kubernetes nothing."""
    max_priority: fields.Count | None = None
    """The highest priority that its jobs may have, and those of the projects below it. Default: any."""
