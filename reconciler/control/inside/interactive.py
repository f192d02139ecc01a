"""`run -it`: a job that lasts as long as one command on a terminal does.

It needs only `exec` and `sh`, so it works on every back end. The job's own command is a *holder*. The user's command is
then run in the job by a *wrapper*, which writes its process id into a file, and in the end the exit code. The holder
ends with that code, or when the wrapper has been hung up on, or when none has come. So no GPU stays held for nobody.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from reconciler.control.inside.commands import RunningCommand, words_of
from reconciler.control.inspecting.waiting_news import WaitingNews
from reconciler.control.service import Service
from reconciler.model.errors import ReconcilerError
from reconciler.wire.outage import Outage
from reconciler.wire.streams import Exec, NotRunningYet, TerminalSize

CONNECT_SECONDS = 60

# The working folder is the job's own, but may be read-only.
_HOLDER = """\
# Holds the job for the terminal of `reconciler run -it`.
for f in "$PWD/{name}" "/tmp/{name}" "/dev/shm/{name}"; do (set -C; : >"$f") 2>/dev/null && break; done
trap 'rm -f "$f"' EXIT
trap 'exit 143' TERM
exec 8<"$f"
n=0
until read -r pid <&8; do
    n=$((n + 1))
    [ $n -le {polls} ] || {{ echo "reconciler: nobody connected to this interactive job"; exit 1; }}
    sleep 0.2
done
rm -f "$f"
while kill -0 "$pid" 2>/dev/null; do sleep 0.2; done
read -r code <&8 || {{ echo "reconciler: its terminal was hung up"; exit 129; }}
exit "$code"
"""
_WRAPPER = """\
while :; do
    for f in "$PWD/{name}" "/tmp/{name}" "/dev/shm/{name}"; do [ -e "$f" ] && break 2; done
    sleep 0.1
done
exec 9>>"$f"
echo $$ >&9
trap : INT QUIT
"$@" 9>&-
code=$?
echo $code >&9
exit $code
"""
_POLL_SECONDS = 0.1
_RETRY_SECONDS = 2.0


class InteractiveRun:
    """Submit a job whose command is `holder`, and then `connect` to it."""

    def __init__(self, command: Sequence[str]) -> None:
        name = f".reconciler-terminal-{os.urandom(6).hex()}"
        self.holder = _HOLDER.format(name=name, polls=CONNECT_SECONDS * 5)
        self._command = ("sh", "-c", _WRAPPER.format(name=name), "reconciler", *words_of(command))
        self._is_interrupted = False

    def interrupt(self) -> None:
        """For a signal handler. It is remembered, since Python drops an exception that is raised in a finalizer."""
        self._is_interrupted = True
        raise KeyboardInterrupt

    def connect(
        self,
        service: Service,
        job: str,
        terminal: Callable[[], TerminalSize | None],
        term: str,
        on_waiting: Callable[[str], object],
    ) -> RunningCommand:
        """Waits for the job to start, however long that takes, and says why it waits."""
        news, trouble = WaitingNews(service), ""
        while not self._is_interrupted:
            try:
                service.take_due_steps()
                return RunningCommand(service.open_stream(job, 0, Exec(self._command, terminal(), term)))
            except NotRunningYet:
                with suppress(ReconcilerError):  # the next try to connect says why
                    for text in news.of(job):
                        on_waiting(text)
            except Outage as outage:
                if outage.message != trouble:
                    on_waiting(f"waiting: {outage.message}")
                trouble = outage.message
                time.sleep(_RETRY_SECONDS)
            time.sleep(_POLL_SECONDS)
        raise KeyboardInterrupt
