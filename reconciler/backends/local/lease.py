"""One writer for a state folder. The kernel holds the lock, so it lapses the moment its holder dies."""

import fcntl
import getpass
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from reconciler.agent.supervisor import files
from reconciler.backends.local.folder import StateFolder, stored_state
from reconciler.model.errors import AnotherWriter, ReconcilerError

_held: set[int] = set()


def _drop_in_child() -> None:
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_in_child)


@contextmanager
def hold_lease(folder: StateFolder) -> Iterator[None]:
    """If the folder holds no state at the end, the lock file goes, and so does a folder that it created."""
    with folder.explained():
        descriptor, made_folder = _lock(folder)
    _held.add(descriptor)
    try:
        made_folder = made_folder or bool(files.read(folder.lock).get("madeFolder"))
        with suppress(OSError):  # a full disk must not keep `down` from making room
            holder = files.encode({"holder": _describe_self(), "madeFolder": made_folder})
            os.pwrite(descriptor, holder, 0)
            os.ftruncate(descriptor, len(holder))
        yield
    finally:
        if descriptor in _held:
            with suppress(OSError):
                if not folder.holds_state():
                    folder.lock.unlink()
                    if made_folder:
                        folder.path.rmdir()
            _held.remove(descriptor)
            os.close(descriptor)


def _lock(folder: StateFolder) -> tuple[int, bool]:
    while True:
        made_folder = _prepare(folder)
        descriptor = os.open(folder.lock, os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_nlink:  # else its last holder removed it just now
                return descriptor, made_folder
        except BlockingIOError:
            os.close(descriptor)
            holder = files.read(folder.lock).get("holder", "another process")
            raise AnotherWriter(
                f"the state in {folder.path} is being changed by {holder}",
                "Wait for it to finish, or stop it: jobs carry on either way. If it is `serve`, use --server.",
            ) from None
        os.close(descriptor)


def _prepare(folder: StateFolder) -> bool:
    """A folder that also holds the user's own files keeps its mode; what we put in it is private."""
    if not folder.path.exists():
        folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return True
    if not any(folder.path.iterdir()):
        with suppress(PermissionError):
            folder.path.chmod(0o700)
    elif folder.holds_state() and not folder.lock.exists() and stored_state(folder.path) is None:
        names = ", ".join(path.name for path in folder.contents)
        raise ReconcilerError(
            f"{folder.path} isn't a state folder, and uses a name that one needs ({names})",
            "Give --state-dir a new or empty folder.",
        )
    return False


def _describe_self() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"user {os.getuid()}"
    return f"process {os.getpid()} of {user} on {os.uname().nodename}, since {time.strftime('%F %T')}"
