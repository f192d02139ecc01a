"""`submit`, `delete` and `prune`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reconciler.cli.common.options import HERE, Folder, FolderOption, Format, Output, flag, seconds_of
from reconciler.cli.common.output import path_prefix, show, show_json
from reconciler.cli.common.target_flags import TargetFlags

if TYPE_CHECKING:
    from reconciler.control.authoring.edit_jobs import EditResult

Commit = Annotated[bool, typer.Option("--commit", help="Commit the files that this changes, and no others.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")]
_Text = str | None
_Texts = list[str] | None


def submit(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The job's name within its project.")],
    project: Annotated[str, flag("-p --project", "PROJECT", "The project whose quota it uses.")],
    command: Annotated[
        _Texts,
        typer.Argument(
            metavar="COMMAND", help="What to run, after `--`. One argument with spaces is run by `sh -c`."
        ),
    ] = None,
    gpus: Annotated[_Text, flag("-g --gpus", "N", "GPUs for each replica. By default, none.")] = None,
    gpu_memory: Annotated[_Text, flag("--gpu-memory", "SIZE", "A share of each GPU: 8Gi or 46%.")] = None,
    gpu_compute: Annotated[
        _Text, flag("--gpu-compute", "PERCENT", "A share of each GPU's compute: 30%.")
    ] = None,
    mig_profile: Annotated[_Text, flag("--mig-profile", "PROFILE", "A MIG instance: 1g.10gb.")] = None,
    cpu: Annotated[_Text, flag("--cpu", "CORES", "Cores for each replica: 4, 0.5 or 500m.")] = None,
    memory: Annotated[_Text, flag("--memory", "SIZE", "Main memory for each replica: 16Gi.")] = None,
    replicas: Annotated[_Text, flag("--replicas", "N", "Copies that start together, as a gang.")] = None,
    image: Annotated[_Text, flag("-i --image", "IMAGE", "The container image to run in.")] = None,
    env: Annotated[_Texts, flag("-e --env", "K=V", "A variable; it goes into git. May be repeated.")] = None,
    workdir: Annotated[_Text, flag("--workdir", "PATH", "The folder on the node to run in.")] = None,
    match_labels: Annotated[
        _Texts, flag("--match-labels", "SELECTOR", "Labels that its nodes must have: env=pytorch.")
    ] = None,
    constraints: Annotated[
        _Texts,
        flag("--constraints", "SELECTOR", "What its nodes must meet: 'gpu-mem-gb gt 40'. May be repeated."),
    ] = None,
    tolerate: Annotated[
        _Texts, flag("--tolerate", "TAINT", "Allow nodes with this taint: spot=true. May be repeated.")
    ] = None,
    priority: Annotated[_Text, flag("--priority", "N", "Within its project, higher first.")] = None,
    non_preemptible: Annotated[
        bool, typer.Option("--no-preemptible", help="Never displace it. It then starts only within quota.")
    ] = False,
    restart: Annotated[_Text, flag("--restart", "WHEN", "never (the default), on-failure or always.")] = None,
    timeout: Annotated[_Text, flag("--timeout", "DURATION", "The limit for each attempt: 1h30m.")] = None,
    checkpoint_every: Annotated[
        _Text, flag("--checkpoint-every", "DURATION", "How often it saves work that it resumes from: 30m.")
    ] = None,
    file: Annotated[
        _Text,
        flag("--file", "PATH", "The file in the repo to add it to. By default, jobs/PROJECT/NAME.yaml."),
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

    job = JobFlags(
        name=name,
        project=project,
        command=command or (),
        image=image,
        env=env or (),
        workdir=workdir,
        gpus=gpus,
        gpu_memory=gpu_memory,
        gpu_compute=gpu_compute,
        mig_profile=mig_profile,
        cpu=cpu,
        memory=memory,
        replicas=replicas,
        constraints=constraints or (),
        match_labels=match_labels or (),
        tolerations=tolerate or (),
        priority=priority,
        preemptible=not non_preemptible,
        restart=restart,
        timeout=timeout,
        checkpoint_every=checkpoint_every,
    )
    edited = edit_jobs.submit(folder, job, file, commit=commit)
    _report(edited, folder, output, "added", "It starts once the repo is applied.")


def delete(
    jobs: Annotated[
        list[str],
        typer.Argument(metavar="JOB", help="One or more of PROJECT/NAME, a unique name, or a quoted glob."),
    ],
    folder: FolderOption = HERE,
    commit: Commit = False,
    dry_run: DryRun = False,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Remove jobs' YAML from the repo. They stop once the repo is applied."""
    from reconciler.control.authoring import edit_jobs

    edited = edit_jobs.delete(target.service(folder), folder, jobs, commit=commit, dry_run=dry_run)
    _report(edited, folder, output, "deleted", "What is running stops once the repo is applied.", dry_run)


def prune(
    older_than: Annotated[str, flag("--older-than", "DURATION", "How long ago they finished, like 7d.")],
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
    closing = "" if edited.jobs else f"No job in the repo finished more than {older_than} ago."
    _report(edited, folder, output, "pruned", closing, dry_run)


def _report(
    edited: "EditResult", folder: Path, output: Format, done: str, closing: str, dry_run: bool = False
) -> None:
    from reconciler.model.review import MASS_REMOVAL_TRAILER
    from reconciler.render.text import clean, warning_lines

    def lines() -> Iterator[str]:
        prefix = path_prefix(folder, Path.cwd())
        yield from (f"{'would have ' if dry_run else ''}{done} {job}" for job in edited.jobs)
        if dry_run and edited.jobs:
            return
        yield from (f"wrote {prefix}{name}" for name in edited.written)
        yield from (f"removed {prefix}{name}" for name in edited.removed)
        if edited.commit:
            trailer = f", with the trailer `{MASS_REMOVAL_TRAILER}`" if edited.mass_removal else ""
            yield f"committed {edited.commit[:8]}{trailer}"
        if closing:
            yield closing

    if output == "json":
        show_json(edited)
    else:
        show(warning_lines(edited.warnings), error=True)
        show(map(clean, lines()))
