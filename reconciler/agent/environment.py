"""The variables that replicas and hooks are given."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from reconciler.agent.launcher import inherited_environment
from reconciler.agent.settings import AgentSettings
from reconciler.agent.users import User
from reconciler.model.job_variables import torchrun_defaults, trusted_variables
from reconciler.wire.assignment import Start

_HARMLESS = ("PATH", "LD_LIBRARY_PATH", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "CUDA_HOME")


def inherited_by_job(settings: AgentSettings | None, user: User, own_folder: Path) -> dict[str, str]:
    """An agent's environment may hold credentials, so its jobs get only what is listed."""
    ours = inherited_environment()
    if settings is None:
        return ours
    home = str(own_folder)
    with suppress(OSError):
        if user.home and Path(user.home).stat().st_uid == user.uid:
            home = user.home
    passed = {name: ours[name] for name in (*_HARMLESS, *settings.pass_env) if name in ours}
    return {"PATH": os.defpath, "HOME": home, "USER": user.name, "LOGNAME": user.name} | passed


def for_replica(
    node: str,
    start: Start,
    rank: int,
    master_port: int,
    ports: Mapping[str, int],
    inherited: Mapping[str, str],
) -> dict[str, str]:
    """Later wins: what it inherits, our defaults, its `env` and secrets, and what it must be able to trust."""
    trusted = trusted_variables(
        job=start.job,
        node=node,
        attempt=start.attempt,
        rank=rank,
        replicas=start.replicas,
        master=(start.master.address, master_port),
        ports=ports,
    )
    return {
        "PYTHONUNBUFFERED": "1",
        **inherited,
        **torchrun_defaults(trusted, len(start.gpus)),
        **start.launch.env,
        **start.secrets,
        **trusted,
    }
