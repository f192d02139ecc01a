"""Which Unix user a job runs as.

Projects with no `runAs` all have the default user, and several may name the same `runAs`. Each of those gets a group
id of its own: Linux lets a process read another's environment, memory and files under /proc only if their users and
their groups are both the same. A project that has its user to itself keeps that user's group. Other projects' folders
are hidden from it all the same, since one of them may be given its user while it runs.
"""

import os
import pwd
from functools import cache
from typing import NamedTuple

from reconciler.agent.runs import StartRefused
from reconciler.agent.settings import AgentSettings
from reconciler.agent.supervisor import privileges
from reconciler.model.value import digest

_PROJECT_GROUPS = range(0x7000_0000, 0x7FFE_0000)  # ids that neither distributions nor systemd hand out


class User(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    is_confined: bool = False  # other projects' folders are hidden from it


def changes_user(settings: AgentSettings | None) -> bool:
    """A root agent always does, since a job's folder may have been another user's. The local back end never does."""
    return settings is not None and os.geteuid() == 0


@cache
def can_keep_projects_apart() -> bool:
    return privileges.may(privileges.MOUNT) and not privileges.is_in_a_user_namespace()


def user_for(project: str, run_as: str, settings: AgentSettings | None, *, is_shared: bool = False) -> User:
    """`is_shared` says that another project has the same `runAs`."""
    if settings is None:
        return _ourselves()
    if os.geteuid() != 0:
        us = _ourselves()
        if run_as and _named(run_as).uid != us.uid:
            raise StartRefused(
                f"its project has runAs: {run_as}, and an agent that runs as {us.name} can't change user"
            )
        return us
    user = _named(run_as or settings.default_user)
    if user.uid == 0 and not run_as:
        raise StartRefused("the agent's default user is root, and only runAs may ask for that")
    if user.uid == 0 and not settings.allow_root:
        raise StartRefused(
            f"its project has runAs: {run_as}, and this agent doesn't allow jobs to run as root"
        )
    if user.uid == 0 or not can_keep_projects_apart():
        return user
    if not is_shared and run_as not in ("", settings.default_user):
        return user._replace(is_confined=True)
    own_group = _PROJECT_GROUPS[int(digest(project), 16) % len(_PROJECT_GROUPS)]
    return user._replace(gid=own_group, is_confined=True)


def _named(name: str) -> User:
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise StartRefused(f"the node has no user {name!r} to run it as") from None
    return User(name, entry.pw_uid, entry.pw_gid, os.getgrouplist(name, entry.pw_gid), entry.pw_dir)


def _ourselves() -> User:
    uid = os.geteuid()
    try:
        entry = pwd.getpwuid(uid)
        name, home = entry.pw_name, entry.pw_dir
    except KeyError:
        name, home = str(uid), ""
    return User(name, uid, os.getegid(), os.getgroups(), os.environ.get("HOME", home))
