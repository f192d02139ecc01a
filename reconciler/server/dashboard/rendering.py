"""Renders templates and sends them. Everything is escaped, and the browser may load nothing from elsewhere."""

import gzip
import hashlib
import re
import time
from collections.abc import Container
from importlib.resources import files
from typing import NamedTuple
from urllib.parse import quote, urlencode

from fastapi import Request, Response
from jinja2 import Environment, PackageLoader, StrictUndefined

from reconciler.model.gpu_map import condition
from reconciler.model.jobs import project_of
from reconciler.model.names import counted
from reconciler.model.quantities import rounded_duration
from reconciler.reports.event_text import STOPPED_FOR
from reconciler.reports.terminal_text import terminal_text
from reconciler.server.dashboard.map_shapes import blocks, number, slices

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
    " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
SECTIONS = {
    "Overview": "/",
    "Jobs": "/jobs",
    "Nodes": "/nodes",
    "Events": "/events",
    "Usage": "/usage",
    "Calendar": "/calendar",
}
_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PLAIN_WORD = re.compile(r"[a-z]+(?=(?:'[a-z]+)?[,:;]?(?: |$))")


class CompressedBody(NamedTuple):
    """A rendered page or a static file, gzipped once, with its ETag."""

    packed: bytes
    tag: str
    media_type: str


def _document(body: bytes, media_type: str) -> CompressedBody:
    return CompressedBody(gzip.compress(body, 3), f'W/"{hashlib.sha256(body).hexdigest()[:24]}"', media_type)


STATIC = {
    each.name: _document(each.read_bytes(), _TYPES[kind])
    for each in files("reconciler.server.dashboard").joinpath("static").iterdir()
    if (kind := each.name.rpartition(".")[2]) in _TYPES
}


def render(template: str, /, **values: object) -> CompressedBody:
    return _document(_TEMPLATES.get_template(template).render(values).encode(errors="replace"), "text/html")


def send(request: Request, document: CompressedBody, status: int = 200, cache: str = "no-store") -> Response:
    headers = HEADERS | {"ETag": document.tag, "Vary": "Accept-Encoding", "Cache-Control": cache}
    if status == 200 and request.headers.get("if-none-match") == document.tag:
        return Response(status_code=304, headers=headers)
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(document.packed, status, headers | {"Content-Encoding": "gzip"}, document.media_type)
    return Response(gzip.decompress(document.packed), status, headers, document.media_type)


def link(path: str, /, **query: object) -> str:
    given = urlencode({key: value for key, value in query.items() if value})
    return quote(path) + (f"?{given}" if given else "")


def _utc(at: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at))


def _sentence(text: str, names: Container[str] = ()) -> str:
    """A first word that is among `names`, or isn't a plain word, like a job's id, stays as it was typed."""
    word = _PLAIN_WORD.match(text)
    return text[0].upper() + text[1:] if word and word[0] not in names else text


_TEMPLATES = Environment(
    loader=PackageLoader("reconciler.server.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(link=link, counted=counted, condition=condition, project_of=project_of)
_TEMPLATES.globals.update(slices=slices, blocks=blocks, sections=SECTIONS, stopped_for=STOPPED_FOR)
_TEMPLATES.filters.update(number=number, duration=rounded_duration, utc=_utc, sentence=_sentence)
_TEMPLATES.filters.update(terminal=terminal_text)
