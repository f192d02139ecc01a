"""`run` and `wait`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from reconciler.cli.common.job_flags import Command, with_job_flags
from reconciler.cli.common.options import HERE, FolderOption, Output, argument, flag, seconds_of
from reconciler.cli.common.output import CommandFailed, show, show_bytes, show_json, show_notice
from reconciler.cli.common.target_flags import TargetFlags
from reconciler.model.errors import ReconcilerError, StillRunning
from reconciler.render.text import clean, warning_lines

if TYPE_CHECKING:
    from reconciler.client.api import Client
    from reconciler.model.views import JobProgress
    from reconciler.wire.jobs import RunReceipt

_INTERRUPTED, _TIMED_OUT = 130, 124  # as a shell and `timeout` have them


@with_job_flags
def run(
    command: Command = None,
    *,
    name: Annotated[str | None, flag("--name NAME", "Its id is PROJECT/NAME. By default, a new one.")] = None,
    project: Annotated[str | None, flag("-p --project PROJECT", "Needed by a member of several.")] = None,
    job_flags: dict[str, Any],
    matrix: Annotated[
        list[str] | None,
        flag(
            "--matrix VAR=A,B", "One job for each value, or with several, each combination. `\\,` is a comma."
        ),
    ] = None,
    max_parallel: Annotated[
        str | None, flag("--max-parallel N", "The most jobs of the matrix at once.")
    ] = None,
    file: Annotated[Path | None, flag("-f --file FILE", "A Job document. Flags are laid over it.")] = None,
    no_folder: Annotated[bool, flag("--no-folder", "Send nothing: start in an empty folder.")] = False,
    replace: Annotated[bool, flag("--replace", "Take the name of a finished job of yours.")] = False,
    interactive: Annotated[
        bool,
        flag(
            "-it -ti --interactive", "Run it on a terminal, by default a shell. The job ends when you leave."
        ),
    ] = False,
    detach: Annotated[bool, flag("-d --detach", "Print the job's id, and return.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", "Check the job, and print its YAML.")] = False,
    folder: FolderOption = HERE,
    output: Output = "text",
    target: TargetFlags,
) -> None:
    """Run a command in a copy of this folder, print its output, and exit with its code.

    For example: `reconciler run -g 2 -- python train.py`. Ctrl-C leaves the job running.
    """
    if output == "json" and not (detach or dry_run):
        raise ReconcilerError(
            "`-o json` goes with -d or --dry-run", "Otherwise `run` prints the job's output."
        )
    if interactive:
        others = {"-d": detach, "--dry-run": dry_run, "--matrix": matrix, "-f": file}
        others |= {"--cron": "cron" in job_flags}
        others |= {"--replicas": job_flags.get("replicas", "1") != "1"}
        others |= {"--restart": job_flags.get("restart", "never") != "never"}
        if given := [each for each, value in others.items() if value]:
            hint = "It is one run of one replica. For any other job, use -d, and then `reconciler exec`."
            raise ReconcilerError(f"-it doesn't go with {given[0]}", hint)
    client = target.client(folder)
    options: Any = job_flags | {
        "name": name,
        "project": project,
        "matrix": matrix,
        "max_parallel": max_parallel,
    }

    def submit(what: str | Sequence[str]) -> "RunReceipt":
        sent = None if no_folder else HERE
        receipt = client.run(what, folder=sent, file=file, replace=replace, dry_run=dry_run, **options)
        show(warning_lines(receipt.warnings), error=True)
        if not (receipt.takes_folder or no_folder or dry_run):
            show_notice(
                receipt.id, "this folder isn't sent, since the job has a `source` or a `workdir` of its own"
            )
        return receipt

    if interactive:
        from reconciler.cli.inside.interactive import run_on_a_terminal

        if code := run_on_a_terminal(target.service(folder), command or (), lambda script: submit(script).id):
            raise CommandFailed(code)
        return
    receipt = submit(command or ())
    if output == "json":
        show_json(receipt)
    elif dry_run:
        show_bytes(receipt.yaml.encode())
    elif detach:
        show([receipt.id])
    else:
        show_notice(receipt.id, f"submitted{f', {len(receipt.jobs):,} jobs' * (len(receipt.jobs) > 1)}")
        _exit_as(receipt.id, _waited(client, receipt.id, None, show_bytes))


def wait(
    job: Annotated[str, argument("JOB", "A job or a matrix: PROJECT/NAME, or the name alone.")],
    timeout: Annotated[
        str | None, flag("--timeout DURATION", "Give up after so long, with status 124.")
    ] = None,
    folder: FolderOption = HERE,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Wait until a job has finished, and exit with its code. For a matrix, with that of the first that failed."""
    seconds = None if timeout is None else seconds_of("--timeout", timeout)
    ended = _waited(target.client(folder), job, seconds, None)
    if output == "json":
        show_json(ended)
    _exit_as(job, ended)


def _waited(
    client: "Client", job: str, timeout: float | None, on_output: Callable[[bytes], None] | None
) -> "list[JobProgress]":
    goes_on = f"it goes on. `reconciler logs -f {job}` follows it, and `reconciler cancel {job}` stops it"
    try:
        return client.wait(job, timeout=timeout, on_output=on_output, on_notice=show_notice)
    except StillRunning:
        show_notice(job, f"not finished in time; {goes_on}")
        raise CommandFailed(_TIMED_OUT) from None
    except KeyboardInterrupt:
        show([""], error=True)
        show_notice(job, goes_on)
        raise CommandFailed(_INTERRUPTED) from None
    except BrokenPipeError:  # as after `run ... | head`
        show_notice(job, f"nothing reads its output; {goes_on}")
        raise


def _exit_as(name: str, ended: "Sequence[JobProgress]") -> None:
    from collections import Counter

    if len(ended) > 1:
        counts = Counter(job.state for job in ended)
        show([clean(", ".join(f"{count:,} {state}" for state, count in counts.most_common()))], error=True)
    elif ended[0].state == "cancelled":
        show_notice(ended[0].job, "cancelled")
    if any(job.next_run is not None for job in ended):
        show_notice(name, f"it runs again at its times, until `reconciler cancel {name}`")
    if failed := [job for job in ended if job.state == "failed"]:
        if rank := failed[0].failed_replica:  # only the output of rank 0 has been shown
            logs = f"reconciler logs {failed[0].job} --replica {rank}"
            show_notice(failed[0].job, f"`{logs}` shows the output of the replica that failed")
        code = failed[0].exit_code or 0
        raise CommandFailed(code if 0 < code < 256 else 1)
    if any(job.state != "succeeded" for job in ended):
        raise CommandFailed
