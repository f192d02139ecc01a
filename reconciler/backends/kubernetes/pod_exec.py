"""A command in a running Pod, as a `Stream`.

Kubernetes leaves a command running when its connection drops, and at most ends its input. So a shell starts it, and
first prints its process id. A second `exec`, the *watcher*, only waits for the end of its own input, and then hangs up
on that process. That works even if this process is killed. The printed line also tells a command that has begun from
an image with no shell.

With no terminal the shell stays, as the command's parent, for two reasons. containerd ends a command's input once its
output is closed, which would cut `cat >file` short. And the API server reports success when its own connection to the
node breaks. So the shell exits with another code for a real success, and a reported one is taken for a break.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from reconciler.backends.kubernetes.api import KubeApi
from reconciler.backends.kubernetes.objects import ErrorStatus
from reconciler.backends.kubernetes.pod_sockets import exec_socket
from reconciler.model.errors import ReconcilerError
from reconciler.wire.streams import Channel, Frame, StreamCut, StreamEnd, TerminalSize

_SUCCESS = 251
RUN_ON_A_TERMINAL = 'echo $$; exec "$@"'
RUN_ON_PIPES = (
    f'echo $$; (exec "$@") && exit {_SUCCESS}; code=$?; exit $((code == {_SUCCESS} ? code - 1 : code))'
)
_WATCH = """
echo watching
while read -r line; do :; done
kill -0 "$1" 2>/dev/null || exit  # what it has left in the background stays
for signal in HUP CONT; do kill -s $signal -- "-$1" || kill -s $signal "$1"; done 2>/dev/null"""
_HEARTBEAT_SECONDS = 20.0  # so that nothing on the way closes the watcher's connection as idle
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
        self._has_parent = False
        self._sockets = [self._socket]
        self._closed = threading.Event()
        if terminal:
            self._resize(terminal)

    def await_process_id(self) -> None:
        """For a script that ends with `RUN_ON_A_TERMINAL` or `RUN_ON_PIPES`. If it fails, the stream is closed."""
        timer = threading.Timer(_ANSWER_SECONDS, self.close)
        timer.start()
        try:
            self._watch(self._read_process_id())
            self._has_parent = not self._has_terminal
        except BaseException:
            self.close()
            raise
        finally:
            timer.cancel()

    def _read_process_id(self) -> str:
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
        self._unread += [Frame(Channel.OUTPUT, rest)] if rest else []
        return line.strip().decode()

    def _watch(self, process: str) -> None:
        def keep_open() -> None:
            while not self._closed.wait(_HEARTBEAT_SECONDS):
                watcher.send(Frame(Channel.INPUT, b"\n"))

        with suppress(ReconcilerError):  # as when the command has ended the job already
            watcher = exec_socket(self._api, self._pod, shell(_WATCH, process), stdin=True, tty=False)
            self._sockets.append(watcher)
            watcher.receive()
            threading.Thread(target=keep_open, daemon=True).start()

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
        end = _end_of(frame.data)
        if self._has_parent and end.exit_code == 0:
            raise StreamCut("Kubernetes lost its connection to the node")
        return (StreamEnd() if self._has_parent and end.exit_code == _SUCCESS else end).frame()

    def close(self) -> None:
        self._closed.set()
        for socket in self._sockets:
            socket.close()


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
