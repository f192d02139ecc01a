"""The text of a token or of a node's credential: `rcn1.ID.SECRET`, then the server's fingerprint, if any."""

import hashlib
import re
import secrets
from dataclasses import dataclass, field
from typing import Literal, Self

from reconciler.model.errors import ReconcilerError
from reconciler.wire.versions import check_version

VERSION = 1
ID_PATTERN = "[0-9a-f]{12}"
SHA256_PATTERN = "[0-9a-f]{64}"

Role = Literal["agent", "plan", "read", "user", "admin", "node"]
"""An `agent` token only joins. It is traded for a credential, whose role is `node`."""

_PREFIX = re.compile(r"rcn([0-9]{1,6})\.")
_TOKEN = re.compile(rf"rcn{VERSION}\.({ID_PATTERN})\.([0-9a-f]{{40}})(?:\.({SHA256_PATTERN}))?")


@dataclass(frozen=True)
class Token:
    """A token or a node's credential, split into its parts."""

    id: str  # public: it names the token in lists
    secret: str = field(repr=False)
    pin: str = ""  # the SHA-256 of the server's certificate

    @classmethod
    def generate(cls, pin: str = "") -> Self:
        return cls(secrets.token_hex(6), secrets.token_hex(20), pin)

    @classmethod
    def parse(cls, text: str) -> Self:
        """No message repeats the text, which may be most of a real token."""
        text = text.strip()
        if prefix := _PREFIX.match(text):
            check_version(int(prefix[1]), VERSION, "the token")
        if not (match := _TOKEN.fullmatch(text)):
            raise ReconcilerError(
                "the token is cut short or mistyped" if prefix else "that isn't a reconciler token",
                f"Give the whole line that `reconciler token create` printed. It starts with rcn{VERSION}.",
            )
        return cls(match[1], match[2], match[3] or "")

    @property
    def text(self) -> str:
        return ".".join(filter(None, (f"rcn{VERSION}", self.id, self.secret, self.pin)))

    @property
    def digest(self) -> str:
        """All that a server keeps. With 160 random bits behind it, a slow hash would add nothing."""
        return hashlib.sha256(f"{self.id}.{self.secret}".encode()).hexdigest()
