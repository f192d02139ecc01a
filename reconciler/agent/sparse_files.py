"""How a moving folder's tar carries a sparse file: as its data alone, with a header that says where each piece goes.

GNU's own headers for that won't do, since `tarfile` misreads them for more than 8 GiB of data.
"""

import errno
import os
import tarfile
from typing import NamedTuple

_SIZE, _EXTENTS = "RECONCILER.size", "RECONCILER.extents"
_MOST_EXTENTS = 50_000  # past these, a file's holes go as zeros


class Layout(NamedTuple):
    size: int
    extents: list[tuple[int, int]]  # the offset and the length of each piece of data

    @staticmethod
    def whole(size: int) -> "Layout":
        return Layout(size, [(0, size)])

    @property
    def data_size(self) -> int:
        return sum(length for _, length in self.extents)


def data_size_of(found: os.stat_result) -> int:
    """Without opening the file. It is too low where the file system compresses."""
    return min(found.st_size, found.st_blocks * 512)


def layout_on_disk(descriptor: int, found: os.stat_result) -> Layout:
    size, offset, extents = found.st_size, 0, list[tuple[int, int]]()
    if data_size_of(found) == size:
        return Layout.whole(size)
    try:
        while offset < size:
            start = min(os.lseek(descriptor, offset, os.SEEK_DATA), size)
            is_last = len(extents) == _MOST_EXTENTS or start == size
            offset = size if is_last else min(os.lseek(descriptor, start, os.SEEK_HOLE), size)
            extents.append((start, offset - start))
    except OSError as error:
        if error.errno != errno.ENXIO:  # which says that the rest is a hole
            return Layout.whole(size)
    return Layout(size, extents)


def describe(member: tarfile.TarInfo, layout: Layout) -> None:
    member.size = layout.data_size
    if member.size < layout.size:
        listed = " ".join(f"{offset} {length}" for offset, length in layout.extents)
        member.pax_headers = {_SIZE: str(layout.size), _EXTENTS: listed}


def layout_in_archive(member: tarfile.TarInfo) -> Layout:
    """Raises ValueError for a header that makes no sense."""
    if _SIZE not in member.pax_headers:
        return Layout.whole(member.size)
    numbers = [int(each) for each in member.pax_headers.get(_EXTENTS, "").split()]
    layout = Layout(int(member.pax_headers[_SIZE]), list(zip(numbers[::2], numbers[1::2], strict=True)))
    if min([layout.size, *numbers]) < 0 or layout.data_size != member.size:
        raise ValueError(f"the pieces of {member.name!r} don't add up")
    return layout
