"""Fills a replica's working folder before its command starts: from an upload, or from the nodes that its job left.

Either source is a tar stream. It is unpacked in a private folder beside the job's, and put in place only once it is
whole, so the job's folder is never half filled. A try that is cut off, or whose agent is killed, leaves only that
private folder, and the next begins again. Each try has a thread of its own, so that no heartbeat waits for it.

An upload is unpacked once. From then on the folder is the job's, and what the job changed in it stays changed.

A move takes the place of any copy from an earlier stay on this node. That copy is deleted only if the server says
that the arriving folder grew out of it. Otherwise it may hold the best checkpoint there is, and is set aside. Where
replicas that had different folders now share one, the folders are merged, and of two files the newer stays.
"""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from reconciler.agent import disk, users
from reconciler.agent.folder_sizes import FolderSizes
from reconciler.agent.runs import StartRefused
from reconciler.agent.settings import AgentSettings
from reconciler.agent.supervisor import files
from reconciler.agent.unpacking import BadArchive, Owner, merge, unpack
from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs import project_of
from reconciler.model.names import first_few
from reconciler.model.node_reports import WorkingFolders
from reconciler.wire.assignment import FolderMove, ReplicaOrder, StartSpec
from reconciler.wire.outage import Outage
from reconciler.wire.streams import NothingThere

_INCOMING = ".incoming"  # in a project's folder
_OURS = os.urandom(4).hex()  # begins the names of this process's private folders
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_READ_TRIES = 3
_UPLOADS_AT_ONCE = 4


class _Cancelled(Exception):
    pass


def on_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


@dataclass(frozen=True)
class FolderSources:
    """Where a node gets its tar streams. Each raises `Outage` for what may pass, and if its stream is cut short."""

    upload: Callable[[str, str], Iterable[bytes]]  # from a project and a digest
    # For that order, from that node; it may raise `NothingThere`. None where all nodes share their working folders.
    folder: Callable[[ReplicaOrder, str], Iterable[bytes]] | None = None
    run: Callable[[Callable[[], None]], None] = on_a_thread
    wake: Callable[[], None] = lambda: None  # called when a try has ended


FillState = Literal["working", "waiting", "done", "failed", "stuck"]
"""`failed`: on this node. `stuck`: the folder can't be moved to any node."""


class Fill:
    """One attempt's fill on one node, which the attempt's replicas there share."""

    def __init__(
        self, doing: str, work: Callable[["Fill"], str], sources: FolderSources, *, is_move: bool
    ) -> None:
        """`work` is one try, and returns what there is to say of its result."""
        self.is_move = is_move
        self.status: tuple[FillState, str] = ("waiting", doing)
        self.tries = 0
        self._doing = doing
        self._work = work
        self._sources = sources
        self._lock = threading.Lock()
        self._is_cancelled = False
        self._pause = self._retry_at = 0.0
        self._failed_reads = 0

    def is_due(self) -> bool:
        return self.status[0] == "waiting" and time.monotonic() >= self._retry_at

    def advance(self) -> None:
        if self.is_due():
            self.status, self.tries = ("working", self.status[1]), self.tries + 1
            self._sources.run(self._try)

    def cancel(self) -> None:
        """Once it returns, this fill changes the job's folder no more."""
        with self._lock:
            self._is_cancelled = True

    def watched(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            if self._is_cancelled:
                raise _Cancelled
            self.status, self._pause = ("working", self._doing), 0.0
            yield piece

    @contextmanager
    def unless_cancelled(self) -> Iterator[None]:
        with self._lock:
            if self._is_cancelled:
                raise _Cancelled
            yield

    def _try(self) -> None:
        try:
            self.status = ("done", self._work(self))
        except _Cancelled:
            return
        except Outage as error:
            self._wait(error.message)
        except ReconcilerError as error:
            self._failed_reads += 1
            if self.is_move and self._failed_reads < _READ_TRIES:
                self._wait(error.message)
            else:
                self.status = ("stuck", error.message)
        except BadArchive as error:
            self.status = ("stuck", str(error))
        except StartRefused as error:
            self.status = ("failed", str(error))
        except Exception as error:  # the replica must not wait for ever, whatever it was
            cause = getattr(error, "strerror", None) or repr(error)
            self.status = ("failed", f"can't fill its working folder: {cause}")
        self._sources.wake()

    def _wait(self, cause: str) -> None:
        self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)
        self._retry_at = time.monotonic() + self._pause
        self.status = ("waiting", f"{self._doing}; trying again, as {cause}")


class FolderFiller:
    """Makes the fills of one node."""

    def __init__(self, work: Path, sources: FolderSources, settings: AgentSettings | None) -> None:
        self.working_folders: WorkingFolders = "move" if sources.folder else "shared"
        self.sizes = FolderSizes(sources.run)
        self._work = work
        self._sources = sources
        self._settings = settings
        self._upload_turns = threading.Semaphore(_UPLOADS_AT_ONCE)

    def folder_of(self, order: ReplicaOrder) -> Path:
        return disk.working_folder(self._work, order.job, order.job_serial)

    def lacks_upload(self, start: StartSpec) -> bool:
        if not start.launch.upload:
            return False
        folder = disk.working_folder(self._work, start.job, start.job_serial)
        return _upload_in(folder) != start.launch.upload

    def from_upload(self, start: StartSpec) -> Fill:
        doing = "fetching its uploaded folder"
        return Fill(doing, lambda fill: self._upload(fill, start), self._sources, is_move=False)

    def from_nodes(self, order: ReplicaOrder, move: FolderMove) -> Fill:
        doing = f"moving its working folder from {first_few(move.sources)}"
        return Fill(doing, lambda fill: self._move(fill, order, move), self._sources, is_move=True)

    def _upload(self, fill: Fill, start: StartSpec) -> str:
        folder, digest = disk.working_folder(self._work, start.job, start.job_serial), start.launch.upload
        owner = self._owner(start.job, start.run_as)
        with self._upload_turns, self._private_folder(folder) as private:
            new = self._fetch(fill, self._sources.upload(project_of(start.job), digest), private, owner)
            with fill.unless_cancelled():
                if not folder.exists():
                    new.rename(folder)
                else:  # with no note of an upload, a loss of power may have left its files empty
                    is_another = bool(_upload_in(folder))
                    merge(new, folder, lambda _, old: is_another or not old.st_size)
                _note_upload(folder, digest)
        return ""

    def _move(self, fill: Fill, order: ReplicaOrder, move: FolderMove) -> str:
        folder, read = self.folder_of(order), self._sources.folder
        assert read  # or no move would be ordered
        owner, arrived, missing = self._owner(order.job, move.run_as), [], []
        with self._private_folder(folder) as private:
            for node in move.sources:
                try:
                    arrived.append(self._fetch(fill, read(order, node), private, owner))
                except NothingThere:
                    missing.append(node)
            for other in arrived[1:]:
                merge(other, arrived[0], _is_newer)
            if arrived:
                _flush(private)
                with fill.unless_cancelled():
                    _put_in_place(arrived[0], folder, move, private / "old", order.serial)
                    _note_upload(folder, move.upload)
                _flush(private)  # before the server hears of it, and forgets the old node
        return f"{first_few(missing)} had no working folder of it" if missing else ""

    def _fetch(self, fill: Fill, pieces: Iterable[bytes], private: Path, owner: Owner | None) -> Path:
        new = private / os.urandom(4).hex()
        new.mkdir(mode=0o700 if self._settings else 0o777)
        try:
            unpack(fill.watched(pieces), new, owner)
        finally:
            if isinstance(pieces, Generator):
                pieces.close()  # and with it the connection
        return new

    def _owner(self, job: str, run_as: str) -> Owner | None:
        user = users.user_for(project_of(job), run_as, self._settings)
        return (user.uid, user.gid) if users.changes_user(self._settings) else None

    @contextmanager
    def _private_folder(self, folder: Path) -> Iterator[Path]:
        remove_leftovers(self._work)
        incoming = folder.with_name(_INCOMING)
        incoming.mkdir(mode=0o700, parents=True, exist_ok=True)
        private = Path(tempfile.mkdtemp(prefix=_OURS, dir=incoming))
        try:
            yield private
        finally:
            with suppress(OSError, RecursionError):
                disk.remove(private)


def remove_leftovers(work: Path) -> None:
    """Those of an agent that was killed in the middle of a fill."""
    with suppress(OSError, RecursionError):
        for path in work.glob(f"*/{_INCOMING}/*"):
            if not path.name.startswith(_OURS):
                disk.remove(path)


def _put_in_place(new: Path, folder: Path, move: FolderMove, trash: Path, attempt_serial: int) -> None:
    if folder.exists():
        if move.own_copy == "merge":
            merge(new, folder, _is_newer)
            return
        aside = disk.set_aside(folder, attempt_serial)
        # If that name is taken, this move has been here before, and its agent was killed: the copy is its own.
        is_spare = move.own_copy == "delete" or aside.exists()
        folder.rename(trash if is_spare and not disk.first_within(disk.mount_points(), [folder]) else aside)
    new.rename(folder)


def _is_newer(new: os.stat_result, old: os.stat_result) -> bool:
    return new.st_mtime > old.st_mtime


def _upload_in(folder: Path) -> str:
    return str(files.read(disk.upload_note_of(folder)).get("upload", "")) if folder.exists() else ""


def _note_upload(folder: Path, digest: str) -> None:
    if digest:
        files.replace(disk.upload_note_of(folder), files.encode({"upload": digest}))


def _flush(folder: Path) -> None:
    """Writes out its whole file system: one call, where `fsync` would wait once for each of many small files."""
    if sys.platform != "linux":
        os.sync()
        return
    import ctypes

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)
