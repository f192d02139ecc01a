"""Errors as pages, for a person who has typed an address or followed a link."""

from fastapi import Request, Response

from reconciler.repo.suggest import closest
from reconciler.server.dashboard.rendering import SECTIONS, render, send
from reconciler.wire.api import Failure


def is_for_a_browser(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "") and not request.url.path.startswith("/api/")


def failure_page(request: Request, failure: Failure, status: int, meant: str = "") -> Response:
    """It says nothing of the cluster, as the caller may not have signed in."""
    error = {"message": failure.error, "hint": "" if "/openapi.json" in failure.hint else failure.hint}
    return send(request, render("failure.html", section="", status=None, error=error, meant=meant), status)


def no_such_page(request: Request) -> Response:
    path = request.url.path
    first, *rest = path.strip("/").split("/")
    section = closest(f"/{first}", SECTIONS.values()) or ""
    keeps_rest = len(rest) == {"/jobs": 2, "/nodes": 1}.get(section)
    meant = "/".join([section, *rest]) if keeps_rest else section
    return failure_page(request, Failure(f"there is no page {path!r}", ""), 404, meant)
