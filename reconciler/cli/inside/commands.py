"""`exec`, `port-forward` and `cp`."""

import time
from contextlib import ExitStack, suppress
from typing import Annotated

from reconciler.cli.common.options import HERE, FolderOption, Output, argument, flag
from reconciler.cli.common.output import (
    CommandFailed,
    show,
    show_bytes,
    show_error_bytes,
    show_json,
    show_notice,
)
from reconciler.cli.common.target_flags import TargetFlags
from reconciler.model.errors import ReconcilerError
from reconciler.render.text import clean

Job = Annotated[str, argument("JOB", "PROJECT/NAME, or the name alone if it is unique.")]
Replica = Annotated[int, flag("--replica N", "Which replica of a gang, from 0.", min=0, max=1 << 31)]

_INTERRUPTED = 130
_QUIET_SECONDS = 10.0  # a browser that tries again and again gets the same error each time


def exec_command(
    job: Job,
    command: Annotated[
        list[str] | None,
        argument(
            "COMMAND",
            "What to run, after `--`. By default a shell. One argument with spaces is run by `sh -c`.",
        ),
    ] = None,
    reads_keys: Annotated[
        bool, flag("-i --stdin", "Pass on what you type, even with no terminal. Piped input always is.")
    ] = False,
    with_terminal: Annotated[
        bool, flag("-t --tty", "Give it a terminal. It gets one by default if your input and output are one.")
    ] = False,
    without_terminal: Annotated[bool, flag("-T --no-tty", "Give it pipes, which change no byte.")] = False,
    replica: Replica = 0,
    folder: FolderOption = HERE,
    *,
    target: TargetFlags,
) -> None:
    """Run a command or a shell in a running job, and exit with its code.

    It has the job's variables, user, folder, GPUs and container. For example: `reconciler exec train -- nvidia-smi`
    """
    from reconciler.cli.inside import terminal
    from reconciler.control.inside.commands import start_command, words_of
    from reconciler.wire.streams import Exec

    if with_terminal and without_terminal:
        raise ReconcilerError("-t asks for a terminal, and -T for none", "Give only one.")
    try:
        if with_terminal or (terminal.is_at_a_terminal() and not without_terminal):
            wanted = Exec(words_of(command or ()), terminal.terminal_size(), terminal.terminal_type())
            code = terminal.attach(start_command(target.service(folder), job, replica, wanted))
        else:
            takes_input = reads_keys or not command or not terminal.is_input_typed()
            ended = target.client(folder).exec(
                job,
                command or (),
                replica=replica,
                input=terminal.standard_input() if takes_input else b"",
                on_output=show_bytes,
                on_errors=show_error_bytes,
            )
            code = ended.exit_code
    except KeyboardInterrupt:
        code = _INTERRUPTED
    if code:
        raise CommandFailed(code)


def port_forward(
    job: Job,
    ports: Annotated[
        list[str] | None,
        argument(
            "PORT",
            "LOCAL:NAME leads that local port to the job's port of that name. With one port, LOCAL is enough."
            " With NAME or the job's own number alone, a free local port is chosen.",
        ),
    ] = None,
    replica: Replica = 0,
    folder: FolderOption = HERE,
    *,
    target: TargetFlags,
) -> None:
    """Reach a running job's `ports` from this machine, until Ctrl-C.

    It listens on 127.0.0.1 only. For example: `reconciler port-forward notebook 8888`
    """
    from queue import SimpleQueue

    from reconciler.model.people import Forbidden

    client, said_at = target.client(folder), dict[str, float]()
    errors: SimpleQueue[ReconcilerError] = SimpleQueue()
    with ExitStack() as forwards, suppress(KeyboardInterrupt):
        for wanted in ports or [""]:
            forward = forwards.enter_context(
                client.port_forward(job, wanted, replica=replica, on_error=errors.put)
            )
            show([clean(f"127.0.0.1:{forward.port} leads to the port {forward.name} of {job}")])
        while not isinstance(error := errors.get(), Forbidden):
            if time.monotonic() >= said_at.get(error.message, 0):
                said_at[error.message] = time.monotonic() + _QUIET_SECONDS
                show([clean(f"{error.message}. {error.hint}".strip())], error=True)
        raise error


def cp(
    source: Annotated[
        str, argument("JOB:PATH", "A job or a matrix, and a path in its working folder. `JOB:` is all of it.")
    ],
    destination: Annotated[
        str, argument("DEST", "As for `cp -r`. For a matrix, a folder that gets a subfolder for each job.")
    ],
    replica: Replica = 0,
    folder: FolderOption = HERE,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Copy files out of a running or finished job.

    For example: `reconciler cp train:results ./out`
    """
    from reconciler.model.names import counted, first_few

    job, colon, path = source.partition(":")
    if not (job and colon):
        hint = "Write it like `reconciler cp train:results ./out`. It copies only out of a job."
        raise ReconcilerError(f"{source!r} names no job and path", hint)
    result = target.client(folder).cp(job, path, destination, replica=replica)
    for each, lines in result.left_out.items():
        for line in lines:
            show_notice(each, line)
    for each, cause in result.failed.items():
        show_notice(each, f"not copied: {cause}")
    if result.missing:
        had_none = f"{counted(len(result.missing), 'job')} had no {path or 'files'}"
        show([clean(f"{had_none}: {first_few(list(result.missing), 20)}")], error=True)
    if output == "json":
        show_json(result)
    if result.failed or result.left_out:
        raise CommandFailed
