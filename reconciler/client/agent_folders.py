"""Where a remote agent gets working folders from: uploads from the server, and other nodes' through its relay."""

import logging
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from reconciler.agent.exit_pipe import wake_reader
from reconciler.agent.filling import FolderSources
from reconciler.client.agent_link import ServerLink
from reconciler.client.recent_uploads import RecentUploads
from reconciler.model.errors import ReconcilerError
from reconciler.model.people import Forbidden
from reconciler.wire.assignment import ReplicaOrder
from reconciler.wire.outage import Outage
from reconciler.wire.streams import ReadFolder, StreamRequest

_log = logging.getLogger("reconciler")


def folder_sources(link: ServerLink, exit_pipe: Path) -> FolderSources:
    return FolderSources(
        RecentUploads(partial(_upload, link)).archive,
        partial(_whole_folder, link),
        wake=partial(wake_reader, exit_pipe),
    )


def _upload(link: ServerLink, project: str, digest: str) -> Generator[bytes, None, None]:
    with _refusal_passes():
        yield from link.upload_archive(project, digest)


def _whole_folder(link: ServerLink, order: ReplicaOrder, node: str) -> Iterator[bytes]:
    def refuse(left_out: str) -> None:
        """That file may be the checkpoint. Its name isn't for the events, which everybody can read."""
        _log.warning(f"can't move the working folder of {order.job} from {node}: {left_out!r}")
        raise ReconcilerError(f"it has a file that the agent of {node} can't read")

    request = StreamRequest(node, order.job, order.job_serial, 0, order.rank, ReadFolder(is_move=True))
    with _refusal_passes():
        yield from link.folder_archive(request, refuse)


@contextmanager
def _refusal_passes() -> Iterator[None]:
    try:
        yield
    except Forbidden as refusal:  # the server is still starting, or has ended the attempt and will say so
        raise Outage(refusal.message) from refusal
