"""Versioned messages as the bodies of requests and answers."""

from typing import TypeVar

import msgspec
from fastapi import Request, Response

from reconciler.server.auth import HttpError
from reconciler.wire.versions import decode

T = TypeVar("T")


async def read(request: Request, kind: type[T], known: int) -> T:
    try:
        return decode(await request.body(), kind, known, "the request")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = error if isinstance(error, msgspec.DecodeError) else "it isn't JSON"
        raise HttpError(400, f"can't read the request: {cause}", "See /openapi.json.") from None


def answer(message: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(message), status, {"Cache-Control": "no-store"}, "application/json")
