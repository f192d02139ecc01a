"""The files of a run's folder, and writes that a crash can't leave half done."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

VERSION = 2  # that of `agent.disk.FORMAT`, which needs more than the standard library

CLAIM = "claim.json"  # made at most once: by a supervisor, or by an agent that cancels the start
CONTROL = "control.json"  # from the agent: stop, grace period, timeout
FILLING = "filling.json"  # from the agent: what it does to the working folder, before there is a claim
MAIN = "main.json"  # the process of the command or of the step before it, and its end while others are left
SOURCE = "source.json"  # the commit that was checked out
HEIR = "heir.json"  # the supervisor that took over from a killed one
END = "end.json"  # how it ended; written once none of its processes is left

Json = dict[str, Any]

KILLED = "its supervisor was killed"
EXIT_UNKNOWN = f"{KILLED}, so whether it succeeded isn't known"


def encode(content: Json) -> bytes:
    return json.dumps({"version": VERSION, **content}).encode()


def read(path: Path) -> Json:
    """Empty where the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def end_on_record(folder: Path) -> Json:
    """What the files alone say of a run whose processes are gone, and whose supervisor wrote no end."""
    main = read(folder / MAIN)
    marks_its_command = read(folder / CLAIM).get("version", 1) > 1
    if marks_its_command and not main.get("isCommand"):
        return {"state": "vanished", "message": f"{KILLED} before the command started"}
    return main.get("end") or {"state": "exited", "message": EXIT_UNKNOWN}


def replace(path: Path, data: bytes, durable: bool = False) -> None:
    with _draft(path, data, durable) as draft:
        draft.replace(path)


def create(path: Path, data: bytes) -> bool:
    """Creates the file unless it exists. Of callers that race, exactly one gets True."""
    with suppress(FileExistsError), _draft(path, data, durable=True) as draft:
        os.link(draft, path)
        return True
    return False


@contextmanager
def _draft(path: Path, data: bytes, durable: bool) -> Iterator[Path]:
    """A hidden file with the data, for the caller to put in place."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
