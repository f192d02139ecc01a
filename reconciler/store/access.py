"""What can't live in git: who may talk to a server, and the values of projects' secrets."""

import hmac
import re
import time
from collections.abc import Callable
from pathlib import Path
from sqlite3 import Connection

from reconciler.model.errors import ReconcilerError
from reconciler.model.people import NAME_HINT, is_name
from reconciler.model.secret_mask import SecretMask, fingerprints
from reconciler.store.access_file import AccessFile, stamp_of
from reconciler.store.access_fingerprints import note_fingerprints, noted_fingerprints
from reconciler.wire.access import LARGEST_SECRET, Grant, SecretEntry, TokenRole
from reconciler.wire.join import check_node_name
from reconciler.wire.tokens import Token

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_GRANT = "id, role, name, created_at, expires_at, revoked_at"
_ADD_GRANT = "INSERT INTO grants VALUES (?, ?, ?, ?, ?, NULL, ?)"


class AlreadyJoined(ReconcilerError):
    """Another agent has joined under that node name."""


class RevokedCredential(ReconcilerError):
    """An agent tried to join with a credential that can't be used again."""


class AccessStore:
    """The tokens and secrets in a state folder. Any thread or process may use it, and only a write creates a file."""

    def __init__(self, state_dir: Path, clock: Callable[[], float] = time.time) -> None:
        self.state_dir = state_dir
        self.path = state_dir / "access.db"
        self.clock = clock
        self._file = AccessFile(self.path)
        self._found: dict[str, tuple[object, str, Grant]] = {}  # by id: the file's stamp, and the digest

    def create_token(
        self, role: TokenRole, name: str = "", lifetime: float | None = None, pin: str = ""
    ) -> str:
        """Returns the token's text, which is not stored: only its digest is."""
        if name and not is_name(name):
            raise ReconcilerError(f"{name[:120]!r} is not a valid name for a token", NAME_HINT)
        if role == "user" and not name:
            raise ReconcilerError(
                "a user's token needs a name", "Give --name, as the Projects' `members` list the person."
            )
        if lifetime is not None and not 0 < lifetime < 1e10:
            raise ReconcilerError("a token's lifetime must be above zero and under 300 years")
        token, now = Token.generate(pin), self.clock()
        expires_at = None if lifetime is None else now + lifetime
        with self._file.write() as connection:
            connection.execute(_ADD_GRANT, (token.id, role, name, now, expires_at, token.digest))
        return token.text

    def find(self, token: Token) -> Grant | None:
        """The token's grant, even if it has expired or been revoked: see `Grant.state`."""
        stamp = stamp_of(self.path)  # first, so that a write during the query outdates its answer
        for digest, *fields in self._file.rows(f"SELECT digest, {_GRANT} FROM grants WHERE id = ?", token.id):
            if hmac.compare_digest(digest, token.digest):
                grant = Grant(*fields)
                if stamp:
                    self._found[token.id] = stamp, digest, grant
                return grant
        return None

    def recall(self, token: Token) -> Grant | None:
        """What `find` gave, if the file hasn't changed since. It opens nothing, and waits for no lock.

        It always misses for grants that are kept outside the state folder.
        """
        if token.id not in self._found:
            return None
        stamp, digest, grant = self._found[token.id]
        return grant if hmac.compare_digest(digest, token.digest) and stamp == stamp_of(self.path) else None

    def grants(self) -> list[Grant]:
        return [Grant(*row) for row in self._file.rows(f"SELECT {_GRANT} FROM grants ORDER BY rowid")]

    def revoke(self, which: str) -> Grant:
        """By id, or by a name that only one has. Revoking twice is harmless."""
        grants = self.grants()
        named = [each for each in grants if which and each.name == which]
        found = [each for each in grants if each.id == which] or named
        found = [each for each in found if each.revoked_at is None] or found[-1:]
        if not found:
            raise ReconcilerError(
                f"no token or node has the id or name {which!r}", "See `reconciler token list`."
            )
        if len(found) > 1:
            ids = ", ".join(f"{each.id} ({each.role})" for each in found)
            raise ReconcilerError(f"{len(found)} tokens are named {which!r}", f"Give one of the ids: {ids}.")
        with self._file.write() as connection:
            sql = "UPDATE grants SET revoked_at = coalesce(revoked_at, ?) WHERE id = ?"
            connection.execute(sql, (self.clock(), found[0].id))
            row = connection.execute(f"SELECT {_GRANT} FROM grants WHERE id = ?", (found[0].id,)).fetchone()
        return Grant(*row)

    def revoke_tokens(self) -> None:
        """Every token, but no node's credential."""
        with self._file.write() as connection:
            sql = "UPDATE grants SET revoked_at = ? WHERE role != 'node' AND revoked_at IS NULL"
            connection.execute(sql, (self.clock(),))

    def join(self, node: str, credential_id: str, digest: str) -> None:
        """Safe to repeat with the same credential, until that is revoked."""
        check_node_name(node)
        with self._file.write() as connection:
            holder = connection.execute(
                "SELECT id, digest FROM grants WHERE role = 'node' AND revoked_at IS NULL AND name = ?",
                (node,),
            ).fetchone()
            if holder == (credential_id, digest):
                return
            if holder:
                raise AlreadyJoined(
                    f"a node named {node} has already joined",
                    f"Give this one another --name. If it replaces that one: `reconciler token revoke {node}`.",
                )
            if connection.execute("SELECT 1 FROM grants WHERE id = ?", (credential_id,)).fetchone():
                raise RevokedCredential(
                    f"the credential of node {node} was revoked, or is another node's",
                    "To join again, start the agent with a new token.",
                )
            connection.execute(_ADD_GRANT, (credential_id, "node", node, self.clock(), None, digest))

    def secret(self, project: str, name: str) -> str | None:
        rows = self._file.rows("SELECT value FROM secrets WHERE project = ? AND name = ?", project, name)
        return str(rows[0][0]) if rows else None

    def secrets(self) -> list[SecretEntry]:
        rows = self._file.rows("SELECT project, name, updated_at FROM secrets ORDER BY project, name")
        return [SecretEntry(*row) for row in rows]

    def set_secret(self, project: str, name: str, value: str) -> None:
        check_name(project, "project")
        check_name(name, "secret")
        check_secret(value.encode(errors="surrogatepass"))
        with self._file.write() as connection:
            _note_value(connection, project, name)
            connection.execute(
                "REPLACE INTO secrets VALUES (?, ?, ?, ?)", (project, name, value, self.clock())
            )

    def delete_secret(self, project: str, name: str) -> None:
        if self.secret(project, name) is None:
            raise ReconcilerError(f"there is no secret {project}/{name}", "See `reconciler secret list`.")
        with self._file.write() as connection:
            _note_value(connection, project, name)
            connection.execute("DELETE FROM secrets WHERE project = ? AND name = ?", (project, name))

    def secret_mask(self, project: str) -> SecretMask:
        """For the present and former values of a project's secrets, or of every project's for ""."""
        # The values first: one that is replaced in between is then among the fingerprints.
        values = self._file.rows("SELECT value FROM secrets WHERE ? IN ('', project)", project)
        former = noted_fingerprints(self._file, project)
        return SecretMask(former.union(*(fingerprints(value) for (value,) in values)))


def _note_value(connection: Connection, project: str, name: str) -> None:
    """Before it is replaced or deleted: logs may hold it."""
    found = connection.execute("SELECT value FROM secrets WHERE project = ? AND name = ?", (project, name))
    for (value,) in found.fetchall():
        note_fingerprints(connection, project, fingerprints(value))


def check_name(name: str, what: str) -> None:
    if not _NAME.fullmatch(name):
        raise ReconcilerError(
            f"{name[:120]!r} is not a valid name for a {what}",
            "Use up to 100 letters, digits, '-', '_' and '.', starting with a letter or digit.",
        )


def check_secret(value: bytes) -> str:
    """The value as text, if an environment variable can hold it."""
    if not value:
        raise ReconcilerError("the secret's value is empty", "Pipe it in, or give --from-file.")
    if len(value) > LARGEST_SECRET:
        raise ReconcilerError(
            f"the secret's value is over {LARGEST_SECRET >> 10} KiB",
            "Jobs get it as an environment variable.",
        )
    text = value.decode(errors="replace")
    if "\0" in text or text.encode() != value:
        raise ReconcilerError("the secret's value isn't UTF-8 text", "Encode it first, as with `base64`.")
    return text
