"""`cancel` and `retry`."""

from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

from reconciler.cli.common.options import HERE, FolderOption, Format, Output, argument, flag
from reconciler.cli.common.output import show_outcome
from reconciler.cli.common.target_flags import TargetFlags
from reconciler.model.names import first_few

if TYPE_CHECKING:
    from reconciler.wire.jobs import JobChange

Jobs = Annotated[list[str], argument("JOB", "One or more jobs or matrices: PROJECT/NAME, or the name alone.")]


def cancel(jobs: Jobs, folder: FolderOption = HERE, output: Output = "text", *, target: TargetFlags) -> None:
    """Stop jobs, or take them out of the queue. It works on the repo's jobs too, with no commit."""
    _report(target.client(folder).cancel(*jobs), "cancelled", output)


def retry(
    jobs: Jobs,
    failed: Annotated[bool, flag("--failed", "Only those that have failed.")] = False,
    folder: FolderOption = HERE,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Queue finished, cancelled or stopped idle jobs again, with their working folders as they left them."""
    _report(target.client(folder).retry(*jobs, failed=failed), "queued again", output)


def _report(change: "JobChange", done: str, output: Format) -> None:
    by_state = defaultdict(list)
    for job, state in change.unchanged.items():
        by_state[state].append(job)
    lines = [f"{done}: {first_few(list(change.changed), 8)}"] if change.changed else []
    lines += [f"left alone ({state}): {first_few(jobs, 8)}" for state, jobs in by_state.items()]
    show_outcome(change, output, *lines)
