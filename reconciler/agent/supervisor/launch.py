"""Runs a claimed run to its end: prepares its folder, checks out its source, starts its command or container."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from subprocess import SubprocessError
from typing import Any

from reconciler.agent.supervisor import processes, user
from reconciler.agent.supervisor.container import Container
from reconciler.agent.supervisor.files import Json
from reconciler.agent.supervisor.source import check_out
from reconciler.agent.supervisor.steps import Failed, Steps
from reconciler.agent.supervisor.tree import Tree
from reconciler.agent.supervisor.watch import Watch


def launch(
    folder: Path,
    spec: Json,
    tree: Tree,
    watch: Watch,
    steps: Steps,
    detach: Callable[[], None],
    wake_agent: Callable[[], None],
) -> Json:
    """It calls `detach` before anything slow, since the agent waits until then."""
    env = spec["env"] | {processes.MARKER: spec["token"]}
    as_the_job: dict[str, Any] = {"cwd": spec["workdir"]}
    if not spec["container"]:  # a runtime leaves helpers behind that other containers need
        tree.catch_orphans()
    if who := spec["user"]:
        as_the_job = {"preexec_fn": partial(user.become, who, spec["workdir"])}
    try:
        if who and Path(who["folder"]).lstat().st_uid != who["uid"]:
            detach()
            user.hand_over(who)
        if spec["source"]:
            detach()
            check_out(folder, spec["source"], steps, env, **as_the_job)
            wake_agent()  # the other ranks wait for the commit
    except (OSError, RecursionError) as error:
        raise Failed(f"can't prepare its working folder: {error}") from error
    if spec["container"]:
        detach()
        return Container(spec["runtime"], spec["token"], tree, watch).run(spec["container"], steps)
    steps.check()
    try:
        steps.start(spec["command"], env, **as_the_job)
    except SubprocessError as error:
        raise Failed(f"can't become the user {who['name']}") from error
    except (OSError, ValueError) as error:
        end = _failed_start(error, spec)
        steps.say(end["message"])
        return end
    detach()
    return watch.follow_command()


def _failed_start(error: Exception, spec: Json) -> Json:
    cause = getattr(error, "strerror", None) or str(error)
    if isinstance(error, BlockingIOError):
        return {"state": "refused", "message": f"can't start another process: {cause}"}
    if isinstance(error, OSError) and error.filename == spec["workdir"] != spec["command"][0]:
        message = user.cant_enter(spec["workdir"], error)
    else:
        message = f"can't run {spec['command'][0]!r}: {cause}"
    code = 127 if isinstance(error, FileNotFoundError) else 126
    return {"state": "exited", "exitCode": code, "message": message}
