"""The file in which `login` keeps a token for each server. Only its owner can read it."""

import os
import tempfile
from pathlib import Path

import msgspec

from reconciler.model.errors import ReconcilerError
from reconciler.model.value import Value
from reconciler.wire.versions import JsonFormat

FORMAT = JsonFormat()


class DamagedLogins(ReconcilerError):
    """`login` and `logout` go on all the same, and replace the file."""


class Logins(Value, frozen=True):
    version: int
    current: str = ""  # the address that commands use; empty after its `logout`
    tokens: dict[str, str] = {}  # by `server_key`

    def token_for(self, url: str) -> str:
        return self.tokens.get(server_key(url), "")

    def with_login(self, url: str, token: str) -> "Logins":
        return Logins(FORMAT.version, server_key(url), self.tokens | {server_key(url): token})

    def without(self, url: str) -> "Logins":
        """No other server becomes the current one: the next command would act on a cluster unasked."""
        key = server_key(url)
        others = {each: token for each, token in self.tokens.items() if each != key}
        return Logins(FORMAT.version, "" if self.current == key else self.current, others)


NO_LOGINS = Logins(FORMAT.version)


def server_key(url: str) -> str:
    """Two addresses are one server only if scheme, host, port and path all agree."""
    parts = url.strip().rstrip("/").split("/", 3)
    return "/".join([*(each.lower() for each in parts[:3]), *parts[3:]])


def read_logins(path: Path) -> Logins:
    try:
        return FORMAT.decode(path.read_bytes(), Logins, str(path))
    except (FileNotFoundError, NotADirectoryError):
        return NO_LOGINS
    except OSError as error:
        raise ReconcilerError(f"can't read {path}: {error.strerror}", "It holds your login.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        hint = "`reconciler login URL` writes it anew, and `reconciler logout` removes it."
        raise DamagedLogins(f"{path} is damaged", hint) from None


def write_logins(path: Path, logins: Logins) -> None:
    """Whole or not at all. With no token left, the file goes."""
    try:
        if not logins.tokens:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private, path.name)
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(msgspec.json.encode(logins))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise ReconcilerError(
            f"can't write {path}: {error.strerror}", "Check the folder, or name another in XDG_CONFIG_HOME."
        ) from error
