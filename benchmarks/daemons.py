"""Programs that run for as long as a benchmark does, and waiting for what they do."""

import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from benchmarks.bench import CheckFailed

T = TypeVar("T")
_PATIENCE = 180.0


@contextmanager
def daemon(log: Path, env: Mapping[str, str], *command: object) -> Iterator[None]:
    with log.open("wb") as file:
        words = list(map(str, command))
        process = subprocess.Popen(
            words, env=env, cwd=log.parent, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def until(found: Callable[[], T | None], what: str, every: float = 0.02) -> T:
    deadline = time.monotonic() + _PATIENCE
    while not (result := found()):
        if time.monotonic() > deadline:
            raise CheckFailed(f"waited for {what} in vain")
        time.sleep(every)
    return result
