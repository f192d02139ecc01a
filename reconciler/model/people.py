"""Who may do what with a job. The repo decides it, through each Project's `members`.

The rules are applied to each request, with the revision in force, so a member who is removed loses access at once.
"""

import re
from typing import TYPE_CHECKING, Literal, NamedTuple

from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs import Job, project_of

if TYPE_CHECKING:  # every client needs `Forbidden`
    from reconciler.model.desired import DesiredState

CallerRole = Literal["plan", "read", "user", "admin"]

NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9_.@+-]{0,99}"
"""Of a person, and so of any token. It admits Unix users and mail addresses, and case matters."""
NAME_HINT = "Use up to 100 letters, digits, '-', '_', '.', '@' and '+', starting with a letter or digit."


def is_name(text: str) -> bool:
    return re.fullmatch(NAME_PATTERN, text) is not None


class Forbidden(ReconcilerError):
    """The caller is known, and may not do this."""


class Caller(NamedTuple):
    """Who asks. Without a server, whoever can open the state is an admin."""

    name: str
    role: CallerRole

    def projects(self, desired: "DesiredState") -> list[str]:
        """Those of which it is a member."""
        return [name for name, project in desired.projects.items() if self.name in project.members]

    def is_member(self, desired: "DesiredState", project: str) -> bool:
        return project in desired.projects and self.name in desired.projects[project].members

    def may_look_inside(self, desired: "DesiredState", project: str) -> bool:
        """At the command, env and output of the project's jobs."""
        return self.role in ("read", "admin") or (self.role == "user" and self.is_member(desired, project))

    def require_member(self, desired: "DesiredState", project: str) -> None:
        """To run a job in the project, or to read its jobs' files. An admin counts as a member of all."""
        if self.role != "admin" and not (self.role == "user" and self.is_member(desired, project)):
            raise Forbidden(
                f"{self.name or 'this token'} is not a member of the project {project!r}",
                "The Project's `members` in the cluster repo lists who is.",
            )

    def require_control(self, desired: "DesiredState", job_id: str, job: Job | None) -> None:
        """To cancel or retry the job, or to open a shell or a port in it. `job` is None once it is removed."""
        self.require_member(desired, project_of(job_id))
        if self.role != "admin" and (job is None or job.owner not in ("", self.name)):
            whose = f"belongs to {job.owner}" if job else "has been removed"
            raise Forbidden(f"{job_id} {whose}", "Only its owner or an admin may do this.")
