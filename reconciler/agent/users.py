"""Which Unix user a job runs as."""

import os
import pwd
from typing import NamedTuple

from reconciler.agent.runs import StartRefused
from reconciler.agent.settings import AgentSettings


class User(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str


def user_for(run_as: str, settings: AgentSettings | None) -> User:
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
    return user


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
