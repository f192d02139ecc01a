"""Trades a token for a cookie, and serves the few files that need neither."""

import re
import shlex
from urllib.parse import parse_qs

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool

from reconciler.server.auth import HttpError
from reconciler.server.dashboard.rendering import HEADERS, STATIC, render, send
from reconciler.server.dashboard.sessions import Sessions, cookie_name
from reconciler.wire.addresses import is_loopback

_OWN_PAGE = re.compile(r"/(?![/\\])[!-~]*")

router = APIRouter(include_in_schema=False)


def form(request: Request, refusal: HttpError, then: str) -> Response:
    page = render("sign_in.html", problem=refusal.message, then=then, command=_token_command(request))
    response = send(request, page, refusal.status)
    if refusal.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _token_command(request: Request) -> str:
    """What makes a token that this very server accepts. It has a path, so it is only for the server's own machine."""
    state, client = request.app.state, request.client.host if request.client else ""
    is_proxied = any(each in request.headers for each in ("forwarded", "x-forwarded-for", "x-real-ip"))
    if is_proxied or not (is_loopback(client) and is_loopback(request.url.hostname or "")):
        return ""
    if state.server.backend().target.backend == "kubernetes":
        return ""
    return f"reconciler token create --role read --state-dir {shlex.quote(str(state.access.state_dir))}"


@router.get("/sign-in")
def follow_link(request: Request, token: str = "", failed: str = "") -> Response:
    """It redirects even where the token is refused, so that none stays in the address bar."""
    if not token:
        return form(request, HttpError(401, "that link no longer works" if failed else ""), "/")
    try:
        return _signed_in(request, token, "/")
    except HttpError:
        return RedirectResponse("/sign-in?failed=1", 303, HEADERS)


@router.post("/sign-in")
async def submit_form(request: Request) -> Response:
    _refuse_other_sites(request)
    fields = {key: each[0] for key, each in parse_qs((await request.body()).decode(errors="replace")).items()}
    then = fields["then"] if _OWN_PAGE.fullmatch(fields.get("then", "")) else "/"
    try:
        return await run_in_threadpool(_signed_in, request, fields.get("token", ""), then)
    except HttpError as refusal:
        return form(request, refusal, then)


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    _refuse_other_sites(request)
    request.app.state.sessions.close(request)
    response = RedirectResponse("/sign-in", 303, HEADERS)
    response.delete_cookie(cookie_name(request))
    return response


@router.get("/static/{name}")
async def static(request: Request, name: str) -> Response:
    if name not in STATIC:
        raise HttpError(404, "there is no such file")
    return send(request, STATIC[name], cache="no-cache")


def _signed_in(request: Request, token: str, then: str) -> Response:
    sessions: Sessions = request.app.state.sessions
    session, caller = sessions.open(token)
    if then == "/" and caller.role == "user":
        then = "/jobs"  # which lists their own first
    response = RedirectResponse(then, 303, HEADERS)
    # Lax, so that a link from a chat or a pull request opens signed in. No GET changes anything.
    secure = request.url.scheme == "https"
    response.set_cookie(cookie_name(request), session, httponly=True, samesite="lax", secure=secure)
    return response


def _refuse_other_sites(request: Request) -> None:
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HttpError(403, "this form was sent from another site", "Use the dashboard's own.")
