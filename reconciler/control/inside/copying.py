"""`cp`: copies a path out of a job's working folder, or out of that of each job of a matrix."""

from pathlib import Path, PurePosixPath

from reconciler.control.inside.extraction import extract
from reconciler.control.inspecting import reads
from reconciler.control.service import Service
from reconciler.model.errors import ReconcilerError
from reconciler.model.people import Forbidden
from reconciler.model.value import Value
from reconciler.wire.streams import NothingThere, ReadFolder, archive_of, torn_line


class CopyResult(Value, frozen=True):
    """What `cp` did. Each is by the job's id."""

    copied: dict[str, str]
    """Where the path now is on this machine."""
    missing: dict[str, str]
    """The jobs of a matrix that don't have the path, and why."""
    failed: dict[str, str]
    """The jobs of a matrix that couldn't be read, and why."""
    left_out: dict[str, list[str]]
    """The files that a node couldn't read, or that the job wrote anew meanwhile."""


def copy_out(service: Service, name: str, path: str, destination: str, replica: int) -> CopyResult:
    """The destination is as for `cp -r`. For a matrix it is a folder, made if need be, with one for each job."""
    source = PurePosixPath(path)
    if source.is_absolute() or ".." in source.parts or "\0" in path or not path.isprintable():
        raise ReconcilerError(
            f"{path!r} isn't a path within the job's working folder", "Write it like results/model.pt."
        )
    if not destination or "\0" in destination:
        raise ReconcilerError("the destination isn't a path", "Give `.` for the current folder.")
    result = CopyResult({}, {}, {}, {})

    def copy(job: str, into: str, *, is_new_folder: bool = False) -> None:
        said = set[str]()

        def on_left_out(line: str) -> None:
            said.add(line)
            result.left_out.setdefault(job, []).append(line)

        stream = service.open_stream(job, replica, ReadFolder(str(source)))
        pieces = archive_of(stream, on_left_out)
        place = extract(
            pieces, path, into, is_new_folder=is_new_folder, is_torn=lambda name: torn_line(name) in said
        )
        result.copied[job] = str(place)

    jobs = _jobs_named(service, name)
    if len(jobs) == 1 and name in (jobs[0], jobs[0].partition("/")[2]):
        copy(jobs[0], destination)
        return result
    if not (
        Path(destination).is_dir() or (Path(destination).parent.is_dir() and not Path(destination).exists())
    ):
        raise ReconcilerError(f"{destination} isn't a folder, and can't be made", "A matrix needs one.")
    for job in jobs:
        try:
            copy(job, str(Path(destination, _folder_name(job))), is_new_folder=True)
        except NothingThere as error:
            result.missing[job] = error.message
        except Forbidden:
            raise
        except ReconcilerError as error:
            result.failed[job] = error.message
    if not (result.copied or result.failed):
        raise NothingThere(f"no job of {name} has {str(source)!r}")
    return result


def _jobs_named(service: Service, name: str) -> list[str]:
    """A job that has been removed or has expired still has its folder, and goes by its full id."""
    try:
        return [each.job for each in service.reader().read(reads.job_progress, name)]
    except ReconcilerError:
        if "/" in name:
            return [name]
        raise


def _folder_name(job: str) -> str:
    name = job.partition("/")[2]
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise ReconcilerError(f"{job!r} can't name a folder")
    return name
