"""A run's output on disk: its beginning and its latest part, in files named by their offset in the whole."""

import os
import re
from contextlib import suppress
from pathlib import Path

SEGMENT_BYTES = 8 << 20
SEGMENTS = 8
CHUNK_BYTES = 1 << 20


def keep(source: int, folder: Path, segment_bytes: int) -> None:
    """Copies a pipe to the folder until it closes, after what is there. What a full disk can't take is dropped."""
    starts, size = _starts(folder) or [0], 0
    with suppress(OSError):
        size = _segment(folder, starts[-1]).stat().st_size
    while data := os.read(source, CHUNK_BYTES):
        while data:
            if size >= segment_bytes:
                starts.append(starts[-1] + size)
                size = 0
            piece, data = data[: segment_bytes - size], data[segment_bytes - size :]
            with suppress(OSError):
                if len(starts) > SEGMENTS:
                    _segment(folder, starts.pop(1)).unlink()
                with _segment(folder, starts[-1]).open("ab", buffering=0) as file:
                    size += file.write(piece)


def read(folder: Path, offset: int) -> tuple[bytes, int]:
    """A piece from the offset on, and where the next begins. A line stands in for output that is gone."""
    for start in _starts(folder):
        if start > offset:
            return f"\n[reconciler: {start - offset:,} bytes of output were dropped]\n".encode(), start
        with suppress(FileNotFoundError), _segment(folder, start).open("rb") as file:
            file.seek(min(offset - start, os.fstat(file.fileno()).st_size))  # far beyond, it would fail
            if data := file.read(CHUNK_BYTES):
                return data, offset + len(data)
    return b"", offset


def tail(folder: Path, size: int) -> str:
    """It begins with a whole line if it can, since the rest of a secret wouldn't be recognised."""
    data = b"".join(_segment(folder, start).read_bytes() for start in _starts(folder)[-2:])
    first_end = re.compile(rb"[\r\n](?=[^\r\n])").search(data, len(data) - size) if len(data) > size else None
    return (data[first_end.end() :] if first_end else data[-size:]).decode(errors="replace")


def cause_in(output: str) -> str:
    """The one line that says why a step failed, less any password in an address."""
    lines = re.sub(r"://[^/@\s]*@", "://***@", output).strip().splitlines() or ["it gave no cause"]
    return next((line for line in lines if line.lower().startswith(("fatal", "error"))), lines[-1])[:500]


def _starts(folder: Path) -> list[int]:
    try:
        names = [name.partition(".") for name in os.listdir(folder)]  # noqa: PTH208  # a glob has to be compiled
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    return sorted(int(stem) for stem, _, suffix in names if suffix == "log" and stem.isdecimal())


def _segment(folder: Path, start: int) -> Path:
    return folder / f"{start}.log"
