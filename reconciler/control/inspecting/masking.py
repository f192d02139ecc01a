"""Output as it may be shown: with the values of secrets covered.

A job's output is masked for its own project's secrets only. Otherwise a job could test guesses at another
project's, by printing them. A hook's is masked for every project's.

A secret may lie across the border of two pieces of a log, and a reader may start at any offset. So a piece is
masked together with what is before and after it. While a replica runs, an end of its log that may be the beginning
of a secret is held back until more has been written.
"""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from reconciler.backends.protocol import Backend
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import CheckFailed, Event, ResetEnded
from reconciler.model.hook_output import OUTPUT_CHARACTERS
from reconciler.model.jobs import project_of
from reconciler.model.views import NodeExplanation
from reconciler.wire.logs import LogChunk


def masked_log(backend: Backend, job: str, attempt: int, rank: int, offset: int) -> LogChunk:
    """As `Backend.read_log`."""
    read = partial(backend.read_log, job, attempt, rank)
    piece = read(offset)
    if not piece or not (mask := backend.secret_mask(project_of(job))):
        return piece
    start = piece.next_offset - len(piece)
    before, cut_start = _before(read, offset, mask.context) if start == offset else (b"", False)
    data, end, cut_end = before + piece, len(before) + len(piece), False
    if mask.unfinished_from(data) < end:
        may_grow = backend.observe().is_running(job, attempt, rank)  # before the read, which then has it all
        after, cut_end = _after(read, piece.next_offset, mask.context)
        data += after
        if may_grow and not cut_end:
            end = min(end, mask.unfinished_from(data))
    shown = mask.cover(data, cut_start=cut_start, cut_end=cut_end)[len(before) : end]
    return LogChunk(shown, start + len(shown), piece.warning)


def masked_event(backend: Backend, event: Event) -> Event:
    """As it is to be stored: with the output of a failed hook or health check masked."""
    if isinstance(event, ResetEnded) and event.status.output:
        output = masked_hook_output(backend, event.status.output)
        return replace(event, status=replace(event.status, output=output))
    if isinstance(event, CheckFailed):
        output = masked_hook_output(backend, event.result.output)
        return replace(event, result=replace(event.result, output=output))
    return event


def masked_explanation(backend: Backend, why: NodeExplanation) -> NodeExplanation:
    """A report isn't masked, nor is what an earlier release stored, and a secret may have been set since."""
    checks = tuple(replace(each, output=masked_hook_output(backend, each.output)) for each in why.checks)
    return replace(why, hook_output=masked_hook_output(backend, why.hook_output), checks=checks)


def masked_hook_output(backend: Backend, output: str) -> str:
    """It doesn't fail, since the control loop calls it."""
    try:
        mask = backend.secret_mask("") if output else None
    except ReconcilerError as error:
        return f"[reconciler: the output is left out, as it can't be checked for secrets: {error.message}]"
    return mask.cover_text(output, cut_start=len(output) >= OUTPUT_CHARACTERS) if mask else output


def _is_notice(piece: LogChunk, offset: int) -> bool:
    """Whether it stands in for dropped output."""
    return offset + len(piece) != piece.next_offset and piece.lstrip(b"\n").startswith(b"[reconciler:")


def _before(read: Callable[[int], LogChunk], offset: int, size: int) -> tuple[bytes, bool]:
    """Up to so many bytes that end at the offset, and whether dropped output cuts them short."""
    at, data, is_cut = max(offset - size, 0), b"", False
    while at < offset:
        piece = read(at)
        if not at < piece.next_offset:
            return b"", True
        if _is_notice(piece, at):
            data, is_cut = b"", True
        else:
            data += piece[: max(offset - (piece.next_offset - len(piece)), 0)]
        at = piece.next_offset
    return data, is_cut


def _after(read: Callable[[int], LogChunk], offset: int, size: int) -> tuple[bytes, bool]:
    """Up to so many bytes from the offset on, and whether dropped output cuts them short."""
    data = b""
    while len(data) < size and (piece := read(offset + len(data))):
        if piece.next_offset != offset + len(data) + len(piece):
            return data, True
        data += piece[: size - len(data)]
    return data, False
