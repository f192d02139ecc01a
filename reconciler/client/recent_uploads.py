"""An agent's memory of the last few small uploads, since all the jobs of a sweep have the same one.

An upload is named by its content, so what is kept can't go out of date. Each project's are its own.
"""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

LARGEST = 8 << 20  # bytes of one archive
MOST = 4  # archives


class RecentUploads:
    """Thread-safe."""

    def __init__(self, fetch: Callable[[str, str], Generator[bytes, None, None]]) -> None:
        """`fetch` raises if its archive is cut short."""
        self._fetch = fetch
        self._lock = threading.Lock()
        self._kept: dict[tuple[str, str], list[bytes]] = {}  # the least recently used first

    def archive(self, project: str, digest: str) -> Iterator[bytes]:
        with self._lock:
            pieces = self._kept.get((project, digest))
        if pieces is not None:
            yield from pieces
        elif (pieces := (yield from self._fetched(project, digest))) is None:
            return
        with self._lock:
            self._kept.pop((project, digest), None)
            self._kept[project, digest] = pieces
            if len(self._kept) > MOST:
                del self._kept[next(iter(self._kept))]

    def _fetched(self, project: str, digest: str) -> Generator[bytes, None, list[bytes] | None]:
        """Returns all the pieces too, unless they are too large to keep."""
        pieces, size = [], 0
        with closing(self._fetch(project, digest)) as archive:
            for piece in archive:
                if (size := size + len(piece)) <= LARGEST:
                    pieces.append(piece)
                yield piece
        return pieces if size <= LARGEST else None
