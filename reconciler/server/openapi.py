"""Describes our msgspec bodies in the OpenAPI document, which FastAPI can do only for pydantic's."""

from typing import Any

import msgspec
from fastapi import FastAPI, Response

_KINDS: list[Any] = []
_MARK = "x-kind"


def described(answer: Any, request: Any = None) -> dict[str, Any]:
    """A route's `openapi_extra`. The schemas themselves are made only when the document is asked for."""
    extra: dict[str, Any] = {"responses": {"200": {"description": "Done", **_content(answer)}}}
    if request is not None:
        extra["requestBody"] = {"required": True, **_content(request)}
    return extra


def _content(kind: Any) -> dict[str, Any]:
    _KINDS.append(kind)
    return {"content": {"application/json": {"schema": {_MARK: len(_KINDS) - 1}}}}


def document(app: FastAPI) -> Response:
    schemas, components = msgspec.json.schema_components(_KINDS, ref_template="#/components/schemas/{name}")

    def filled(value: Any) -> Any:
        if isinstance(value, dict) and _MARK in value:
            return schemas[value[_MARK]]
        if isinstance(value, dict):
            return {key: filled(each) for key, each in value.items()}
        return [filled(each) for each in value] if isinstance(value, list) else value

    whole = filled(app.openapi())
    whole.setdefault("components", {}).setdefault("schemas", {}).update(components)
    return Response(msgspec.json.encode(whole), media_type="application/json")
