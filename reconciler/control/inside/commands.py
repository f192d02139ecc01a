"""`exec`: runs a command in a running job."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

import msgspec

from reconciler.control.service import Service
from reconciler.model.errors import ReconcilerError
from reconciler.wire.streams import (
    FRAME_BYTES,
    Channel,
    Exec,
    Frame,
    NotRunningYet,
    Operation,
    Stream,
    TerminalSize,
    exit_code_of,
)

OnData = Callable[[bytes], object]

_SHELL = "if command -v bash >/dev/null; then exec bash; else exec sh; fi"
_START_SECONDS = 5.0  # for a job that was submitted a moment ago


class ExecResult(NamedTuple):
    """How a command ended, and what it printed that no callback took."""

    exit_code: int
    output: bytes
    errors: bytes


def words_of(command: str | Sequence[str]) -> tuple[str, ...]:
    """As for `run`, a string, or one word with spaces, is a script. No command is a shell."""
    words = [command] if isinstance(command, str) else list(command)
    if any("\0" in word or word.encode(errors="replace").decode() != word for word in words):
        raise ReconcilerError("the command isn't UTF-8 text", "Send other bytes as its input.")
    if words in ([], [""]):
        return ("sh", "-c", _SHELL)
    is_script = isinstance(command, str) or (len(words) == 1 and len(words[0].split()) > 1)
    return ("sh", "-c", words[0]) if is_script else tuple(words)


def open_once_started(service: Service, job: str, replica: int, operation: Operation) -> Stream:
    until = time.monotonic() + _START_SECONDS
    while True:
        try:
            return service.open_stream(job, replica, operation)
        except NotRunningYet:
            if time.monotonic() >= until:
                raise
        time.sleep(0.1)


def start_command(service: Service, job: str, replica: int, operation: Exec) -> "RunningCommand":
    return RunningCommand(open_once_started(service, job, replica, operation))


def run_command(
    service: Service,
    job: str,
    replica: int,
    command: str | Sequence[str],
    given: Iterable[bytes],
    on_output: OnData | None,
    on_errors: OnData | None,
) -> ExecResult:
    """With pipes."""
    output, errors = bytearray(), bytearray()
    running = start_command(service, job, replica, Exec(words_of(command)))
    code = running.finish(given, on_output or output.extend, on_errors or errors.extend)
    return ExecResult(code, bytes(output), bytes(errors))


class RunningCommand:
    """A command in a job. It is hung up on if `finish` is interrupted."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._input_failure: Exception | None = None

    def resize(self, size: TerminalSize) -> None:
        """It doesn't block, so a signal handler may call it."""
        frame = Frame(Channel.RESIZE, msgspec.json.encode(size))
        threading.Thread(target=self._stream.send, args=(frame,), daemon=True).start()

    def finish(self, given: Iterable[bytes], on_output: OnData, on_errors: OnData) -> int:
        """Passes the input on from another thread, and returns the exit code."""
        with closing(self._stream) as stream:
            threading.Thread(target=self._feed, args=(given,), daemon=True).start()
            try:
                while (frame := stream.receive()).channel != Channel.END:
                    (on_errors if frame.channel == Channel.ERRORS else on_output)(frame.data)
            finally:
                if self._input_failure:
                    raise self._input_failure
            return exit_code_of(frame)

    def _feed(self, given: Iterable[bytes]) -> None:
        try:
            for data in given:
                for start in range(0, len(data), FRAME_BYTES):
                    self._stream.send(Frame(Channel.INPUT, data[start : start + FRAME_BYTES]))
            self._stream.send(Frame(Channel.INPUT_END))
        except Exception as error:  # the command must not take half its input for all
            self._input_failure = error
            self._stream.close()
