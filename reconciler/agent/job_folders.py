"""The working folders and logs that jobs have left on one machine: finds, measures and removes them for `gc`.

Which jobs are long gone is for the records to say, by id and serial, so a folder that only looks like a job's is never
touched. The machine only refuses what would do harm in any case.
"""

import os
import re
import stat
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from reconciler.agent import disk
from reconciler.agent.replicas import LOGS, RUNS
from reconciler.agent.runs import SupervisedRun
from reconciler.model.folders import JobFolder
from reconciler.wire.folders import FolderAnswer, FolderRequest

_WORKING_FOLDER = re.compile(r".+\.([0-9]+)(\.before-[0-9]+)?")  # or a copy that was set aside


class JobFolders:
    """The folders below `work`, and the logs of the nodes that share it. `name` is what a report calls the machine."""

    def __init__(self, name: str, work: Path, node_folders: Sequence[Path]) -> None:
        self._name = name
        self._work = work
        self._node_folders = node_folders

    def answer(self, asked: FolderRequest) -> FolderAnswer:
        """It may take minutes."""
        try:
            paths = self._find()
            in_use, mounts = self._in_use(), disk.mount_points()
        except OSError as error:
            return FolderAnswer(asked.id, problem=f"can't read {error.filename}: {error.strerror}")
        if not asked.serials:
            return FolderAnswer(asked.id, tuple(sorted(paths)))
        done, problem = [], ""
        for serial, job in zip(asked.serials, asked.jobs, strict=True):
            folder = disk.working_folder(self._work, job, serial)
            aside = disk.set_aside(folder, "")
            known = [folder, disk.lock_of(folder), disk.upload_note_of(folder)]
            known += sorted(path for path in paths.get(serial, ()) if str(path).startswith(str(aside)))
            known += [node / LOGS / str(serial) for node in self._node_folders]
            if not (own := [path for path in known if path in paths.get(serial, ())]):
                continue
            if serial in in_use:
                problem = f"{own[0]} is kept, as an old copy of its job is still being stopped"
            elif mount := disk.first_within(mounts, own):
                problem = f"{own[0]} is kept, as a file system is mounted at {mount}"
            else:
                try:
                    size = sum(map(_size, own))
                    for path in own if asked.remove else ():
                        disk.remove(path)
                    shown = tuple(_printable(path) for path in own if not path.name.startswith("."))
                    done.append(JobFolder(self._name, serial, job, shown, size))
                except (OSError, RecursionError) as error:
                    problem = f"{own[0]} is still there: {error}"
        return FolderAnswer(asked.id, folders=tuple(done), problem=_printable(problem))

    def _find(self) -> dict[int, list[Path]]:
        """By serial, whatever is named like a job's folder or logs."""
        paths = defaultdict[int, list[Path]](list)
        for project in filter(Path.is_dir, disk.entries(self._work)):
            for path in disk.entries(project):
                if (match := _WORKING_FOLDER.fullmatch(path.name)) and path.is_dir():
                    paths[int(match[1])] += [path, disk.lock_of(path), disk.upload_note_of(path)]
        for node in self._node_folders:
            for path in disk.entries(node / LOGS):
                if path.name.isdecimal():
                    paths[int(path.name)].append(path)
        return {serial: each for serial, each in paths.items() if serial < 1 << 63}

    def _in_use(self) -> set[int]:
        """The jobs of the running replicas, each of which has a log below its job's serial."""
        found = set()
        for node in self._node_folders:
            for path in disk.entries(node / RUNS):
                if SupervisedRun(path).is_running():
                    attempt = path.name.partition(".")[0]
                    found |= {int(each.parent.name) for each in (node / LOGS).glob(f"[0-9]*/{attempt}")}
        return found


class FolderWork:
    """Answers a server's requests, each on a thread of its own, so that no heartbeat waits for the disk."""

    def __init__(self, answer: Callable[[FolderRequest], FolderAnswer]) -> None:
        self._answer = answer
        self._results: dict[FolderRequest, list[FolderAnswer]] = {}  # empty while its thread works

    def follow(self, asked: Iterable[FolderRequest]) -> None:
        """Starts on the new requests, and forgets those that were withdrawn."""
        self._results = {
            each: self._results[each] if each in self._results else self._start(each) for each in asked
        }

    def answers(self) -> tuple[FolderAnswer, ...]:
        return tuple(answer for result in self._results.values() for answer in result)

    def _start(self, asked: FolderRequest) -> list[FolderAnswer]:
        result: list[FolderAnswer] = []

        def work() -> None:
            try:
                result.append(self._answer(asked))
            except Exception as error:  # the server waits for an answer
                result.append(FolderAnswer(asked.id, problem=_printable(repr(error))))

        threading.Thread(target=work, daemon=True).start()
        return result


def _printable(text: str | Path) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(text).decode(errors="replace")


def _size(top: Path) -> int:
    """It follows no link, and leaves out what it can't read."""
    size, unseen = 0, [top]
    while unseen:
        path = unseen.pop()
        with suppress(OSError):
            status = path.lstat()
            size += status.st_blocks * 512
            if stat.S_ISDIR(status.st_mode):
                unseen += path.iterdir()
    return size
