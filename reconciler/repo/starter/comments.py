"""Keeps one comment with the plan on a pull request, so that reviewers never read a stale one."""

from pathlib import Path
from typing import Literal

from reconciler.model.errors import ReconcilerError
from reconciler.repo.starter.forges import CommentThread, Forbidden

Outcome = Literal["created", "updated", "unchanged", "skipped", "read-only"]


def read_plan(path: Path, marker: str) -> str:
    """What follows the marker."""
    hint = "Write it with `reconciler plan -o markdown`."
    try:
        first, _, rest = path.read_text(encoding="utf-8-sig", errors="replace").partition("\n")
    except OSError as error:
        raise ReconcilerError(f"can't read {path}: {error.strerror}", hint) from error
    if first != marker:
        raise ReconcilerError(f"{path} is not a plan in Markdown", hint)
    return rest.strip()


def keep_comment(thread: CommentThread, marker: str, key: str, plan: str, *, create: bool) -> Outcome:
    """Anyone can paste the marker, so only the token's own comments count."""
    head = [marker, f"<!-- key: {key} -->"]
    body = "\n".join([*head, plan])
    try:
        ours = (each for each in thread.own_comments() if (each.body or "").splitlines()[:2] == head)
        if (earlier := next(ours, None)) is None:
            if create:
                thread.add(body)
            return "created" if create else "skipped"
        if earlier.body == body:
            return "unchanged"
        thread.edit(earlier, body)
    except Forbidden:
        if thread.from_fork:
            return "read-only"
        raise
    return "updated"
