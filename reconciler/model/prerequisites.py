"""What a back end knows in advance of whether a job can start."""

from collections.abc import Callable
from typing import Literal

from reconciler.model.jobs import Job, Request
from reconciler.model.quantities import format_cpu, format_size
from reconciler.model.value import Value, digest

_FORMATS: dict[str, Callable[[int], str]] = {"cpu": format_cpu, "memory": format_size, "gpus": str}


def secret_key(project: str, name: str) -> str:
    """A hash, so that a snapshot names no secret."""
    return digest((project, name))


class RequestBound(Value, frozen=True):
    """How much of a resource one replica may ask for, in the units of `Request`."""

    resource: Literal["cpu", "memory", "gpus"]  # whole GPUs only
    source: str  # what sets it, like "the LimitRange small"
    least: int = 0
    most: int | None = None  # below `least` where no amount is allowed

    def violation(self, request: Request) -> str:
        if self.resource == "gpus" and request.mode != "whole":
            return ""
        amount, show = getattr(request, self.resource), _FORMATS[self.resource]
        if self.most is not None and self.most < self.least:
            return f"no Pod of ours can meet the rules for {self.resource} in {self.source}"
        if amount < self.least:
            allowed = f"at least {show(self.least)}"
        elif self.most is not None and amount > self.most:
            allowed = f"at most {show(self.most)}"
        else:
            return ""
        return f"resources.{self.resource} is {show(amount)}, and must be {allowed} under {self.source}"


class Prerequisites(Value, frozen=True):
    secrets: dict[str, float] | None = None  # by `secret_key`, when each was last set; None: not known
    has_unlisted_secrets: bool = False  # others may be set too, so none is known to be missing
    bounds: tuple[RequestBound, ...] = ()
    loses_folders: bool = False  # a job that saves its work in its folder would lose it with its Pod
    # Where working folders are on volume claims, those that can't follow their jobs everywhere. By the job's serial,
    # the nodes that can reach the folder, besides those that it was last used on.
    staying_folders: dict[int, tuple[str, ...]] | None = None

    def unmet(self, job: Job) -> str:
        """Why the job's start would be refused on any node; empty where no cause is known."""
        for name in job.launch.secrets.values():
            if self.lacks_secret(job.project, name):
                return f"the secret {job.project}/{name} is not set"
        for bound in self.bounds:
            if violation := bound.violation(job.terms.request):
                return violation
        return ""

    def lacks_secret(self, project: str, name: str) -> bool:
        """False where that isn't known."""
        if self.secrets is None or self.has_unlisted_secrets:
            return False
        return secret_key(project, name) not in self.secrets

    def secrets_set_at(self, job: Job) -> float:
        """When one of the job's secrets was last set; 0 where none is known to be."""
        keys = (secret_key(job.project, name) for name in job.launch.secrets.values())
        return max(((self.secrets or {}).get(key, 0.0) for key in keys), default=0.0)
