"""What `usage` reports. These values, as JSON, are its output, so no field has a default.

`gpu_hours` are booked. `measured_hours` is the part of them for which the GPUs' utilisation is known, and
`busy_hours` is that time multiplied by the utilisation. The rest is unknown, and neither busy nor idle.
"""

from reconciler.model.value import Value


class ProjectUsage(Value, frozen=True):
    """A project in one quota group; a department's projects are summed. All amounts but the peak are GPU-hours."""

    project: str
    group: str
    parent: str | None
    gpu_hours: float
    within_quota: float
    over_quota: float
    quota_hours: float  # what it was guaranteed
    peak_gpus: float
    measured_hours: float
    busy_hours: float | None  # None where nothing was measured
    simulated_hours: float  # the part of `measured_hours` that comes from a declared load


class OwnerUsage(Value, frozen=True):
    """One owner's part of a project's own jobs, in one quota group."""

    project: str
    owner: str  # empty for the jobs of the repo
    group: str
    gpu_hours: float
    peak_gpus: float
    measured_hours: float
    busy_hours: float | None
    simulated_hours: float


NOT_MEASURED = (0.0, None, 0.0)
"""The last three fields of those two, until `reports.busy_hours` has filled them in."""


class QueueWaits(Value, frozen=True):
    """A project's waits in the queue, in seconds, as far as they lie in the period."""

    project: str
    waits: int
    still_waiting: int
    median: float
    longest: float
    total: float


class DisplacedJob(Value, frozen=True):
    at: float
    job: str
    claimant: str
    reason: str
    group: str
    gpus: float
    gpu_hours: float  # what the attempt had used when it was told to stop, since its last checkpoint if any


class QuotaChange(Value, frozen=True):
    at: float
    project: str
    group: str
    old: float
    new: float


class Usage(Value, frozen=True):
    since: float  # no earlier than the cluster's first event
    until: float
    projects: tuple[ProjectUsage, ...]
    owners: tuple[OwnerUsage, ...]
    waits: tuple[QueueWaits, ...]
    displacements: tuple[DisplacedJob, ...]
    quota_changes: tuple[QuotaChange, ...]
    warnings: tuple[str, ...]
