"""`run -it`."""

import signal
from collections.abc import Callable, Sequence
from contextlib import suppress

from reconciler.cli.common.output import show_notice
from reconciler.cli.inside import terminal
from reconciler.client.api import Client
from reconciler.control.inside.interactive import InteractiveRun
from reconciler.control.service import Service
from reconciler.model.errors import ReconcilerError
from reconciler.wire.streams import StreamCut

_INTERRUPTED = 130
_END_SECONDS = 5.0


def run_on_a_terminal(service: Service, command: Sequence[str], submit: Callable[[str], str]) -> int:
    """`submit` makes a job of a script, and returns its id. Returns the command's exit code."""
    client, run = Client.of(service), InteractiveRun(command)
    job = submit(run.holder)
    leaving = {
        number: signal.signal(number, lambda *_: run.interrupt())
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)
    }
    try:
        show_notice(job, "submitted")
        running = run.connect(
            service,
            job,
            terminal.terminal_size,
            terminal.terminal_type(),
            lambda text: show_notice(job, text),
        )
    except (KeyboardInterrupt, ReconcilerError) as error:
        with suppress(ReconcilerError):  # it then ends by itself, when nobody connects
            if client.cancel(job).changed:
                show_notice(job, "cancelled")
        if isinstance(error, KeyboardInterrupt):
            return _INTERRUPTED
        raise ReconcilerError(
            error.message, f"{error.hint} `reconciler explain {job}` says more.".strip()
        ) from None
    finally:
        for number, handler in leaving.items():
            signal.signal(number, handler)
    try:
        code = terminal.attach(running)
    except StreamCut as cut:
        raise StreamCut(
            cut.message, f"The job ends with it. `reconciler cp {job}:PATH DEST` gets its files."
        ) from None
    with suppress(ReconcilerError):  # so that the next command finds its GPUs free
        client.wait(job, timeout=_END_SECONDS)
    return code
