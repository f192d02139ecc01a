"""`usage`: GPU-hours, waits and displacements, as text, JSON or CSV."""

from typing import Annotated, Literal

import typer

from reconciler.cli.common.options import HERE, Folder, seconds_of
from reconciler.cli.common.output import show, show_bytes, show_json
from reconciler.cli.common.target_flags import TargetFlags
from reconciler.model.errors import ReconcilerError

UsageFormat = Literal["text", "json", "csv"]
UsageTable = Literal["projects", "waits", "displacements", "quota-changes"]


def usage(
    folder: Folder = HERE,
    since: Annotated[str, typer.Option("--since", metavar="DURATION", help="How far back to count.")] = "30d",
    output: Annotated[UsageFormat, typer.Option("-o", "--output", help="What to print.")] = "text",
    table: Annotated[
        UsageTable | None,
        typer.Option("--table", help="The table that `-o csv` prints. By default, projects."),
    ] = None,
    *,
    target: TargetFlags,
) -> None:
    """Show each project's GPU-hours within and over quota, its waits, and who displaced whom."""
    from reconciler.control.inspecting import reads
    from reconciler.render.text import warning_lines
    from reconciler.render.usage import usage_csv, usage_text

    if table and output != "csv":
        raise ReconcilerError("--table goes with `-o csv`", "The other formats have every table.")
    seconds = seconds_of("--since", since)
    found = target.reader(folder).read(reads.usage, seconds)
    if output == "json":
        show_json(found)
    elif output == "csv":
        show_bytes(usage_csv(found, table or "projects").encode())
    else:
        show(usage_text(found))
    if output != "json":
        show(warning_lines(found.warnings), error=True)
