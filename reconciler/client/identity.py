"""An agent's state folder: its lock, and the credential that says which node it is."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from reconciler.agent.disk import explained
from reconciler.agent.supervisor import files
from reconciler.model.errors import ReconcilerError
from reconciler.model.value import Value, digest
from reconciler.store.folders import state_root
from reconciler.wire.tokens import Token
from reconciler.wire.versions import JsonFormat

FORMAT = JsonFormat()
MACHINE_ID = Path("/etc/machine-id")
_SYSTEM_FOLDER = Path("/var/lib/reconciler-agent")


class NodeIdentity(Value, frozen=True):
    """The credential file: the node's name and credential, and the machine that they belong to."""

    version: int
    node: str
    credential: str
    machine: str
    joined_with: str = ""  # the id of the token; empty until the server has accepted the node


def default_agent_dir(simulated_name: str | None) -> Path:
    """Not in root's home folder, which the users that its jobs run as can't enter."""
    suffix = f"-{simulated_name}" if simulated_name else ""
    if os.geteuid() == 0 and not os.environ.get("XDG_STATE_HOME"):
        return Path(f"{_SYSTEM_FOLDER}{suffix}")
    return state_root() / f".agent{suffix}"


class AgentFolder:
    """The paths in an agent's state folder, and the lock that keeps a second agent out of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.node = path / "node"
        self.work = path / "work"
        self.exit_pipe = path / "doorbell"
        self._private = path / "identity"
        self.credential = self._private / "credential.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel holds the lock, so it lapses the moment the agent dies. Jobs don't inherit it."""
        with explained(self.path):
            if any((self.path / name).exists() for name in ("state.db", "access.db")):
                raise ReconcilerError(
                    f"{self.path} holds the state of a server or a local cluster",
                    "Give the agent a --state-dir of its own.",
                )
            self.path.mkdir(mode=0o711, parents=True, exist_ok=True)  # other users' jobs work below it
            for private in (self._private, self.node):  # the second holds every project's logs
                private.mkdir(mode=0o700, exist_ok=True)
            descriptor = os.open(self._private / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        with os.fdopen(descriptor):
            with explained(self.path):
                self._lock(descriptor)
            yield

    def identity(self) -> NodeIdentity | None:
        try:
            with explained(self.path):
                if not self.credential.exists():
                    return None
                found = FORMAT.decode(self.credential.read_bytes(), NodeIdentity, str(self.credential))
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise ReconcilerError(
                f"{self.credential} is damaged",
                "Delete it, run `reconciler token revoke NODE`, and start the agent with a token.",
            ) from None
        if found.machine and _machine() not in ("", found.machine):
            raise ReconcilerError(
                f"{self.path} belongs to node {found.node} on another machine, whose jobs would run twice",
                f"Use a folder on this machine's own disk. If this was cloned from an image, delete {self.path}.",
            )
        return found

    def new_identity(self, node: str, pin: str) -> NodeIdentity:
        return self.save(NodeIdentity(FORMAT.version, node, Token.generate(pin).text, _machine()))

    def save(self, identity: NodeIdentity) -> NodeIdentity:
        with explained(self.path):
            files.replace(self.credential, msgspec.json.encode(identity), durable=True)
            self.credential.chmod(0o600)  # its folder kept it private until now
        return identity

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(descriptor, 20).decode(errors="replace").strip()
            raise ReconcilerError(
                f"another agent{f', process {holder},' if holder else ''} is using {self.path}",
                "Stop that one first: its jobs carry on. For a second node, give another --state-dir.",
            ) from None
        with suppress(OSError):  # a full disk
            os.pwrite(descriptor, f"{os.getpid():<19}\n".encode(), 0)


def _machine() -> str:
    """Hashed, as systemd asks of those who store it."""
    try:
        text = MACHINE_ID.read_text(errors="replace").strip()
    except OSError:
        return ""
    return digest(["reconciler", text]) if text else ""
