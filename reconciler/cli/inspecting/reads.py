"""Commands such as `status` and `jobs`. Each calls one query in `control.inspecting.reads`, and prints its result."""

from typing import Annotated, Literal

from reconciler.cli.common.options import (
    HERE,
    OUTPUT_FLAG,
    Folder,
    FolderOption,
    Format,
    Output,
    Snapshot,
    argument,
    flag,
    seconds_of,
)
from reconciler.cli.common.output import show, show_bytes, show_json, show_notice, show_result
from reconciler.cli.common.target_flags import TargetFlags
from reconciler.model.errors import ReconcilerError
from reconciler.render.text import warning_lines

UsageTable = Literal["projects", "owners", "waits", "displacements", "quota-changes"]


def status(
    folder: Folder = HERE,
    output: Output = "text",
    snapshot: Snapshot = None,
    watch: Annotated[
        bool, flag("-w --watch", "Draw the GPUs and each project's share, until Ctrl-C.")
    ] = False,
    *,
    target: TargetFlags,
) -> None:
    """Show the applied revision, the pools, each project's share, and rollouts in progress."""
    from reconciler.control.inspecting import reads
    from reconciler.render.views import status_text

    if not watch:
        show_result(target.reader(folder, snapshot).read(reads.status), output, status_text)
        return
    if output == "json" or snapshot:
        raise ReconcilerError("--watch goes with neither `-o json` nor --observed", "Leave one of them out.")
    from reconciler.cli.inspecting import status_watch

    service = target.service(folder)
    status_watch.watch(lambda: service.reader().read(reads.overview))


def jobs(
    folder: Folder = HERE,
    project: Annotated[str, flag("-p --project PROJECT", "Only this project's jobs.")] = "",
    mine: Annotated[bool, flag("--mine", "Only the jobs that you have submitted with `run`.")] = False,
    state: Annotated[
        list[str] | None,
        flag("--state STATE", "Only jobs in this state, or in one of several: pending,running."),
    ] = None,
    output: Output = "text",
    snapshot: Snapshot = None,
    *,
    target: TargetFlags,
) -> None:
    """List the jobs, where they run, and why they wait."""
    from reconciler.control.inspecting import reads
    from reconciler.render.views import jobs_text

    found = target.reader(folder, snapshot).read(reads.jobs, project, mine, ",".join(state or ()))
    show_result(found, output, jobs_text)


def nodes(
    folder: Folder = HERE,
    selector: Annotated[
        str, flag("-l --selector SELECTOR", "Only nodes whose labels match: gpu-model=a100.")
    ] = "",
    output: Output = "text",
    snapshot: Snapshot = None,
    *,
    target: TargetFlags,
) -> None:
    """List the nodes, with their pools, states and GPUs in use."""
    from reconciler.control.inspecting import reads
    from reconciler.render.views import nodes_text

    show_result(target.reader(folder, snapshot).read(reads.nodes, selector), output, nodes_text)


def pools(
    folder: Folder = HERE, output: Output = "text", snapshot: Snapshot = None, *, target: TargetFlags
) -> None:
    """List the node pools, with their labels and taints."""
    from reconciler.control.inspecting import reads
    from reconciler.render.views import pools_text

    show_result(target.reader(folder, snapshot).read(reads.pools), output, pools_text)


def labels(
    folder: Folder = HERE, output: Output = "text", snapshot: Snapshot = None, *, target: TargetFlags
) -> None:
    """List each label key with its values, its nodes and who uses it."""
    from reconciler.control.inspecting import reads
    from reconciler.render.views import labels_text

    show_result(target.reader(folder, snapshot).read(reads.labels), output, labels_text)


def events(
    folder: Folder = HERE,
    job: Annotated[str, flag("--job JOB", "Only this job's events.")] = "",
    node: Annotated[str, flag("--node NODE", "Only this node's events.")] = "",
    limit: Annotated[int | None, flag("-n --limit N", "Only the newest N events.", min=1)] = None,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """List what has happened, oldest first."""
    from reconciler.control.inspecting import reads
    from reconciler.render.views import events_text

    show_result(target.reader(folder).read(reads.events, job, node, limit), output, events_text)


def top(
    job: Annotated[str, argument("[JOB]", "A job, to show its GPUs and its history; or a matrix.")] = "",
    folder: FolderOption = HERE,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Show what the running jobs really use: how busy their GPUs are, and their CPU and memory."""
    from reconciler.control.inspecting import reads
    from reconciler.render.top import top_text

    found = target.reader(folder).read(reads.top, job)
    show_result(found, output, lambda each: top_text(each, in_detail=bool(job)))


def usage(
    folder: Folder = HERE,
    since: Annotated[str, flag("--since DURATION", "How far back to count.")] = "30d",
    output: Annotated[Literal["text", "json", "csv"], OUTPUT_FLAG] = "text",
    table: Annotated[
        UsageTable | None, flag("--table", "The table that `-o csv` prints. By default, projects.")
    ] = None,
    *,
    target: TargetFlags,
) -> None:
    """Show each project's GPU-hours, booked and busy, its waits, and who displaced whom."""
    from reconciler.control.inspecting import reads
    from reconciler.render.usage import usage_csv, usage_text

    if table and output != "csv":
        raise ReconcilerError("--table goes with `-o csv`", "The other formats have every table.")
    seconds = seconds_of("--since", since)
    found = target.reader(folder).read(reads.usage, seconds)
    if output == "csv":
        show_bytes(usage_csv(found, table or "projects").encode())
    else:
        show_result(found, output, usage_text)
    if output != "json":
        show(warning_lines(found.warnings), error=True)


def snapshot(
    folder: Folder = HERE,
    output: Annotated[Format, flag("-o --output", "It is JSON either way.")] = "json",
    *,
    target: TargetFlags,
) -> None:
    """Print the cluster's state as JSON, for `plan --observed`. It holds no commands, env or secrets."""
    from reconciler.control.inspecting import reads

    show_json(target.reader(folder).read(reads.snapshot))


def logs(
    job: Annotated[
        str, argument("JOB", "A job or a matrix: PROJECT/NAME, or the name alone if it is unique.")
    ],
    follow: Annotated[
        bool,
        flag(
            "-f --follow", "Wait for a pending or changed job to start, and for more, until the replica ends."
        ),
    ] = False,
    tail: Annotated[int | None, flag("-n --tail N", "Only the last N lines.", min=0, max=10**9)] = None,
    replica: Annotated[int, flag("--replica N", "Which replica of a gang, from 0.", min=0)] = 0,
    attempt: Annotated[
        int | None, flag("--attempt N", "Which attempt, from 1. By default, the latest.", min=1)
    ] = None,
    folder: FolderOption = HERE,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Print a job's standard output and error."""
    from reconciler.client.api import Client
    from reconciler.control.inspecting.pushed_changes import wait_for_push

    service = target.service(folder)
    if follow and attempt is None:
        wait_for_push(service, folder, job)
    chunks = Client.of(service).logs(
        job, attempt=attempt, replica=replica, tail=tail, follow=follow, on_notice=show_notice
    )
    if output == "json":
        show_json({"text": b"".join(chunks).decode(errors="replace")})
    else:
        for chunk in chunks:
            show_bytes(chunk)


def explain(
    name: Annotated[str, argument("JOB|NODE", "A job's id or unique name, or a node's name.")],
    folder: FolderOption = HERE,
    output: Output = "text",
    snapshot: Snapshot = None,
    *,
    target: TargetFlags,
) -> None:
    """Say why a job or a node is where it is, and the smallest change that would help."""
    from reconciler.control.inspecting import reads
    from reconciler.render.explanations import explanation_text

    show_result(target.reader(folder, snapshot).read(reads.explain, name), output, explanation_text)
