"""What a member's job may not ask for, since nobody reviews it.

On agents the machine's owner limits mounts, and a job has only its Unix user's rights. Kubernetes has neither limit:
a Pod that mounts a node's path, as the user that its own image names, is root on that node, and any claim of the
namespace may hold another project's data. So there a mount has to be in the Project's `allowedMounts`.

A source must be listed itself. A path below it won't do: whoever can write there can make it a link to `/`.
"""

from collections.abc import Iterator

from reconciler.model.desired import AllowedMount, BackendKind, DesiredState
from reconciler.model.jobs import Job, Launch, Mount
from reconciler.model.people import Forbidden


def refuse_unreviewed(job: Job, desired: DesiredState, backend: BackendKind) -> None:
    """For a job that a user submits. An admin's is not checked."""
    allowed = desired.projects[job.project].allowed_mounts
    if allowed is None and backend != "kubernetes":
        return
    for mount in _mounts(job.launch, backend):
        what = f"the claim {mount.claim}" if mount.claim else f"the node's {mount.source}"
        listed = [each for each in allowed or () if _is_the_same(each, mount)]
        if not listed:
            raise Forbidden(
                f"members of {job.project} may not mount {what}",
                "An administrator can add it to the Project's `allowedMounts`.",
            )
        if not mount.read_only and all(each.read_only for each in listed):
            raise Forbidden(f"members of {job.project} may only read {what}", "Mount it read-only.")
        settings = desired.cluster.kubernetes
        if backend == "kubernetes" and not mount.claim and not (settings and settings.hook_image):
            raise Forbidden(
                f"to mount {what}, the job's own image would be shown all of the node's files",
                "An administrator can set the Cluster's `kubernetes.hookImage`, which is then used for that.",
            )


def _mounts(launch: Launch, backend: BackendKind) -> Iterator[Mount]:
    yield from launch.mounts
    if backend == "kubernetes":
        from reconciler.backends.kubernetes.volumes import repo_on_the_node

        yield from repo_on_the_node(launch)


def _is_the_same(allowed: AllowedMount, mount: Mount) -> bool:
    if mount.claim:
        return allowed.claim == mount.claim
    return bool(allowed.source) and allowed.source.rstrip("/") == mount.source.rstrip("/")
