"""GPU policies: how a node's GPUs are shared, the hooks that set that up, and how a pool rolls out a change."""

from fnmatch import fnmatchcase
from typing import Literal

from reconciler.model.value import Value, digest

SharingMode = Literal["default", "share", "cgpu", "core_mem", "topology", "mig"]
GpuMode = Literal["none", "whole", "memory", "memory+compute", "mig"]
Hook = tuple[str, ...]  # empty: no hook

MODE_TAKEN: dict[SharingMode, GpuMode] = {
    "default": "whole",
    "topology": "whole",
    "share": "memory",
    "cgpu": "memory",
    "core_mem": "memory+compute",
    "mig": "mig",
}
DEFAULT_COMPUTE_POLICY: dict[SharingMode, int] = {"cgpu": 5, "core_mem": 3}
LIMITED_SCHEDULES = ("cgpu", "core_mem")  # those that enforce a shared GPU's limits

MOST_CHECKS = 16  # health checks of one pool
PLACEHOLDER = "<redacted>"  # the first word of a command that has been left out


class Policy(Value, frozen=True):
    """A GpuPolicy with its defaults filled in."""

    name: str = ""  # empty for a pool that names none, and for a policy known only by a node's label
    schedule: SharingMode = "default"
    placement: Literal["binpack", "spread"] | None = None  # set in the sharing modes only
    compute_policy: int | None = None  # set for cgpu and core_mem only
    mig_profiles: tuple[str, ...] = ()  # largest first, so that their order in git means nothing
    setup: Hook = ()
    reset: Hook = ()
    verify: Hook = ()
    hook_timeout: float = 600.0

    @property
    def leaves_nothing_to_undo(self) -> bool:
        return self.schedule == "default" and not self.reset

    def same_setup(self, other: "Policy") -> bool:
        """Whether a node can go from one to the other with no transition."""
        return self == other or (
            self.schedule == other.schedule
            and self.compute_policy == other.compute_policy
            and self.mig_profiles == other.mig_profiles
            and same_hook(self.setup, other.setup)
        )


NO_POLICY = Policy()


class Maintenance(Value, frozen=True):
    id: str
    run: Hook


class HealthCheck(Value, frozen=True):
    """A command that a pool's nodes run again and again."""

    name: str
    run: Hook
    interval: float = 300.0  # from the end of one run to the start of the next
    timeout: float = 60.0

    @property
    def fingerprint(self) -> str:
        """A result counts for as long as this stays the same."""
        return digest((self.name, redact(self.run), self.timeout))


class Window(Value, frozen=True):
    """When a pool's nodes may begin a transition."""

    cron: str
    duration: float


class Rollout(Value, frozen=True):
    """How a pool drains its nodes for a transition, and how many at a time."""

    max_unavailable: int = 1
    max_unavailable_share: int = 0  # millionths of the pool; when set, it replaces the count
    drain_timeout: float = 3600.0
    on_timeout: Literal["hold", "evict"] = "hold"
    ignore_processes: tuple[str, ...] = ()  # names or globs
    lost_after: float | None = 300.0  # the pool's `lostAfter`, here so that it outlives the pool; None: never
    window: Window | None = None

    def ignores(self, process: str) -> bool:
        """Whether `ignoreProcesses` matches this program's path or its base name."""
        names = (process, process.rpartition("/")[2])
        return any(fnmatchcase(name, pattern) for pattern in self.ignore_processes for name in names)


def redact(hook: Hook) -> Hook:
    """Stands for a hook in a snapshot: enough to see that it changed, and no more."""
    return hook if not hook or hook[0] == PLACEHOLDER else (PLACEHOLDER, digest(hook))


def same_hook(one: Hook, other: Hook) -> bool:
    return one == other or redact(one) == redact(other)
