"""`ReadFolder` on Kubernetes: `tar` in a Pod that has the working folder.

That is the replica's own Pod while it runs. Otherwise, or where its image has no `tar`, it is a *reader*: a Pod that
mounts nothing but that folder, read-only. A reader is deleted when its stream closes. If this process dies first, the
reader ends by itself once it has nothing to do, and the next writer deletes it.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

from msgspec.structs import replace

from reconciler.agent.settings import OWN_FOLDER
from reconciler.backends.kubernetes import names, pod_specs, statuses, volumes
from reconciler.backends.kubernetes.annotations import VERSION, PodAnnotation, pod_annotation
from reconciler.backends.kubernetes.api import NODES, KubeApi
from reconciler.backends.kubernetes.folder_claims import ClaimCache, FolderClaim
from reconciler.backends.kubernetes.node_folders import create_short_pod
from reconciler.backends.kubernetes.objects import KubeNode, Pod
from reconciler.backends.kubernetes.pod_exec import RUN_ON_PIPES, EndedEarly, NoShell, PodCommand, shell
from reconciler.backends.kubernetes.pod_settings import settings_in
from reconciler.backends.kubernetes.state import StoredState
from reconciler.model.errors import ReconcilerError
from reconciler.wire.streams import (
    Channel,
    Frame,
    NothingThere,
    Stream,
    StreamEnd,
    StreamRequest,
    exit_code_of,
)
from reconciler.wire.versions import Json

_START_SECONDS = 45.0  # for each of two images; a client waits for two minutes
_NO_TAR, _MISSING, _BELOW_A_LINK = 64, 65, 66
# Its arguments are the working folder, and the names in the path. GNU's tar would read escapes in a name.
_ARCHIVE = f"""
command -v tar >/dev/null || exit {_NO_TAR}
cd "$1" 2>/dev/null || exit {_MISSING}
while shift; [ $# -gt 1 ]; do
    [ ! -L "./$1" ] || exit {_BELOW_A_LINK}
    cd "./$1" 2>/dev/null || exit {_MISSING}
done
[ -e "./$1" ] || [ -L "./$1" ] || exit {_MISSING}
export LC_ALL=C TAR_OPTIONS=--no-unquote
set -- tar -cf - -- "$1"
{RUN_ON_PIPES}
"""
_WAIT_FOR_TAR = """
trap exit TERM
is_read() { for each in /proc/[0-9]*/comm; do read -r name <"$each" && [ "$name" = tar ] && return; done; return 1; }
while sleep 60 & wait $! && is_read 2>/dev/null; do :; done"""
_HARMLESS = (b"file changed as we read it", b"File removed before we read it", b"socket ignored")
_MOST_COMPLAINTS = 64 << 10


class _Unusable(ReconcilerError):
    """This Pod can't make the archive, but one with another image may."""

    def __init__(self, cause: str = "its image lacks `sh` or `tar`") -> None:
        super().__init__(cause)


class FolderReading:
    """Opens one `ReadFolder`."""

    def __init__(self, api: KubeApi, state: StoredState, request: StreamRequest, path: str) -> None:
        self._api, self._state, self._request, self._path = api, state, request, path
        self._whose = f"{request.job} on {request.node}"
        self._names = PurePosixPath(path).parts or (".",)
        if path.startswith("/") or ".." in self._names or "\0" in path:
            raise ReconcilerError(f"{path!r} isn't a path within the job's working folder")

    def open(self) -> Stream:
        pod, job = self._last_pod(), self._state.job(self._request.job)
        targets = [PurePosixPath(each.target) for each in job.launch.mounts] if job else []
        about = pod_annotation(pod) if pod else self._without_a_pod(job.launch.image if job else "")
        outlives_pod = about.keeps_folder and PurePosixPath(OWN_FOLDER) not in targets
        shows_mounts = outlives_pod and any(each.is_relative_to(OWN_FOLDER) for each in targets)
        if pod and statuses.container(pod).running and not shows_mounts:
            try:
                return self._archive(pod.name, OWN_FOLDER, lambda: None)
            except _Unusable as error:
                if not outlives_pod:
                    raise ReconcilerError(
                        f"can't read the folder of {self._whose}: {error.message}"
                    ) from None
        if not outlives_pod:
            raise NothingThere(
                f"{self._whose} has no working folder that outlives its Pod",
                f"The cluster forbids such folders, or the job has a mount at {OWN_FOLDER}.",
            )
        return self._through_a_reader(about)

    def _last_pod(self) -> Pod | None:
        """The newest of this rank on this node."""
        request, api = self._request, self._api
        wanted = (self._state.head.store, request.job_serial, request.rank, request.node)
        pods = api.list(
            api.path("pods"), Pod, {"labelSelector": f"{names.JOB_LABEL}={names.job_label(request.job)}"}
        )[0]
        found = {
            about.serial: pod
            for pod in pods
            if ((about := pod_annotation(pod)).store, about.job_serial, about.rank, about.node) == wanted
        }
        return found[max(found)] if found else None

    def _without_a_pod(self, image: str) -> PodAnnotation:
        """As its Pod would have had it, before somebody deleted that."""
        request, store = self._request, self._state.head.store
        about = PodAnnotation(VERSION, store, request.node, image=image)
        if claims := [each for each in self._claims() if not each.pending_under]:
            node = self._api.get(f"{NODES}/{request.node}", KubeNode)
            in_reach = [each for each in claims if node and each.reach.has(node)]
            return replace(about, claim=(in_reach or claims)[0].name)
        folder = volumes.folder_on_the_node(self._api.namespace, request.job, store, request.job_serial)
        return replace(about, folder=folder)

    def _claims(self) -> list[FolderClaim]:
        cache = ClaimCache(self._api, lambda: None)
        cache.load()
        return cache.of_state(self._state.head.store).get((self._request.job_serial, self._request.rank), [])

    def _node_for(self, about: PodAnnotation) -> str:
        """A claim can also be read from another node that reaches its volume."""
        node = self._api.get(f"{NODES}/{about.node}", KubeNode)
        claim = (
            next((each for each in self._claims() if each.name == about.claim), None) if about.claim else None
        )
        if about.claim and claim is None:
            raise NothingThere(
                f"the claim {about.claim}, which had the folder of {self._request.job}, is gone"
            )
        if node and node.is_ready:
            return node.name
        for other in self._api.list(NODES, KubeNode, {})[0] if claim else ():
            if (
                claim
                and other.is_ready
                and other.name in self._state.records.nodes
                and claim.reach.has(other)
            ):
                return other.name
        raise ReconcilerError(
            f"the folder of {self._request.job} is on {about.node}, which {'is not ready' if node else 'is gone'}",
            "Try again once that node is back.",
        )

    def _through_a_reader(self, about: PodAnnotation) -> Stream:
        reader = PodAnnotation(
            VERSION, about.store, self._node_for(about), folder=about.folder, claim=about.claim
        )
        causes = []
        for image, as_root in self._images(about):
            pod = create_short_pod(
                self._api, self._reader_pod(replace(reader, is_reader=True), image, as_root)
            )
            delete = partial(_delete, self._api, pod)
            try:
                self._await_start(pod)
                return self._archive(pod.name, f"{volumes.OUTER}/work", delete)
            except BaseException as error:
                delete()
                if not isinstance(error, _Unusable):
                    raise
                causes.append(f"with {image}, {error.message}")
        raise ReconcilerError(
            f"no Pod could read the folder of {self._whose}: {'; '.join(causes)}",
            "The Cluster's `kubernetes.hookImage` should be one that the nodes can pull, with `sh` and `tar`.",
        )

    def _images(self, about: PodAnnotation) -> Iterator[tuple[str, bool]]:
        """Each with whether to be root. The job's own goes first: the node has it, and may be able to pull no other."""
        assert self._state.accepted
        if about.image and not about.borrowed_image:
            yield about.image, False
        yield pod_specs.hook_image(self._state.accepted.desired.cluster), True

    def _reader_pod(self, about: PodAnnotation, image: str, as_root: bool) -> Json:
        assert self._state.accepted
        record = self._state.records.nodes.get(about.node)
        settings = settings_in(self._state.accepted.desired, record.pool if record else "")
        return pod_specs.reader_pod(
            self._api.namespace, about, image, shell(_WAIT_FOR_TAR), settings, as_root=as_root
        )

    def _await_start(self, pod: Pod) -> None:
        until = time.monotonic() + _START_SECONDS
        while not statuses.container(pod).running:
            if statuses.exit_of(pod):
                raise _Unusable
            if statuses.has_ended(pod) or statuses.is_stuck(pod) or time.monotonic() > until:
                raise _Unusable(
                    statuses.start_obstacle(pod) or pod.status.message or "it didn't start in time"
                )
            time.sleep(0.2)
            pod = self._api.call("GET", self._api.path("pods", pod.name), Pod)

    def _archive(self, pod: str, folder: str, on_close: Callable[[], None]) -> Stream:
        command = PodCommand(self._api, pod, shell(_ARCHIVE, folder, *self._names), None, stdin=False)
        try:
            command.await_process_id()
        except NoShell:
            raise _Unusable from None
        except EndedEarly as error:
            raise self._refusal(error) from None
        return _ArchiveStream(command, self._whose, on_close)

    def _refusal(self, error: EndedEarly) -> ReconcilerError:
        if error.exit_code == _NO_TAR:
            return _Unusable()
        if error.exit_code == _MISSING:
            return NothingThere(
                f"{self._whose} has no {'working folder' if self._names == ('.',) else repr(self._path)}"
            )
        if error.exit_code == _BELOW_A_LINK:
            return ReconcilerError(
                f"{self._path!r} in the folder of {self._whose} is below a link, and no link is followed",
                "Name the path that it leads to.",
            )
        return ReconcilerError(f"can't read the folder of {self._whose}: {error.message}")


def _delete(api: KubeApi, pod: Pod) -> None:
    with suppress(ReconcilerError):
        api.delete(api.path("pods", pod.name), pod.metadata.uid)


class _ArchiveStream:
    """A running job changes its files, which is no failure. So what `tar` says is judged when it ends."""

    def __init__(self, command: PodCommand, whose: str, on_close: Callable[[], None]) -> None:
        self._command, self._whose = command, whose
        self._on_close = [on_close]
        self._said = b""
        self._last: list[Frame] = []

    def send(self, frame: Frame) -> None:
        """It takes no input."""

    def receive(self) -> Frame:
        while not self._last:
            frame = self._command.receive()
            if frame.channel == Channel.OUTPUT:
                return frame
            if frame.channel == Channel.END:
                self._last = self._ending(frame)
            elif len(self._said) < _MOST_COMPLAINTS:
                self._said += frame.data
        return self._last.pop(0)

    def _ending(self, end: Frame) -> list[Frame]:
        lines = self._said[:_MOST_COMPLAINTS].splitlines(keepends=True)
        complaints = b"".join(line for line in lines if not line.rstrip().endswith(_HARMLESS))
        try:
            code = exit_code_of(end)
        except ReconcilerError:
            return [end]
        if code > 2:  # it was killed, as when the job ended
            return [
                StreamEnd(1, f"reading the folder of {self._whose} was interrupted", "Try again.").frame()
            ]
        if code and (complaints or not lines):
            return [Frame(Channel.ERRORS, complaints), StreamEnd(1).frame()]
        return [StreamEnd().frame()]

    def close(self) -> None:
        self._command.close()
        with suppress(IndexError):
            threading.Thread(target=self._on_close.pop(), daemon=False).start()
