"""The supervisor's entry point: it detaches, claims its run, runs the command, and records how it ended.

The agent waits for standard error to close, which happens once the command, or a slow step before it, has started.
"""

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from reconciler.agent.exit_pipe import wake_reader
from reconciler.agent.supervisor import files, logs, processes
from reconciler.agent.supervisor.container import Container
from reconciler.agent.supervisor.files import Json
from reconciler.agent.supervisor.launch import launch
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
        end = launch(folder, spec, tree, watch, steps, _detach, lambda: wake_reader(Path(spec["doorbell"])))
    except Stopped as stopped:
        end = stopped.end
    except Failed as failure:
        end, cause_is_logged = {"state": "refused", "message": failure.message}, failure.logged
    os.close(output)
    select.select([log_finished], [], [], _LAST_OUTPUT_SECONDS)
    if cause_is_logged:
        end["message"] += f": {_logged_cause(spec)}"
    return end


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
