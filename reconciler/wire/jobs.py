"""The bodies with which people run, cancel and retry jobs."""

from reconciler.model.value import Value
from reconciler.wire.api import PREFIX

RUN_PATH = f"{PREFIX}/run"
CHECK_PATH = f"{RUN_PATH}/check"
CANCEL_PATH = f"{PREFIX}/cancel"
RETRY_PATH = f"{PREFIX}/retry"
LARGEST_REQUEST = 2 << 20

Flags = dict[str, str | bool | list[str]]
"""As they were typed, by the name of the option of `Client.run`."""


class RunRequest(Value, frozen=True):
    """A job to run: flags, a file with one Job document, or both. The flags win."""

    uid: str  # random. A request that is sent again with the same one makes no second job
    flags: Flags = {}
    file_name: str = ""
    file: bytes = b""
    upload: str = ""  # the digest of its folder
    replace: bool = False  # it may take the name of a finished job of the caller's


class RunReceipt(Value, frozen=True):
    """What a `RunRequest` comes to."""

    id: str  # of the job, or of the matrix
    jobs: tuple[str, ...]
    yaml: str
    warnings: tuple[str, ...]
    takes_folder: bool  # False where its `source` or `workdir` says what it runs in


class ChangeRequest(Value, frozen=True):
    """The body of `POST /cancel` and `/retry`."""

    names: tuple[str, ...]  # of jobs or matrices
    failed_only: bool = False  # for a retry


class JobChange(Value, frozen=True):
    """What `cancel` or `retry` did."""

    changed: tuple[str, ...]
    unchanged: dict[str, str]  # by job, the state in which it was left
