"""Versioned JSON files that users pass between commands."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from reconciler.model.errors import ReconcilerError
from reconciler.wire.versions import JsonFormat

T = TypeVar("T")


class _FileKind(msgspec.Struct):
    kind: str = ""


def read_file(path: Path, hint: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ReconcilerError(f"can't read {path}: {error.strerror}", hint) from error


def parse_versioned(data: bytes, source: str, shape: type[T], kind: str, format: JsonFormat, hint: str) -> T:
    """`source` names the data in messages."""
    try:
        # PowerShell's `>` writes UTF-16, and editors add a byte-order mark.
        text = data.decode(json.detect_encoding(data))
        if msgspec.json.decode(text, type=_FileKind).kind != kind:
            raise ReconcilerError(f"{source} is not a {kind} file", hint)
        return format.decode(text, shape, source)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ReconcilerError(f"{source} is not a {kind} file: {error}", hint) from error


def write_json(path: Path, value: object) -> None:
    """A regular file is replaced whole or not at all."""
    from reconciler.agent.supervisor import files  # here, as most commands only read

    data = msgspec.json.encode(value) + b"\n"
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
        else:
            files.replace(path.resolve(), data)
    except OSError as error:
        raise ReconcilerError(
            f"can't write {path}: {error.strerror}", "Check the folder and its space."
        ) from error
