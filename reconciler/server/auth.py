"""Checks each request's token and role."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated

from fastapi import Depends, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.concurrency import run_in_threadpool

from reconciler.model.errors import ReconcilerError
from reconciler.store.access import AccessStore
from reconciler.wire.access import Grant
from reconciler.wire.tokens import Role, Token

_BEARER = HTTPBearer(auto_error=False, description="What `reconciler token create` printed.")
_INCLUDES: dict[Role, tuple[Role, ...]] = {"admin": ("read", "plan", "user"), "read": ("plan",)}
_NEW_TOKEN = "An administrator makes a token with `reconciler token create`."


class HttpError(Exception):
    """Raised in a route, it becomes an answer with this status and the body that every error has."""

    def __init__(self, status: int, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.hint = hint

    def response(self) -> JSONResponse:
        headers = {"WWW-Authenticate": "Bearer"} if self.status == 401 else None
        return JSONResponse({"error": self.message, "hint": self.hint}, self.status, headers)


def require(*roles: Role) -> Callable[..., Awaitable[Grant]]:
    """A dependency, as in `Depends(require("read"))`, whose value is the caller's grant. Any one role will do."""

    async def check(
        request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
    ) -> Grant:
        return await admit(request.app.state.access, bearer.credentials if bearer else "", *roles)

    return check


def bearer_token(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


async def admit(access: AccessStore, token: str, *roles: Role) -> Grant:
    """`authorize`, for the event loop. It takes a thread only where it has to read the file."""
    if grant := access.recall(_parsed(token)):
        return _checked(access, grant, roles)
    return await run_in_threadpool(authorize, access, token, *roles)


def authorize(access: AccessStore, token: str, *roles: Role) -> Grant:
    try:
        grant = access.find(_parsed(token))
    except ReconcilerError as error:  # its message has a path, and the caller isn't authenticated yet
        hint = "Run `reconciler token list` on the server to see why."
        raise HttpError(503, "the server can't read its tokens", hint) from error
    if grant is None:
        hint = f"{_NEW_TOKEN} It must be given the server's own state folder."
        raise HttpError(401, "the server doesn't know this token", hint)
    return _checked(access, grant, roles)


def _parsed(token: str) -> Token:
    if not token:
        raise HttpError(
            401, "this needs a token", f"Run `reconciler login`, or set RECONCILER_TOKEN. {_NEW_TOKEN}"
        )
    try:
        return Token.parse(token)
    except ReconcilerError as error:
        raise HttpError(401, error.message, error.hint) from None


def _checked(access: AccessStore, grant: Grant, roles: tuple[Role, ...]) -> Grant:
    what = f"the credential of node {grant.name}" if grant.role == "node" else f"the token {grant.id}"
    if (state := grant.state(access.clock())) != "valid":
        raise HttpError(401, f"{what} {'has expired' if state == 'expired' else 'was revoked'}", _NEW_TOKEN)
    if {grant.role, *_INCLUDES.get(grant.role, ())}.isdisjoint(roles):
        role = " or ".join(roles)
        hint = "Only `reconciler agent run` calls this." if role == "node" else _NEW_TOKEN
        raise HttpError(403, f"this needs the role {role}, and {what} has the role {grant.role}", hint)
    return grant
