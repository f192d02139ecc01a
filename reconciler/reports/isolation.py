"""Warns where members' jobs, which nobody reviews, could read what belongs to other projects."""

from collections.abc import Iterator

from reconciler.model.names import first_few, natural_key
from reconciler.planning.world import World


def isolation_warnings(world: World) -> Iterator[str]:
    """For a server's status. On Kubernetes each job has a Pod of its own."""
    if not any(project.members for project in world.desired.projects.values()):
        return
    if world.target.backend == "local":
        yield "under `serve --local` jobs run as the server's own user, so any member can act as an admin"
    elif world.target.backend == "agents":
        shared = [
            name
            for name, report in world.reports.items()
            if world.goals[name].pool and report.ready and "projects" not in (report.enforces or ())
        ]
        if shared:
            names = first_few(sorted(shared, key=natural_key))
            yield (
                f"members' jobs can read other projects' folders and environment on {names}:"
                " keeping them apart takes an agent that is root and may mount"
            )
