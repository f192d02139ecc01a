"""`submit`, `delete` and `prune`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from reconciler.cli.common.job_flags import Command, with_job_flags
from reconciler.cli.common.options import (
    HERE,
    Folder,
    FolderOption,
    Format,
    Output,
    argument,
    flag,
    seconds_of,
)
from reconciler.cli.common.output import path_prefix, show, show_json
from reconciler.cli.common.target_flags import TargetFlags
from reconciler.model.errors import ReconcilerError
from reconciler.render.text import clean, warning_lines

if TYPE_CHECKING:
    from reconciler.control.authoring.edit_jobs import EditResult

Commit = Annotated[bool, flag("--commit", "Commit the files that this changes, and no others.")]
DryRun = Annotated[bool, flag("--dry-run", "Only say what would be removed.")]
_Text = str | None


@with_job_flags
def submit(
    name: Annotated[str, argument("NAME", "The job's name within its project.")],
    project: Annotated[str, flag("-p --project PROJECT", "The project whose quota it uses.")],
    command: Command = None,
    *,
    job_flags: dict[str, Any],
    file: Annotated[
        _Text, flag("--file PATH", "The file in the repo to add it to. By default, jobs/PROJECT/NAME.yaml.")
    ] = None,
    folder: FolderOption = HERE,
    commit: Commit = False,
    output: Output = "text",
) -> None:
    """Add a job's YAML to the repo, if it is valid. It starts once the repo is applied.

    For example: `reconciler submit train -p vision -g 2 -- python train.py`
    """
    from reconciler.control.authoring import edit_jobs
    from reconciler.repo.writing.job_flags import JobFlags

    job = JobFlags(name, project, command=command or (), **job_flags)
    edited = edit_jobs.submit(folder, job, file, commit=commit)
    _report(edited, folder, output, "added", "It starts once the repo is applied.")


def delete(
    jobs: Annotated[
        list[str], argument("JOB", "One or more of PROJECT/NAME, a unique name, or a quoted glob.")
    ],
    folder: FolderOption = HERE,
    commit: Commit = False,
    all_projects: Annotated[
        bool, flag("--all-projects", "Let a glob match jobs of several projects.")
    ] = False,
    allow_mass_removal: Annotated[
        bool,
        flag("--allow-mass-removal", "If it stops most jobs, give the commit the trailer that allows that."),
    ] = False,
    dry_run: DryRun = False,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Remove jobs' YAML from the repo. They stop once the repo is applied."""
    from reconciler.control.authoring import edit_jobs

    if allow_mass_removal and not commit:
        raise ReconcilerError(
            "--allow-mass-removal has no effect without --commit", "Add --commit, or leave it out."
        )
    consent = edit_jobs.Consent(all_projects, allow_mass_removal, _ask if sys.stdin.isatty() else None)
    edited = edit_jobs.delete(target.service(folder), folder, jobs, consent, commit=commit, dry_run=dry_run)
    _report(edited, folder, output, "deleted", "What is running stops once the repo is applied.", dry_run)


def prune(
    older_than: Annotated[str, flag("--older-than DURATION", "How long ago they finished, like 7d.")],
    folder: Folder = HERE,
    commit: Commit = False,
    dry_run: DryRun = False,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Remove the YAML of jobs that finished some time ago."""
    from reconciler.control.authoring import edit_jobs

    age = seconds_of("--older-than", older_than)
    edited = edit_jobs.prune(target.service(folder), folder, age, commit=commit, dry_run=dry_run)
    none_is_old = f"No job in the repo finished more than {older_than} ago."
    closing = "" if edited.jobs else "Nothing was pruned." if edited.warnings else none_is_old
    _report(edited, folder, output, "pruned", closing, dry_run)


def _ask(question: str) -> bool:
    sys.stderr.write(f"{clean(question)} [y/N] ")
    sys.stderr.flush()
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _report(
    edited: "EditResult", folder: Path, output: Format, done: str, closing: str, dry_run: bool = False
) -> None:
    from reconciler.model.review import MASS_REMOVAL_TRAILER

    if output == "json":
        show_json(edited)
        return
    show(warning_lines(edited.warnings), error=True)
    show(clean(f"{'would have ' if dry_run else ''}{done} {job}") for job in edited.jobs)
    if dry_run and edited.jobs:
        return
    prefix = path_prefix(folder, Path.cwd())
    show(clean(f"wrote {prefix}{name}") for name in edited.written)
    show(clean(f"removed {prefix}{name}") for name in edited.removed)
    if edited.commit:
        trailer = f", with the trailer `{MASS_REMOVAL_TRAILER}`" if edited.mass_removal else ""
        show([f"committed {edited.commit[:8]}{trailer}"])
    if closing:
        show([clean(closing)])
