"""The public Python client: `from reconciler import Client`. The commands for researchers are built on it.

What a method needs is imported when it is called, so that `reconciler run` has sent its job before most of it loads.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from msgspec.structs import replace as replaced

from reconciler.client.login import find_server
from reconciler.client.options import JobOptions, as_flags
from reconciler.model.errors import ReconcilerError
from reconciler.wire.jobs import LARGEST_REQUEST, ChangeRequest, JobChange, RunReceipt, RunRequest
from reconciler.wire.outage import Outage

if TYPE_CHECKING:
    from reconciler.control.inside.commands import ExecResult
    from reconciler.control.inside.copying import CopyResult
    from reconciler.control.inside.ports import PortForward
    from reconciler.control.service import Service
    from reconciler.model.views import JobProgress, JobState, JobView

PathText = str | os.PathLike[str]
OnNotice = Callable[[str, str], None]
"""Gets a job's id, and why it waits or how an attempt ended."""


class Client:
    """A cluster. Whatever a user can fix is raised as a `ReconcilerError`, with a `message` and a `hint`.

    A job is named by its id, `PROJECT/NAME`, or by its name alone where that is unique. A matrix's name stands for all
    its jobs.
    """

    _last_upload = ""  # a digest

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        """By default, the server of RECONCILER_SERVER and RECONCILER_TOKEN, or else of `reconciler login`."""
        from reconciler.client.service import RemoteService

        if (server := find_server(url, token)) is None:
            hint = (
                "Run `reconciler login URL`, or give a url and a token. With no server, use `Client.local()`."
            )
            raise ReconcilerError("no server is named", hint)
        self._service: Service = RemoteService(server.url, server.token)

    @classmethod
    def local(cls, repo: PathText = ".", *, state_dir: PathText | None = None) -> Self:
        """The local back end, with no server: the cluster that was applied from this repo, or into this folder."""
        from reconciler.control.backend_choice import Location
        from reconciler.control.local_service import LocalService

        return cls.of(LocalService(Location(Path(repo), Path(state_dir) if state_dir else None)))

    @classmethod
    def of(cls, service: "Service") -> Self:
        """For the commands, which choose the cluster by their flags."""
        client = cls.__new__(cls)
        client._service = service
        return client

    def run(
        self,
        command: str | Sequence[str] = (),
        *,
        folder: PathText | None = ".",
        file: PathText | None = None,
        replace: bool = False,
        dry_run: bool = False,
        uid: str | None = None,
        **options: Unpack[JobOptions],
    ) -> RunReceipt:
        """Sends the folder, and returns once the job is stored. A command that is one string is run by `sh -c`.

        `file` has a Job document, over which the options are laid. `replace` lets the job take the name of a finished
        one of yours. `dry_run` only checks it. Calls with the same `uid` make one job between them.
        """
        request = RunRequest(
            uid or os.urandom(16).hex(), as_flags({"command": command, **options}), replace=replace
        )
        if file is not None:
            request = replaced(
                request, file_name=os.fsencode(file).decode(errors="replace"), file=_read(Path(file))
            )
        if (
            folder is not None
            and not dry_run
            and (receipt := self._run_in_same_folder(request, Path(folder)))
        ):
            return receipt
        if dry_run or folder is not None:
            checked = self._service.check_job(request)
            if dry_run:
                return checked
            if checked.takes_folder and folder is not None:
                upload = self._last_upload = self._service.upload(checked.id.partition("/")[0], Path(folder))
                request = replaced(request, upload=upload)
        return self._service.run_job(request)

    def _run_in_same_folder(self, request: RunRequest, folder: Path) -> RunReceipt | None:
        """One request instead of three, for a loop of runs. None if the folder has changed, or anything is refused."""
        from reconciler.control.uploading import digest_of

        try:
            if self._last_upload and (upload := digest_of(folder)) == self._last_upload:
                return self._service.run_job(replaced(request, upload=upload))
        except Outage:
            raise
        except ReconcilerError:  # perhaps the job takes no folder, or is another project's
            pass
        return None

    def wait(
        self,
        job: str,
        *,
        timeout: float | str | None = None,
        on_output: Callable[[bytes], None] | None = None,
        on_notice: OnNotice | None = None,
    ) -> "list[JobProgress]":
        """Until the job, or every job of the matrix, has succeeded, failed or been cancelled. It waits out outages.

        With `cron`, that is the end of the run under way, or of the first. Between runs it returns the last at once.
        `on_output` gets the output of rank 0, through every attempt. After `timeout`, in seconds or like "1h", it
        raises `StillRunning`.
        """
        from reconciler.control.inspecting.following import Follower, Output, labelled
        from reconciler.model.quantities import parse_duration

        timeout = parse_duration(timeout) if isinstance(timeout, str) else timeout
        follower = Follower(self._service, job, replica=0 if on_output else None, timeout=timeout)
        for each in labelled(iter(follower)) if follower.is_matrix else follower:
            if isinstance(each, Output):
                assert on_output
                on_output(each.data)
            elif on_notice:
                on_notice(*each)
        return follower.jobs

    def logs(
        self,
        job: str,
        *,
        attempt: int | None = None,
        replica: int = 0,
        tail: int | None = None,
        follow: bool = False,
        on_notice: OnNotice | None = None,
    ) -> Iterator[bytes]:
        """The output of the latest attempt, or its last `tail` lines. A matrix's lines begin with their job's name.

        With `follow` it waits for more until the replica ends, or the whole matrix, and tells `on_notice` why.
        """
        from reconciler.control.inspecting.following import Output
        from reconciler.control.inspecting.output import output_of

        for each in output_of(self._service, job, attempt, replica, tail, follow=follow):
            if isinstance(each, Output):
                yield each.data
            elif on_notice:
                on_notice(*each)

    def jobs(
        self, *, project: str = "", mine: bool = False, states: "JobState | Sequence[JobState]" = ()
    ) -> "list[JobView]":
        """The whole queue, or the jobs of a project, of your own, or in one of these states."""
        from reconciler.control.inspecting import reads

        wanted = states if isinstance(states, str) else ",".join(states)
        return self._service.reader().read(reads.jobs, project, mine, wanted)

    def cancel(self, *jobs: str) -> JobChange:
        """Stops them, or takes them out of the queue. They stay `cancelled` until an edit or a `retry`."""
        return self._service.cancel(ChangeRequest(jobs))

    def retry(self, *jobs: str, failed: bool = False) -> JobChange:
        """Queues those that have finished again, in their working folders. With `failed`, only those that failed."""
        return self._service.retry(ChangeRequest(jobs, failed))

    def exec(
        self,
        job: str,
        command: str | Sequence[str],
        *,
        replica: int = 0,
        input: bytes | Iterable[bytes] = b"",
        on_output: Callable[[bytes], object] | None = None,
        on_errors: Callable[[bytes], object] | None = None,
    ) -> "ExecResult":
        """Runs a command in a running job, with its variables, user, folder and container, and waits for its end.

        A command that is one string is run by `sh -c`. What it prints goes to the callbacks as it comes, or else
        into the result. An exit code other than 0 raises nothing.
        """
        from reconciler.control.inside.commands import run_command

        given = [input] if isinstance(input, bytes) else input
        return run_command(self._service, job, replica, command, given, on_output, on_errors)

    def port_forward(
        self,
        job: str,
        port: int | str = "",
        *,
        replica: int = 0,
        on_error: Callable[[ReconcilerError], object] | None = None,
    ) -> "PortForward":
        """Listens on 127.0.0.1 until it is closed, as by `with`, and carries connections to one of the job's `ports`.

        `port` is "LOCAL:NAME", or NAME alone for a free local port. With one port, the name may be left out.
        `on_error` is called, from another thread, for each connection that fails. By default that is logged.
        """
        from reconciler.control.inside.ports import forward_port, log_error

        return forward_port(self._service, job, str(port), replica, on_error or log_error)

    def cp(self, job: str, path: str, destination: PathText, *, replica: int = 0) -> "CopyResult":
        """Copies a path out of a running or finished job's working folder. The destination is as for `cp -r`.

        For a matrix it gets a subfolder for each job, and the result names the jobs that had nothing or failed.
        """
        from reconciler.control.inside.copying import copy_out

        return copy_out(self._service, job, path, os.fspath(destination), replica)


def _read(path: Path) -> bytes:
    most = LARGEST_REQUEST // 2
    try:
        with path.open("rb") as file:
            content = file.read(most + 1)
    except OSError as error:
        raise ReconcilerError(
            f"can't read {path}: {error.strerror}", "Name a YAML file with one Job."
        ) from error
    if len(content) > most:
        raise ReconcilerError(f"{path} is over the limit of {most >> 20}Mi", "Name a YAML file with one Job.")
    return content
