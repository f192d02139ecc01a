"""How a root supervisor gives a job its user, and a folder which that user can reach and nobody else can."""

import errno
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from reconciler.agent.supervisor import processes
from reconciler.agent.supervisor.files import Json

_CLONE_NEWNS, _MS_BIND, _MS_REC, _MS_SLAVE = 0x20000, 0x1000, 0x4000, 0x80000


def become(user: Json, workdir: str) -> None:
    """Between fork and exec. Root enters only the job's own folder; links inside it are followed as the user."""
    os.setgroups(user["groups"])
    os.setgid(user["gid"])
    closed = {path: wall for path in user["reveal"] if (wall := _first_closed(Path(path), user["uid"]))}
    own, project = user["folder"], user.get("project")  # an agent of the last release may have started us
    hidden = {project: Path(project).parent} if project and own not in closed else {}
    if (closed or hidden) and not _reveal(closed | hidden):
        advice = "the agent can't mount, so other projects' folders aren't hidden"
        if wall := next(iter(closed.values()), None):
            advice = f"{user['name']} can't pass through {wall}, and the agent can't mount: only relative paths work"
        os.write(2, f"reconciler: {advice}\n".encode(errors="replace"))
    os.chdir(own)
    os.setuid(user["uid"])
    try:
        os.chdir(Path(workdir).relative_to(own) if Path(workdir).is_relative_to(own) else workdir)
    except OSError as error:
        os.write(2, f"reconciler: {cant_enter(workdir, error)}\n".encode(errors="replace"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def cant_enter(workdir: str, error: OSError) -> str:
    return f"can't enter the working folder {workdir!r}: {error.strerror}"


def true_cause(error: Exception, program: str, env: dict[str, str]) -> Exception:
    """A folder on PATH that the job can't enter, like root's own, makes a missing program look forbidden."""
    if not isinstance(error, PermissionError) or error.filename != program or "/" in program:
        return error
    places = [Path(folder, program) for folder in os.get_exec_path(env)]
    if any(not each.is_absolute() or os.path.lexists(each) for each in places):
        return error
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), program)


def hand_over(user: Json) -> None:
    """Gives the user what the folder's last owner left in it. It follows no link, and takes nobody else's file."""
    before = Path(user["folder"]).lstat()
    for _, _, names, parent in os.fwalk(user["folder"], topdown=False):  # the folder itself comes last
        for name in names:
            with suppress(OSError):
                if stat.S_ISREG(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode):
                    file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
                    _give(file, before, user)
        _give(os.dup(parent), before, user)


def _give(descriptor: int, before: os.stat_result, user: Json) -> None:
    try:
        found = os.fstat(descriptor)
        is_roots_elsewhere = found.st_uid == 0 and stat.S_ISREG(found.st_mode) and found.st_nlink > 1
        if (found.st_uid, found.st_dev) == (before.st_uid, before.st_dev) and not is_roots_elsewhere:
            os.fchown(descriptor, user["uid"], user["gid"])
    finally:
        os.close(descriptor)


def _first_closed(path: Path, uid: int) -> Path | None:
    os.seteuid(uid)
    try:
        above = reversed(path.parents)
        return next((each for each in above if not os.access(each, os.X_OK, effective_ids=True)), None)
    finally:
        os.seteuid(0)


def _reveal(closed: dict[str, Path]) -> bool:
    """For this process tree alone, each closed folder becomes an open one that holds only the job's paths.

    Most programs turn relative paths into absolute ones, so it isn't enough to start inside the folder.
    False where root may not mount, as in a container.
    """
    if sys.platform != "linux":
        return False
    import ctypes

    libc = processes.libc()

    def check(result: int) -> None:
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def mount(source: str, target: str | Path, flags: int, kind: bytes = b"", options: bytes = b"") -> None:
        check(libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), options))

    try:
        check(libc.unshare(_CLONE_NEWNS))
        # The machine's later mounts still arrive, and ours never leave.
        mount("none", "/", _MS_REC | _MS_SLAVE)
    except OSError:
        return False
    opened = {path: os.open(path, os.O_RDONLY | os.O_DIRECTORY) for path in closed}
    for wall in set(closed.values()):
        mount("tmpfs", wall, 0, b"tmpfs", b"mode=0755,size=1m")
    mask = os.umask(0o022)
    for path, descriptor in opened.items():
        Path(path).mkdir(parents=True, exist_ok=True)
        mount(f"/proc/self/fd/{descriptor}", path, _MS_BIND | _MS_REC)
    os.umask(mask)
    return True
