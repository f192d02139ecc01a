"""The routes for tokens and secrets."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from reconciler.server import bodies
from reconciler.server.auth import require
from reconciler.server.limits import SizeLimit
from reconciler.server.tls import fingerprint
from reconciler.store.access import AccessStore
from reconciler.wire import access as wire
from reconciler.wire.access import SECRETS_PATH, TOKENS_PATH, VERSION

LARGER = {SECRETS_PATH: SizeLimit(7 * wire.LARGEST_SECRET, "admin")}
"""For `BodyLimit`. JSON may spell one byte with six."""

router = APIRouter(tags=["access"], dependencies=[Depends(require("admin"))])


async def _access(request: Request) -> AccessStore:
    access: AccessStore = request.app.state.access
    return access


async def _new_token(request: Request) -> wire.NewToken:
    return await bodies.read(request, wire.NewToken, VERSION)


async def _new_secret(request: Request) -> wire.NewSecret:
    return await bodies.read(request, wire.NewSecret, VERSION)


_Access = Annotated[AccessStore, Depends(_access)]


@router.post(TOKENS_PATH)
def create_token(access: _Access, asked: Annotated[wire.NewToken, Depends(_new_token)]) -> Response:
    """Takes `{"version", "role", "name", "lifetime"}`, in seconds, and gives `{"version", "token"}`."""
    token = access.create_token(asked.role, asked.name, asked.lifetime, fingerprint(access.state_dir))
    return bodies.answer(wire.CreatedToken(VERSION, token))


@router.get(TOKENS_PATH)
def list_tokens(access: _Access) -> Response:
    """Tokens and nodes' credentials, without their text."""
    return bodies.answer(wire.Grants(VERSION, tuple(access.grants())))


@router.delete(TOKENS_PATH + "/{which}")
def revoke_token(access: _Access, which: str) -> Response:
    """By id or name."""
    return bodies.answer(wire.Grants(VERSION, (access.revoke(which),)))


@router.get(SECRETS_PATH)
def list_secrets(access: _Access) -> Response:
    """Their names. No route gives a value."""
    return bodies.answer(wire.Secrets(VERSION, tuple(access.secrets())))


@router.put(SECRETS_PATH + "/{project}/{name}", status_code=204)
def set_secret(
    access: _Access, project: str, name: str, asked: Annotated[wire.NewSecret, Depends(_new_secret)]
) -> None:
    """Takes `{"version", "value"}`."""
    access.set_secret(project, name, asked.value)


@router.delete(SECRETS_PATH + "/{project}/{name}", status_code=204)
def delete_secret(access: _Access, project: str, name: str) -> None:
    """Running jobs keep the value that they were given."""
    access.delete_secret(project, name)
