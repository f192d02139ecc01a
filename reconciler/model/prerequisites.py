"""What a back end knows in advance of whether a job can start."""

from reconciler.model.jobs import Job
from reconciler.model.value import Value, digest


def secret_key(project: str, name: str) -> str:
    """A hash, so that a snapshot names no secret."""
    return digest((project, name))


class Prerequisites(Value, frozen=True):
    secrets: dict[str, float] | None = None  # by `secret_key`, when each was last set; None: not known

    def unmet(self, job: Job) -> str:
        """Why the job's start would be refused on any node; empty where no cause is known."""
        if self.secrets is not None:
            for name in job.launch.secrets.values():
                if secret_key(job.project, name) not in self.secrets:
                    return f"the secret {job.project}/{name} is not set"
        return ""

    def secrets_set_at(self, job: Job) -> float:
        """When one of the job's secrets was last set; 0 where none is known to be."""
        keys = (secret_key(job.project, name) for name in job.launch.secrets.values())
        return max(((self.secrets or {}).get(key, 0.0) for key in keys), default=0.0)
