"""`init`, and `comment`, which a repo's CI runs to post the plan on a pull request."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from reconciler.cli.common.options import HERE, Output, argument, flag
from reconciler.cli.common.output import show, show_json, show_outcome
from reconciler.model.errors import ReconcilerError
from reconciler.render.text import clean, next_command, warning_lines

_COMMENT_OUTCOMES = {
    "created": "Posted the plan.",
    "updated": "Updated the plan's comment.",
    "unchanged": "The plan's comment is up to date.",
    "skipped": "There is no comment to update.",
    "read-only": "No comment: a fork's token is read-only. The plan is in the job's summary.",
}


def init(
    folder: Annotated[Path, argument("DIR", "Where to write it.")] = HERE,
    name: Annotated[str | None, flag("--name NAME", "The cluster's name. By default, the folder's.")] = None,
    install_from: Annotated[
        str | None,
        flag(
            "--install-from SPEC",
            "What CI gives to `pip install`: a git URL, or a wheel's URL or path."
            " By default, where this copy came from.",
        ),
    ] = None,
    output: Output = "text",
) -> None:
    """Write a starter repo that works at once, with CI for its pull requests. It overwrites nothing."""
    from reconciler.control.authoring.init import start_repo

    result = start_repo(folder, name, install_from)
    paths = [Path(os.path.relpath(path)) for path in result.files]
    if output == "json":
        files, source = [clean(str(path)) for path in paths], result.install_from or None
        show_json({"name": result.name, "files": files, "installFrom": source, "warnings": result.warnings})
        return
    listed = (f"{path.parent}/" if path.parent.name == ".schemas" else str(path) for path in paths)
    show(f"wrote {clean(each)}" for each in dict.fromkeys(listed))
    show(warning_lines(result.warnings), error=True)
    ready = f"The cluster {result.name} is ready. To run its first job:"
    show(["", ready, *_leaving_the_server(), next_command("apply", folder, "--wait")])


def _leaving_the_server() -> list[str]:
    """For someone who is logged in, whose commands would go to another cluster."""
    from reconciler.client.login import LOCAL, find_server

    with suppress(ReconcilerError):  # the next command will report it
        if server := find_server():
            return [f"  export RECONCILER_SERVER={LOCAL}  # or commands go to {clean(server.url)}"]
    return []


def comment(
    file: Annotated[Path, argument("FILE", "The output of `plan -o markdown`.")],
    key: Annotated[
        str, flag("--key NAME", "Names the comment. Give each cluster in a repository its own.")
    ] = "plan",
    create: Annotated[
        bool, flag("--create/--no-create", "Post a comment where there is none to update.")
    ] = True,
    output: Output = "text",
) -> None:
    """In CI, keep one comment with the plan on the pull or merge request.

    The token is `GITHUB_TOKEN`, or in GitLab `RECONCILER_GITLAB_TOKEN`.
    """
    from reconciler.render.plan_markdown import MARKER
    from reconciler.repo.documents.fields import check_name
    from reconciler.repo.starter.comments import keep_comment, read_plan
    from reconciler.repo.starter.forges import thread_of

    plan = read_plan(file, MARKER)
    outcome = keep_comment(thread_of(os.environ), MARKER, check_name(key), plan, create=create)
    show_outcome({"comment": outcome}, output, _COMMENT_OUTCOMES[outcome])
