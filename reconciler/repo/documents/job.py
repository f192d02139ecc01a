"""The Job document. The docstrings of fields are what an editor shows."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, WithJsonSchema, WrapValidator

from reconciler.model.errors import BadValue
from reconciler.model.job_variables import GANG
from reconciler.model.mig import PROFILE_NAME
from reconciler.model.mig_cards import PROFILE_NAMES
from reconciler.model.quantities import parse_percent
from reconciler.model.value import MILLION
from reconciler.repo import limits
from reconciler.repo.documents import fields
from reconciler.repo.documents.after import After
from reconciler.repo.documents.notify import Notify
from reconciler.repo.documents.placement import Selectors, SelectorsOrMap, Tolerations
from reconciler.repo.documents.runtime_fields import Image, MountSpec, SourceSpec
from reconciler.repo.documents.times import Cron
from reconciler.repo.suggest import did_you_mean

_SET_BY_US = frozenset(("CUDA_VISIBLE_DEVICES", *GANG))


def _variable(name: str) -> str:
    if not name or "=" in name:
        raise BadValue(f"{name!r} can't be the name of a variable", "Write NAME: value.")
    if name in _SET_BY_US or name.startswith("RECONCILER_"):
        raise BadValue(f"{name} is set for each replica as it starts", "Remove it, or choose another name.")
    return fields.check_argument(name)


class ShellString(list[str]):
    """The arguments that run a command which was typed as one string."""


def _command(value: object, as_program: Callable[[object], list[str]]) -> list[str]:
    if not isinstance(value, str):
        return as_program(value)
    return ShellString(as_program(["sh", "-c", value] if value.strip() else []))


def _gpus(text: str) -> int:
    hint = f"Write a whole number up to {limits.GPUS_IN_NODE:,}. For part of a GPU, write gpuMemory: 50%."
    return fields.parse_whole(text, 0, limits.GPUS_IN_NODE, hint)


def _share(text: str) -> int:
    share = parse_percent(text)
    if not 0 < share <= MILLION:
        raise BadValue(f"{text!r} is out of range", "Write more than 0% and at most 100%.")
    return share


def _gpu_memory(text: str) -> tuple[int, int]:
    """Bytes or millionths, the other being zero."""
    if "%" in text:
        return 0, _share(text)
    if size := fields.parse_memory(text):
        return size, 0
    raise BadValue("a share of a GPU can't be empty", "Write a size like 8Gi, or remove the field.")


def _mig_profile(name: str) -> str:
    if not PROFILE_NAME.fullmatch(name):
        hint = did_you_mean(name, sorted(PROFILE_NAMES), "Write it like 1g.10gb or 1g.10gb+me.")
        raise BadValue(f"{name!r} is not the name of a MIG profile", hint)
    return name


def _axis(values: list[str]) -> list[str]:
    if not values:
        raise BadValue("with no values the matrix would have no jobs", "List at least one value.")
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise BadValue(f"{repeated[0]!r} is listed twice", "Remove one.")
    return values


def _matrix(value: Any) -> Any:
    if isinstance(value, dict) and "maxParallel" in value:
        raise BadValue("maxParallel is not a variable of the matrix", "Put it beside matrix, under spec.")
    return value


Variable = Annotated[str, AfterValidator(lru_cache(maxsize=4096)(_variable))]
_MIG_SCHEMA = {"type": "string", "pattern": f"^{PROFILE_NAME.pattern}$", "examples": sorted(PROFILE_NAMES)}
MigProfile = Annotated[str, AfterValidator(_mig_profile), WithJsonSchema(_MIG_SCHEMA)]
_COMMAND_SCHEMA = {
    "anyOf": [fields.SCALAR_SCHEMA, {"type": "array", "items": fields.TEXT_SCHEMA, "minItems": 1}]
}
_Command = Annotated[fields.Program, WrapValidator(_command), WithJsonSchema(_COMMAND_SCHEMA)]
_PORT_HINT = "Write a name like http; a free port is put in $PORT_HTTP."
_Port = Annotated[str, fields.matching("[A-Za-z][A-Za-z0-9_-]{0,62}", "a port's name", _PORT_HINT)]
_Ports = Annotated[list[_Port], BeforeValidator(fields.as_list), fields.one_or_many({"type": "string"})]
_Axis = Annotated[list[fields.Argument], AfterValidator(_axis)]
_Matrix = Annotated[dict[Variable, _Axis], BeforeValidator(_matrix)]
_Interval = Annotated[fields.Duration, fields.above_zero("the time between checkpoints can't be zero")]
_GpuMemory = Annotated[tuple[int, int], fields.from_text(_gpu_memory, "a size"), fields.NUMBER_OR_TEXT]


class ResourcesSpec(fields.Section):
    gpus: Annotated[int, fields.from_text(_gpus, "a whole number"), fields.INTEGER_SCHEMA] | None = None
    """Whole GPUs. With gpuMemory: how many distinct GPUs to take a share of (default 1)."""
    gpu_memory: _GpuMemory | None = None
    """A share of each GPU's memory, like 8Gi or 46%."""
    gpu_compute: Annotated[int, fields.from_text(_share, "a percentage"), fields.NUMBER_OR_TEXT] = 0
    """A share of each GPU's compute, like 30%. Needs gpuMemory."""
    mig_profile: MigProfile = ""
    """One MIG instance, like 1g.10gb."""
    cpu: fields.Cpu = 0
    """Cores, like 2, 0.5 or 500m."""
    memory: fields.Memory = 0
    """Main memory, like 16Gi."""


class JobSpec(fields.Section):
    """A command to run. Its id is PROJECT/NAME."""

    model_config = ConfigDict(
        json_schema_extra={"anyOf": [{"required": ["command"]}, {"required": ["image"]}]}
    )
    fallbacks = {"project": "PROJECT", "command": "true"}

    project: fields.Name
    """The Project whose quota it uses."""
    command: _Command | None = None
    """A list is run as it is; a string by sh -c. With an image, the default is the image's own."""
    env: dict[Variable, fields.Argument] | None = None
    """Environment variables. Values keep the text that was typed."""
    secrets: dict[Variable, fields.Name] | None = None
    """By variable, the name of one of its project's secrets. The value is never in git."""
    image: Image = ""
    """The container image to run in."""
    mounts: list[MountSpec] | None = None
    """Paths on the node, or PersistentVolumeClaims, that its container can use."""
    source: SourceSpec | None = None
    """A git repository to check out as its working folder."""
    workdir: fields.Argument = ""
    """The folder to run in, on the node or in its container. Default: one of its own."""
    ports: _Ports | None = None
    """Names of ports. For http, a free port is put in $PORT_HTTP."""
    resources: ResourcesSpec | None = None
    """What each replica needs. Default: nothing."""
    replicas: Annotated[int, fields.whole_number(1, limits.REPLICAS), fields.INTEGER_SCHEMA] = 1
    """The size of the gang: all start together, or none. Default: 1."""
    same_label: fields.LabelKey = ""
    """Every replica runs on nodes with one value of this label."""
    matrix: _Matrix | None = None
    """Lists of values by variable. Each combination is a job, with the values in its environment."""
    max_parallel: fields.PositiveCount | None = None
    """The most jobs of the matrix that run at once."""
    constraints: Selectors = ()
    """Selectors that a node must match, like "gpu-type in (a100,h100)"."""
    match_labels: SelectorsOrMap = ()
    """More constraints, as a map of labels or a selector."""
    required_labels: Selectors = ()
    """More constraints, as key=value strings."""
    tolerations: Tolerations | None = None
    """Taints that it may run under: key, key=value, either with :Effect, or Kubernetes' object form."""
    tolerated_taints: Tolerations | None = None
    """Another name for tolerations."""
    priority: Annotated[int, fields.whole_number(-(2**31)), fields.INTEGER_SCHEMA] = 0
    """Its rank within its project, higher first. Default: 0."""
    preemptible: fields.Boolean = True
    """With false it is never displaced, and starts only within its project's quota. Default: true."""
    after: After | None = None
    """The jobs or matrices that must have succeeded before it starts. {job: NAME, when: ended} takes any ending."""
    cron: Cron = ""
    """It runs at these times, in the Cluster's timeZone, like "0 2 * * *"."""
    restart: Literal["never", "on-failure", "always"] = "never"
    """When it runs again after it exits; always makes it a service. Default: never."""
    max_retries: fields.Count | None = None
    """With restart: on-failure, how often it is tried again. Default: 3."""
    timeout: fields.TimeLimit | None = None
    """How long each attempt may run, like 1h30m."""
    checkpoint_every: _Interval | None = None
    """How often it saves its work, like 30m. It must resume from there when it is started again."""
    grace_period: fields.Duration = 30.0
    """The time from SIGTERM to SIGKILL. Default: 30s."""
    notify: Notify | None = None
    """Where news of it goes, besides its Project's: the name of a secret, or entries with secret and events."""
    suspend: fields.Boolean = False
    """With true it is stopped and does not start."""
    run: Annotated[int, fields.whole_number(0, 10**18 - 1), fields.INTEGER_SCHEMA] = 1
    """Raise it to run a finished job again. Default: 1."""
