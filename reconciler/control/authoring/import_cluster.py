"""`import`: detects a source's format, and writes the repo once it is known to load."""

import re
import tempfile
from pathlib import Path

from reconciler.control.inspecting.snapshots import parse_snapshot
from reconciler.model.errors import BadValue, ReconcilerError
from reconciler.model.names import counted, first_few
from reconciler.model.value import Value
from reconciler.repo.documents.fields import LONGEST_NAME, check_name
from reconciler.repo.importing.input_value import SOURCES, read_source
from reconciler.repo.importing.kubernetes import is_kubernetes, survey_nodes
from reconciler.repo.importing.layout import files_of
from reconciler.repo.importing.listing import is_listing, survey_listing
from reconciler.repo.importing.snapshot import survey_snapshot
from reconciler.repo.importing.survey import Survey, as_name
from reconciler.repo.load import LoadedRepo, gc_paused, load
from reconciler.repo.reading.encoding import decode
from reconciler.repo.reading.file_finder import IGNORE_FILE
from reconciler.repo.writing.files import FileChange, content_of, write_changes

_ELSEWHERE = "Import into an empty folder, and copy from there what you need."
_DRAFT = "-draft"


class ImportResult(Value, frozen=True):
    """What `import` wrote. It is the command's JSON output, so no field has a default."""

    cluster: str
    written: tuple[str, ...]
    pools: int
    nodes: int  # in pools
    jobs: int
    warnings: tuple[str, ...]


def import_repo(source: str, content: bytes, folder: Path, name: str | None = None) -> ImportResult:
    """`source` is the path that the content was read from, or what to call it."""
    with gc_paused():
        survey = _survey(source, content, name)
    files = files_of(survey, _cluster_name(survey, folder, name))
    if folder.exists() and not folder.is_dir():
        raise ReconcilerError(f"{folder} is not a folder", _ELSEWHERE)
    if existing := [each for each in files if content_of(folder, each) is not None]:
        raise ReconcilerError(
            f"{folder} already has {first_few(existing)}; nothing is overwritten", _ELSEWHERE
        )
    files |= _ignoring(Path(source), folder)
    loaded = _checked(source, folder, files)
    write_changes(folder, {each: FileChange(None, text) for each, text in files.items()})
    warnings, desired = survey.warnings(), loaded.require()
    if placeholders := sum(each.code == "placeholder" for each in loaded.diagnostics):
        count = counted(placeholders, "placeholder")
        warnings.append(f"a snapshot has no commands: `reconciler validate` lists {count} to fill in")
    nodes = sum(len(pool.nodes) for pool in survey.pools)
    jobs = sum(map(len, survey.jobs.values()))
    return ImportResult(desired.cluster.name, tuple(files), len(survey.pools), nodes, jobs, tuple(warnings))


def _survey(source: str, content: bytes, name: str | None) -> Survey:
    first, *rest = parts = read_source(source, content)
    if first.has("formatVersion") or (first.has("kind") and first["kind"].value == "snapshot"):
        observed = parse_snapshot(decode(content)[0].encode(), source)
        survey = survey_snapshot(observed)
        if name not in (None, survey.cluster):
            survey.remark(f"under another name, the repo can't take over the state of {survey.cluster!r}")
        return survey
    if isinstance(first.value, list) and not rest and first.value and all(map(is_kubernetes, first.items())):
        return survey_nodes(first.items())
    if is_listing(first) and not rest:
        return survey_listing(first, name)
    if all(map(is_kubernetes, parts)):
        return survey_nodes(parts)
    raise ReconcilerError(f"{source} is not a snapshot, a list of nodes or a listing of pools", SOURCES)


def _cluster_name(survey: Survey, folder: Path, name: str | None) -> str:
    """A draft's `backend: local` keeps it off other back ends. Only its name keeps it off a local cluster."""
    may_be_local = survey.is_draft and (survey.backend == "local" or not survey.cluster)
    if name is None:
        name = as_name(survey.cluster or folder.resolve().name, "cluster")
        return name[: LONGEST_NAME - len(_DRAFT)] + _DRAFT if may_be_local else name
    try:
        check_name(name)
    except BadValue as error:
        raise ReconcilerError(f"--name: {error.message}", error.hint) from error
    if may_be_local:
        survey.remark(
            f"applied as it is to a local cluster named {name!r}, it would stop that cluster's jobs"
        )
    return name


def _ignoring(source: Path, folder: Path) -> dict[str, bytes]:
    """A YAML source that was saved in the folder would be read as a part of the repo."""
    path = source.parent.resolve() / source.name
    is_inside = source.suffix.lower() in (".yaml", ".yml") and path.is_relative_to(folder.resolve())
    if not is_inside or content_of(folder, IGNORE_FILE) is not None:
        return {}
    pattern = re.sub(r"([\\*?\[\]])", r"\\\1", path.relative_to(folder.resolve()).as_posix())
    return {IGNORE_FILE: f"/{pattern}\n".encode(errors="replace")}


def _checked(source: str, folder: Path, files: dict[str, bytes]) -> LoadedRepo:
    with tempfile.TemporaryDirectory() as empty:
        loaded = load(folder if folder.is_dir() else Path(empty), overlay=files)
    errors = [each for each in loaded.diagnostics if each.severity == "error"]
    if other := next(
        (each for each in errors if each.file not in files or each.code == "duplicate-name"), None
    ):
        raise ReconcilerError(
            f"the result wouldn't load beside what is in {folder}: {other.file}:{other.line}: {other.message}",
            _ELSEWHERE,
        )
    if errors:
        raise ReconcilerError(f"{source} has what a repo can't hold: {errors[0].message}", errors[0].hint)
    read = {entry.document.file.name for kind in loaded.inventory.by_kind.values() for entry in kind.values()}
    if skipped := sorted(files.keys() - read - {IGNORE_FILE}):
        raise ReconcilerError(f"{IGNORE_FILE} would hide {first_few(skipped)}", _ELSEWHERE)
    return loaded
