"""The supervisor's entry point: it detaches, marks the run as taken, runs the command, and records how it ended.

The agent waits for standard error to close, which happens once the command, or a slow step before it, has started.
"""

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import SubprocessError
from typing import Any

from reconciler.agent.exit_pipe import wake_reader
from reconciler.agent.supervisor import files, logs, processes, user
from reconciler.agent.supervisor.container import Container
from reconciler.agent.supervisor.files import Json
from reconciler.agent.supervisor.source import check_out
from reconciler.agent.supervisor.steps import Failed, Steps, Stopped
from reconciler.agent.supervisor.tree import Tree
from reconciler.agent.supervisor.watch import Watch

_LAST_OUTPUT_SECONDS = 2.0  # a process outside the run may hold the pipe for ever
_SPARE, _SPARE_BYTES = ".spare", 16 << 10  # given up in the end, to make room for the exit code


def main(folder: Path) -> None:
    spec = json.load(sys.stdin)
    pipes = _start_log_keeper(Path(spec["logs"]), spec["segmentBytes"]) if "command" in spec else None
    if os.fork():
        os._exit(0)
    tree = Tree(spec["token"])
    watch = Watch(folder, tree, spec["mpsPipes"])
    end = _run(folder, spec, tree, watch, *pipes) if pipes else _take_over(folder, spec, tree, watch)
    _record_end(folder, end)
    wake_reader(Path(spec["doorbell"]))
    os._exit(0)


def _start_log_keeper(folder: Path, segment_bytes: int) -> tuple[int, int]:
    """A process of its own, so that a job doesn't die of a broken pipe when its supervisor is killed."""
    source, output = os.pipe()
    finished, finishing = os.pipe()
    if not os.fork():
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        os.close(output)
        _detach()
        logs.keep(source, folder, segment_bytes)
        os._exit(0)
    os.close(source)
    os.close(finishing)
    return output, finished


def _run(folder: Path, spec: Json, tree: Tree, watch: Watch, output: int, log_finished: int) -> Json:
    claimed = {key: spec[key] for key in ("token", "mpsPipes", "masterPort", "ports", "runtime")}
    if not files.create(folder / files.CLAIM, files.encode(processes.identity(os.getpid()) | claimed)):
        os._exit(0)
    if reason := watch.reason_to_stop():
        return {"state": "exited", **reason}
    with suppress(OSError):
        (folder / _SPARE).write_bytes(os.urandom(_SPARE_BYTES))
    steps, cause_is_logged = Steps(folder, tree, watch, output), False
    if spec["user"]:
        with suppress(OSError):
            os.fchown(output, spec["user"]["uid"], -1)  # or the job couldn't open /dev/stdout
    try:
        end = _launch(folder, spec, tree, watch, steps)
    except Stopped as stopped:
        end = stopped.end
    except Failed as failure:
        end, cause_is_logged = {"state": "refused", "message": failure.message}, failure.logged
    os.close(output)
    select.select([log_finished], [], [], _LAST_OUTPUT_SECONDS)
    if cause_is_logged:
        end["message"] += f": {_logged_cause(spec)}"
    return end


def _launch(folder: Path, spec: Json, tree: Tree, watch: Watch, steps: Steps) -> Json:
    """Prepares the folder and the source, and runs the command or container. It detaches before anything slow."""
    env = spec["env"] | {processes.MARKER: spec["token"]}
    as_the_job: dict[str, Any] = {"cwd": spec["workdir"]}
    if not spec["container"]:  # a runtime leaves helpers behind that other containers need
        tree.catch_orphans()
    if who := spec["user"]:
        as_the_job = {"preexec_fn": partial(user.become, who, spec["workdir"])}
    try:
        if who and Path(who["folder"]).lstat().st_uid != who["uid"]:
            _detach()
            user.hand_over(who)
        if spec["source"]:
            _detach()
            check_out(folder, spec["source"], steps, env, **as_the_job)
            wake_reader(Path(spec["doorbell"]))  # the other ranks wait for the commit
    except (OSError, RecursionError) as error:
        raise Failed(f"can't prepare its working folder: {error}") from error
    if spec["container"]:
        _detach()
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
    _detach()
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


def _logged_cause(spec: Json) -> str:
    """It goes into events, which more people can read than logs."""
    text = logs.tail(Path(spec["logs"]), logs.CHUNK_BYTES)
    secrets = {line.strip() for name in spec["secretNames"] for line in spec["env"][name].splitlines()}
    for secret in sorted(secrets - {""}, key=len, reverse=True):
        text = text.replace(secret, "***")
    return logs.cause_in(text)


def _take_over(folder: Path, spec: Json, tree: Tree, watch: Watch) -> Json:
    files.replace(folder / files.HEIR, files.encode(processes.identity(os.getpid())))
    if (command := files.read(folder / files.MAIN)) and not spec["rebooted"]:
        tree.remember(command["pid"], command["started"])
    _detach()
    if not spec["runtime"]:
        return watch.follow_orphans()
    container = Container(spec["runtime"], spec["token"], tree, watch)
    if not spec["rebooted"]:
        return container.follow()
    container.remove()
    return {"state": "vanished", "message": "the machine restarted"}


def _record_end(folder: Path, end: Json) -> None:
    data = files.encode(end | {"endedAt": time.time()})
    while folder.exists():
        try:
            (folder / _SPARE).unlink(missing_ok=True)
            files.create(folder / files.END, data)
            return
        except OSError:  # a full disk: nobody else knows the exit code, so hold on to it
            _detach()
            time.sleep(1)


def _detach() -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(nowhere, standard)
    os.close(nowhere)
