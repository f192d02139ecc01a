"""What jobs seem to do on a simulated node's GPUs."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from reconciler.model.value import Value


class JobLoad(Value, frozen=True):
    jobs: str  # a glob: of ids if it has a slash, else of names
    utilisation: float  # of each of a job's GPUs, from 0 to 1
    gpu_memory: int | None = None  # bytes of each


def load_of(load: Iterable[JobLoad], job: str) -> JobLoad | None:
    """The first that matches."""
    name = job.partition("/")[2]
    return next((each for each in load if fnmatchcase(job if "/" in each.jobs else name, each.jobs)), None)
