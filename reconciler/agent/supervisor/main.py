"""How a supervisor starts: it detaches, claims its run, starts the command, and in the end records the end.

Standard error stays open until the command has started; that is what the agent waits for.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from reconciler.agent.supervisor import files, logs, processes
from reconciler.agent.supervisor.files import Json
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
    end = _run(folder, spec, tree, watch, *pipes) if pipes else _take_over(folder, tree, watch)
    _record_end(folder, end)
    _ring(spec["doorbell"])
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
    claim = _identity(os.getpid()) | {key: spec[key] for key in ("token", "mpsPipes", "masterPort", "ports")}
    if not files.create(folder / files.CLAIM, files.encode(claim)):
        os._exit(0)
    if reason := watch.reason_to_stop():
        return {"state": "exited", **reason}
    with suppress(OSError):
        (folder / _SPARE).write_bytes(os.urandom(_SPARE_BYTES))
    tree.catch_orphans()
    try:
        command = subprocess.Popen(
            spec["command"],
            env=spec["env"] | {processes.MARKER: spec["token"]},
            cwd=spec["workdir"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    except (OSError, ValueError) as error:
        end = _failed_start(error, spec)
        os.write(output, f"reconciler: {end['message']}\n".encode(errors="replace"))
    else:
        identity = _identity(command.pid)
        tree.remember(command.pid, identity["started"])
        with suppress(OSError):
            files.replace(folder / files.MAIN, files.encode(identity))
        _detach()
        end = watch.follow_command()
    os.close(output)
    select.select([log_finished], [], [], _LAST_OUTPUT_SECONDS)
    return end


def _failed_start(error: Exception, spec: Json) -> Json:
    cause = getattr(error, "strerror", None) or str(error)
    if isinstance(error, BlockingIOError):
        return {"state": "refused", "message": f"can't start another process: {cause}"}
    if getattr(error, "filename", None) == spec["workdir"] != spec["command"][0]:
        message = f"can't enter the working folder {spec['workdir']!r}: {cause}"
    else:
        message = f"can't run {spec['command'][0]!r}: {cause}"
    code = 127 if isinstance(error, FileNotFoundError) else 126
    return {"state": "exited", "exitCode": code, "message": message}


def _take_over(folder: Path, tree: Tree, watch: Watch) -> Json:
    files.replace(folder / files.HEIR, files.encode(_identity(os.getpid())))
    if command := files.read(folder / files.MAIN):
        tree.remember(command["pid"], command["started"])
    _detach()
    return watch.follow_orphans()


def _identity(pid: int) -> Json:
    process = processes.find(pid)
    return {"pid": pid, "started": process.started if process else "", "boot": processes.boot_id()}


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


def _ring(doorbell: str) -> None:
    with suppress(OSError):
        os.write(os.open(doorbell, os.O_WRONLY | os.O_NONBLOCK), b"\n")


def _detach() -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(nowhere, standard)
    os.close(nowhere)
