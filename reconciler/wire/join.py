"""How an agent trades its token for a credential.

The agent makes the credential and stores it before it asks, and sends only its digest. So asking again is
harmless, and no crash can leave the server knowing a credential that the node has lost.
"""

import re
from typing import Annotated

from msgspec import Meta

from reconciler.model.errors import ReconcilerError
from reconciler.model.value import Value
from reconciler.wire.tokens import ID_PATTERN, SHA256_PATTERN

VERSION = 1
JOIN_PATH = "/api/v1/agent/join"
SYNC_PATH = "/api/v1/agent/sync"

_NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}")


class JoinRequest(Value, frozen=True):
    version: int
    node: str
    id: Annotated[str, Meta(pattern=rf"^{ID_PATTERN}\Z")]
    digest: Annotated[str, Meta(pattern=rf"^{SHA256_PATTERN}\Z")]


def is_node_name(name: str) -> bool:
    return _NODE_NAME.fullmatch(name) is not None


def check_node_name(name: str) -> str:
    if not is_node_name(name):
        raise ReconcilerError(
            f"{name[:300]!r} is not a valid node name",
            "Give --name up to 253 letters, digits, '-', '_' and '.', starting with a letter or digit.",
        )
    return name
