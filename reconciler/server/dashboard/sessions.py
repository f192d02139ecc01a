"""Who is signed in to the dashboard. A cookie is a random id for a token; the API doesn't accept it."""

import secrets
import threading
from contextlib import suppress

from fastapi import Request

from reconciler.model.errors import ReconcilerError
from reconciler.model.people import Caller
from reconciler.server.auth import HttpError, authorize, bearer_token
from reconciler.store.access import AccessStore
from reconciler.wire.tokens import Role

_ROLES: tuple[Role, ...] = ("read", "user")
_LINK_TOKEN = "dashboard-link"
_LINK_LIFETIME = 24 * 3600
_MOST_FOR_A_TOKEN = 1000


class Sessions:
    """The open sessions, in memory. Each ends with the server or its token, which every request checks."""

    def __init__(self, access: AccessStore) -> None:
        self._access = access
        self._lock = threading.Lock()
        self._tokens: dict[str, str] = {}
        self._of_grant: dict[str, list[str]] = {}

    def open(self, token: str) -> tuple[str, Caller]:
        """The new session's id, and whose it is."""
        grant, name = authorize(self._access, token, *_ROLES), secrets.token_urlsafe(32)
        with self._lock:
            self._tokens[name] = token
            names = self._of_grant.setdefault(grant.id, [])
            names.append(name)
            if len(names) > _MOST_FOR_A_TOKEN:
                self._tokens.pop(names.pop(0), None)
        return name, grant.caller

    def close(self, request: Request) -> None:
        self._tokens.pop(request.cookies.get(cookie_name(request), ""), None)

    def check(self, request: Request) -> Caller:
        session = request.cookies.get(cookie_name(request), "")
        token = bearer_token(request.headers) or self._tokens.get(session)
        if not token:
            raise HttpError(401, "")
        return authorize(self._access, token, *_ROLES).caller


def cookie_name(request: Request) -> str:
    """A browser shares cookies between a host's ports, where several servers may listen."""
    _, port = request.scope.get("server") or ("", 0)
    return f"reconciler-{port}"


def sign_in_link(access: AccessStore, address: str, *, with_token: bool) -> str:
    """Revokes the last start's link. Without a token, or where none can be made, it leads to the form."""
    with suppress(ReconcilerError):
        for grant in access.grants():
            if (grant.name, grant.role, grant.revoked_at) == (_LINK_TOKEN, "read", None):
                access.revoke(grant.id)
        if with_token:
            return f"{address}/sign-in?token={access.create_token('read', _LINK_TOKEN, _LINK_LIFETIME)}"
    return f"{address}/"
