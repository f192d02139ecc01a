"""Jobs' working folders: how large one may be to move, and what `gc` finds of jobs that are long gone."""

from reconciler.model.value import Value

MOST_MOVED_BYTES = 20 << 30
MOST_MOVED_FILES = 200_000  # with folders and links
TOO_LARGE = f"it is larger than {MOST_MOVED_BYTES >> 30} GiB"
TOO_MANY_FILES = f"it has more than {MOST_MOVED_FILES:,} files"


class JobFolder(Value, frozen=True):
    """The working folder and the logs that one job left on one node."""

    node: str
    serial: int  # of the job's record; a later job of the same name has another
    job: str
    paths: tuple[str, ...]  # on the node
    size: int  # in bytes; 0 where it isn't known


class FolderReport(Value, frozen=True):
    """The folders that were found, or that were removed."""

    folders: tuple[JobFolder, ...]
    problems: dict[str, str]  # by node, why it wasn't searched, or why something there is still left
