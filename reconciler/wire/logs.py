"""A piece of a replica's output."""

from typing import Self


class LogChunk(bytes):
    """Logs are bounded, so the middle of a long one is gone: the next piece isn't always `len` further on."""

    next_offset: int

    def __new__(cls, data: bytes, next_offset: int) -> Self:
        chunk = super().__new__(cls, data)
        chunk.next_offset = next_offset
        return chunk
