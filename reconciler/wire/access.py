"""What an administrator sends and sees of tokens and secrets. No answer ever holds a secret's value."""

from typing import Literal

from reconciler.model.people import Caller
from reconciler.model.value import Value
from reconciler.wire.tokens import Role

VERSION = 1
TOKENS_PATH = "/api/v1/tokens"
SECRETS_PATH = "/api/v1/secrets"
LARGEST_SECRET = 64 << 10  # Linux passes a process no variable over 128 KiB

TokenRole = Literal["agent", "plan", "read", "user", "admin"]


class Grant(Value, frozen=True):
    """A token, or a node's credential, whose name is that of the node."""

    id: str
    role: Role
    name: str
    created_at: float
    expires_at: float | None
    revoked_at: float | None

    @property
    def caller(self) -> Caller:
        """For a route that admits people or CI. A token with no name goes by its id."""
        assert self.role in ("plan", "read", "user", "admin")
        return Caller(self.name or f"token-{self.id}", self.role)

    def state(self, now: float) -> Literal["valid", "expired", "revoked"]:
        if self.revoked_at is not None:
            return "revoked"
        return "expired" if self.expires_at is not None and self.expires_at <= now else "valid"


class SecretEntry(Value, frozen=True):
    project: str
    name: str
    updated_at: float


class NewToken(Value, frozen=True):
    version: int
    role: TokenRole
    name: str = ""
    lifetime: float | None = None  # seconds


class CreatedToken(Value, frozen=True):
    version: int
    token: str


class Grants(Value, frozen=True):
    version: int
    tokens: tuple[Grant, ...]


class NewSecret(Value, frozen=True):
    version: int
    value: str


class Secrets(Value, frozen=True):
    version: int
    secrets: tuple[SecretEntry, ...]
