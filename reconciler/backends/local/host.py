"""Keeps two machines that share a home folder from taking each other's live jobs for dead ones."""

import socket

from reconciler.agent import disk
from reconciler.agent.agent import runs_in
from reconciler.agent.supervisor import files, processes
from reconciler.backends.local.folder import StateFolder
from reconciler.model.errors import ReconcilerError
from reconciler.model.value import Value


class _Host(Value, frozen=True):
    name: str
    boot: str


def note_host(folder: StateFolder) -> None:
    here = _Host(socket.gethostname(), processes.boot_id())
    if disk.load(folder.host, _Host) != here:
        files.replace(folder.host, disk.encode(here))


def check_host(folder: StateFolder) -> None:
    """From here, another machine's processes look just like those from before a reboot."""
    last = disk.load(folder.host, _Host)
    if last is None or last.name == socket.gethostname() or last.boot == processes.boot_id():
        return
    if any(run.is_unsupervised() for node in disk.entries(folder.nodes) for run in runs_in(node)):
        raise ReconcilerError(
            f"the state in {folder.path} has jobs that were started on {last.name}, and may still run there",
            f"Run this on {last.name}. If it was renamed or is gone for good, delete {folder.host}.",
        )
