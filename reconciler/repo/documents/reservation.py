"""The Reservation document."""

from reconciler.repo.documents import fields
from reconciler.repo.documents.placement import Selectors
from reconciler.repo.documents.times import Time


class ReservationSpec(fields.Section):
    """GPUs that a project is guaranteed for a time, besides its quota and ahead of other projects' quotas."""

    fallbacks = {"project": "PROJECT", "gpus": "1", "start": "2000-01-01", "end": "2000-01-02"}

    project: fields.Name
    """The Project, or the department, whose jobs may use it."""
    gpus: fields.PositiveCount
    """How many GPUs."""
    start: Time
    """Like 2027-01-04 09:00, in the Cluster's timeZone, or with an offset."""
    end: Time
    """Likewise. Its end stops no job."""
    constraints: Selectors = ()
    """Selectors that the GPUs' nodes must match. Default: any node."""
