"""`validate` and `schema`."""

from pathlib import Path
from typing import Annotated, Literal

from reconciler.cli.common.options import HERE, OUTPUT_FLAG, Folder, Output, Revision, argument, flag
from reconciler.cli.common.output import CommandFailed, path_prefix, show, show_json, show_outcome
from reconciler.wire.release import installed_version


def validate(
    folder: Folder = HERE,
    strict: Annotated[bool, flag("--strict", "Fail on warnings too.")] = False,
    base: Annotated[str | None, flag("--base REV", "Also check the change from this commit.")] = None,
    revision: Revision = None,
    output: Annotated[Literal["text", "json", "github", "sarif", "junit"], OUTPUT_FLAG] = "text",
) -> None:
    """Check the repo, offline, and show every problem at once."""
    from reconciler.control.authoring import validate as validation
    from reconciler.render import diagnostics as render
    from reconciler.repo.git import work_tree_of

    loaded, found = validation.validate(folder, revision, base)
    failed = any(strict or each.severity == "error" for each in found)
    # CI systems want paths from the checkout's top.
    from_top = path_prefix(folder, work_tree_of(folder) or folder)
    if output == "json":
        show_json(render.diagnostics_json(found))
    elif output == "sarif":
        show_json(render.sarif(found, from_top, installed_version()))
    elif output == "junit":
        show([render.junit(found, from_top, strict=strict)])
    elif output == "github":
        show(render.github_annotations(found, from_top))
    else:
        show(render.diagnostics_text(found, path_prefix(folder, Path.cwd())))
        show([render.verdict(found, None if failed else loaded.desired)])
    if failed:
        raise CommandFailed


def schema(
    folder: Annotated[Path, argument("DIR", "Where to write them.")] = Path("schemas"),
    output: Output = "text",
) -> None:
    """Write the JSON Schemas of the YAML documents, for editors and other tools."""
    from reconciler.repo.schemas import write_schemas

    paths = [str(path) for path in write_schemas(folder)]
    show_outcome({"files": paths}, output, *(f"wrote {path}" for path in paths))
