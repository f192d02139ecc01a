"""Versioned JSON files that users pass between commands."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec

from reconciler.model.errors import ReconcilerError

T = TypeVar("T")


class _Header(msgspec.Struct, rename="camel"):
    kind: str = ""
    format_version: int = 0


def read_versioned(path: Path, shape: type[T], kind: str, version: int, hint: str) -> T:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ReconcilerError(f"can't read {path}: {error.strerror}", hint) from error
    try:
        # PowerShell's `>` writes UTF-16, and editors add a byte-order mark.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        header = msgspec.json.decode(text, type=_Header)
        if header.kind != kind:
            raise ReconcilerError(f"{path} is not a {kind} file", hint)
        if header.format_version > version:
            message = (
                f"{path} has format version {header.format_version}, and this release reads up to {version}"
            )
            raise ReconcilerError(message, "Upgrade reconciler.")
        return msgspec.json.decode(text, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ReconcilerError(f"{path} is not a {kind} file: {error}", hint) from error


def write_json(path: Path, value: object) -> None:
    """A regular file is replaced whole or not at all."""
    data = msgspec.json.encode(value) + b"\n"
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
            return
        target = path.resolve()
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ReconcilerError(
            f"can't write {path}: {error.strerror}", "Check the folder and its space."
        ) from error
