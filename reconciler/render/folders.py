"""What `gc` found, and what it removed."""

from collections.abc import Iterator

from reconciler.model.folders import FolderReport
from reconciler.model.names import counted
from reconciler.model.quantities import rounded_size
from reconciler.render.text import table, warning_lines


def folders_text(report: FolderReport) -> Iterator[str]:
    rows = [
        (each.node, each.job, rounded_size(each.size) if each.size else "-", next(iter(each.paths), "-"))
        for each in report.folders
    ]
    yield from table(("NODE", "JOB", "SIZE", "FOLDER"), rows)
    yield from problem_lines(report)


def problem_lines(report: FolderReport) -> Iterator[str]:
    return warning_lines(f"{node}: {problem}" for node, problem in report.problems.items())


def total(report: FolderReport) -> str:
    size = sum(each.size for each in report.folders)
    return counted(len(report.folders), "folder") + (f" ({rounded_size(size)})" if size else "")
