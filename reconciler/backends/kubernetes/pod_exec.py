"""A command in a running Pod, as a `Stream`.

Kubernetes leaves a command running when its connection drops. So a shell starts it, and first prints its process id,
by which a second `exec` can hang up on it. That line also tells a command that has begun from an image with no shell.
"""

import threading
from collections.abc import Sequence
from contextlib import closing, suppress

import msgspec

from reconciler.backends.kubernetes.api import KubeApi
from reconciler.backends.kubernetes.objects import ErrorStatus
from reconciler.backends.kubernetes.pod_sockets import exec_socket
from reconciler.model.errors import ReconcilerError
from reconciler.wire.streams import Channel, Frame, Stream, StreamCut, StreamEnd, TerminalSize

SAY_PROCESS_ID = "echo $$"
_HANG_UP = 'for signal in HUP CONT; do kill -s $signal -- "-$1" || kill -s $signal "$1"; done'
_END_OF_FILE = b"\x04"
_ANSWER_SECONDS = 30.0


class NoShell(ReconcilerError):
    """The Pod's image has no `/bin/sh`."""


class EndedEarly(ReconcilerError):
    """A script has exited before it printed its process id."""

    def __init__(self, end: StreamEnd, said: str) -> None:
        super().__init__(end.error or said or f"a script in the Pod exited with {end.exit_code}")
        self.exit_code = end.exit_code


class PodCommand:
    """The opener's end of one `exec`."""

    def __init__(
        self, api: KubeApi, pod: str, command: Sequence[str], terminal: TerminalSize | None, *, stdin: bool
    ) -> None:
        self._api, self._pod, self._has_terminal = api, pod, terminal is not None
        self._socket = exec_socket(api, pod, command, stdin=stdin, tty=self._has_terminal)
        self._unread: list[Frame] = []
        self._to_hang_up: list[str] = []  # its process id, while it runs
        if terminal:
            self._resize(terminal)

    def await_process_id(self) -> None:
        """For a script that has `SAY_PROCESS_ID`. If it fails, the stream is closed."""
        timer = threading.Timer(_ANSWER_SECONDS, self.close)
        timer.start()
        try:
            self._read_process_id()
        except BaseException:
            self.close()
            raise
        finally:
            timer.cancel()

    def _read_process_id(self) -> None:
        output = b""
        while b"\n" not in output:
            frame = self._socket.receive()
            if frame.channel == Channel.END:
                end = _end_of(frame.data)
                said = (output + b"".join(each.data for each in self._unread)).decode(errors="replace")
                is_bare = "/bin/sh" in end.error + said
                raise NoShell("its image has no /bin/sh") if is_bare else EndedEarly(end, said.strip())
            if frame.channel == Channel.OUTPUT:
                output += frame.data
            else:
                self._unread.append(frame)
        line, _, rest = output.partition(b"\n")
        if not line.strip().isdigit():  # some runtimes print their own failure
            said = line.decode(errors="replace").strip()
            raise NoShell("its image has no /bin/sh") if "/bin/sh" in said else ReconcilerError(said)
        self._to_hang_up.append(line.strip().decode())
        self._unread += [Frame(Channel.OUTPUT, rest)] if rest else []

    def send(self, frame: Frame) -> None:
        if frame.channel == Channel.RESIZE and self._has_terminal:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                self._resize(msgspec.json.decode(frame.data, type=TerminalSize))
        elif frame.channel == Channel.INPUT_END and self._has_terminal:
            self._socket.send(Frame(Channel.INPUT, _END_OF_FILE))
        elif frame.channel in (Channel.INPUT, Channel.INPUT_END):
            self._socket.send(frame)

    def _resize(self, size: TerminalSize) -> None:
        rows, columns = clamped(size)
        self._socket.send(Frame(Channel.RESIZE, msgspec.json.encode({"Width": columns, "Height": rows})))

    def receive(self) -> Frame:
        frame = self._unread.pop(0) if self._unread else self._socket.receive()
        if frame.channel != Channel.END:
            return frame
        self._to_hang_up.clear()
        return _end_of(frame.data).frame()

    def close(self) -> None:
        """It doesn't block, but a process that exits waits for the hang-up."""
        self._socket.close()
        with suppress(IndexError):
            threading.Thread(target=self._hang_up, args=[self._to_hang_up.pop()], daemon=False).start()

    def _hang_up(self, process: str) -> None:
        with suppress(ReconcilerError):  # as when the Pod has ended
            command = shell(_HANG_UP, process)
            with closing(exec_socket(self._api, self._pod, command, stdin=False, tty=False)) as socket:
                _wait_for_the_end(socket)


def _wait_for_the_end(socket: Stream) -> None:
    timer = threading.Timer(_ANSWER_SECONDS, socket.close)
    timer.start()
    try:
        while socket.receive().channel != Channel.END:
            pass
    finally:
        timer.cancel()


def shell(script: str, *arguments: str) -> tuple[str, ...]:
    return ("/bin/sh", "-c", script, "reconciler", *arguments)


def clamped(size: TerminalSize) -> tuple[int, int]:
    """Its rows and columns, as a terminal can hold them."""
    return min(max(size.rows, 0), 0xFFFF), min(max(size.columns, 0), 0xFFFF)


def _end_of(data: bytes) -> StreamEnd:
    try:
        status = msgspec.json.decode(data, type=ErrorStatus)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise StreamCut("the end of the stream can't be read") from None
    causes = {each.reason: each.message for each in status.details.causes} if status.details else {}
    if (code := causes.get("ExitCode", "")).isdecimal():
        return StreamEnd(int(code))
    return (
        StreamEnd(1, f"Kubernetes couldn't run the command: {status.message}")
        if status.message
        else StreamEnd()
    )
