"""The supervisor's entry point: it marks the run as taken, runs the command, and records how it ended.

The agent waits for standard error to close, which happens once the command, or a slow step before it, has started.
"""

import errno
import json
import os
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import SubprocessError
from typing import Any

from reconciler.agent.exit_pipe import wake_reader
from reconciler.agent.supervisor import files, logs, processes, user
from reconciler.agent.supervisor.cgroup import JobCgroup, paths_for
from reconciler.agent.supervisor.container import Container
from reconciler.agent.supervisor.exec_socket import ExecSocket
from reconciler.agent.supervisor.files import Json
from reconciler.agent.supervisor.source import check_out
from reconciler.agent.supervisor.steps import Failed, Steps, Stopped
from reconciler.agent.supervisor.takeover import take_over
from reconciler.agent.supervisor.tree import Tree
from reconciler.agent.supervisor.watch import Watch

_LAST_OUTPUT_SECONDS = 2.0  # a process outside the run may hold the pipe for ever
_TOO_SLOW: Json = {
    "state": "refused",
    "message": "pulling its image or checking out its source took too long",
}
_SPARE, _SPARE_BYTES = ".spare", 16 << 10  # given up in the end, to make room for the exit code


def main() -> None:
    spec = json.load(sys.stdin)
    folder = Path(spec.get("runFolder") or sys.argv[1])
    if "command" in spec:
        _start(folder, spec)
    else:
        _inherit(folder, spec)
    os._exit(0)


def _start(folder: Path, spec: Json) -> None:
    """Splits into the deputy, which keeps the log, and its child, the supervisor. Either can do both jobs."""
    source, output = os.pipe()
    log_finished, finishing = os.pipe()
    spec["cgroups"] = paths_for(spec.get("cgroup"), spec["token"])
    orphans = Tree(spec["token"])
    if not spec["container"]:  # a runtime leaves helpers behind that other containers need
        orphans.catch_orphans()
    deputy = processes.identity(os.getpid()) if orphans.catches_orphans else None
    if supervisor := os.fork():
        os.close(output)
        watch = Watch(folder, orphans, spec["mpsPipes"], _cgroup(spec))
        _detach()
        copier = threading.Thread(target=_keep_log, args=(spec, source, finishing))
        copier.start()
        os.waitpid(supervisor, 0)
        is_ours = files.read(folder / files.CLAIM).get("token") == spec["token"]
        if deputy and is_ours and not (folder / files.END).exists():
            watch.execs = ExecSocket.open(folder, spec, orphans)
            end = take_over(folder, spec, orphans, watch, _detach)
            copier.join(_LAST_OUTPUT_SECONDS)
            _record_end(folder, spec, end)
        copier.join()
        return
    os.close(finishing)
    tree = Tree(spec["token"])
    watch = Watch(folder, tree, spec["mpsPipes"], _cgroup(spec))
    claim = {key: spec[key] for key in ("token", "mpsPipes", "masterPort", "ports", "runtime", "cgroups")}
    claim |= processes.identity(os.getpid()) | {"deputy": deputy, "initStarted": processes.init_started()}
    if files.create(folder / files.CLAIM, files.encode(claim)):
        standby = threading.Thread(
            target=_keep_log_after_deputy, args=(spec, source, log_finished), daemon=True
        )
        standby.start()
        watch.execs = ExecSocket.open(folder, spec, tree)
        _record_end(folder, spec, _run(folder, spec, tree, watch, output, standby))


def _cgroup(spec: Json) -> JobCgroup:
    return JobCgroup(spec.get("cgroups", {}))  # an agent of the last release may have started us


def _keep_log(spec: Json, source: int, finishing: int) -> None:
    """In the deputy, so that a job doesn't die of a broken pipe when its supervisor is killed."""
    logs.keep(source, Path(spec["logs"]), spec["segmentBytes"])
    os.close(finishing)


def _keep_log_after_deputy(spec: Json, source: int, log_finished: int) -> None:
    """Nothing is left to copy, unless the deputy was killed."""
    os.read(log_finished, 1)
    logs.keep(source, Path(spec["logs"]), spec["segmentBytes"])


def _inherit(folder: Path, spec: Json) -> None:
    tree = Tree(spec["token"])
    watch = Watch(folder, tree, spec["mpsPipes"], _cgroup(spec))
    files.replace(folder / files.HEIR, files.encode(processes.identity(os.getpid())))
    _record_end(folder, spec, take_over(folder, spec, tree, watch, _detach))


def _run(folder: Path, spec: Json, tree: Tree, watch: Watch, output: int, log: threading.Thread) -> Json:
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
        end = _TOO_SLOW if stopped.end.get("timedOut") else stopped.end
    except Failed as failure:
        end, cause_is_logged = {"state": "refused", "message": failure.message}, failure.logged
    os.close(output)
    log.join(_LAST_OUTPUT_SECONDS)
    if cause_is_logged:
        end["message"] += f": {_logged_cause(spec)}"
    return end


def _launch(folder: Path, spec: Json, tree: Tree, watch: Watch, steps: Steps) -> Json:
    """Prepares the folder and the source, and runs the command or container. It detaches before anything slow."""
    env = spec["env"] | {processes.MARKER: spec["token"]}
    as_the_job: dict[str, Any] = {"cwd": spec["workdir"]}
    if not spec["container"]:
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
    for kind, cause in watch.cgroup.create(spec.get("cgroup", {})).items():
        if kind == "gpus":
            raise Failed(f"can't keep it from the other jobs' GPUs: {cause}")
        steps.say(f"its {kind} isn't enforced: {cause}")
    if spec["container"]:
        _detach()
        return Container(spec["runtime"], spec["token"], tree, watch).run(spec["container"], steps)
    if spec.get("detachesEarly"):
        _detach()
    steps.check()
    try:
        steps.start(spec["command"], env, cgroup=watch.cgroup, **as_the_job)
    except SubprocessError as error:
        failed = [f"become the user {who['name']}"] if who else []
        failed += ["join its cgroup"] if "gpus" in spec["cgroups"] else []
        raise Failed(f"can't {' or '.join(failed) or 'start its command'}") from error
    except (OSError, ValueError) as error:
        end = _failed_start(user.true_cause(error, spec["command"][0], env), spec)
        steps.say(end["message"])
        return end
    _detach()
    return watch.follow_command()


def _failed_start(error: Exception, spec: Json) -> Json:
    cause = getattr(error, "strerror", None) or str(error)
    if isinstance(error, BlockingIOError) or getattr(error, "errno", None) == errno.ENOSPC:
        return {"state": "refused", "message": f"can't start another process: {cause}"}
    if isinstance(error, OSError) and error.filename == spec["workdir"] != spec["command"][0]:
        message = user.cant_enter(spec["workdir"], error)
    else:
        message = f"can't run {_masked(spec['command'][0], spec)!r}: {cause}"
    code = 127 if isinstance(error, FileNotFoundError) else 126
    return {"state": "exited", "exitCode": code, "message": message}


def _logged_cause(spec: Json) -> str:
    return logs.cause_in(_masked(logs.tail(Path(spec["logs"]), logs.CHUNK_BYTES), spec))


def _masked(text: str, spec: Json) -> str:
    """For events, which more people can read than logs."""
    secrets = {line.strip() for name in spec["secretNames"] for line in spec["env"][name].splitlines()}
    for secret in sorted(secrets - {""}, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _record_end(folder: Path, spec: Json, end: Json) -> None:
    data = files.encode(end | {"endedAt": time.time()})
    _cgroup(spec).remove()
    while folder.exists():
        try:
            (folder / _SPARE).unlink(missing_ok=True)
            files.create(folder / files.END, data)
            wake_reader(Path(spec["doorbell"]))
            return
        except OSError:  # a full disk: nobody else knows the exit code, so hold on to it
            _detach()
            time.sleep(1)


def _detach() -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(nowhere, standard)
    os.close(nowhere)
