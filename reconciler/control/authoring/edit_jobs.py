"""`submit`, `delete` and `prune`: edits of the repo. None of them touches the cluster; `apply` does."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from reconciler.control.inspecting import reads
from reconciler.control.service import Service
from reconciler.model.desired import DesiredState
from reconciler.model.names import counted, natural_key
from reconciler.model.observed import Observed, Target
from reconciler.model.plan import Plan, Stop
from reconciler.model.records import JobAttempt, JobRecord, Placement, Records
from reconciler.model.review import MASS_REMOVAL_TRAILER
from reconciler.model.value import Value
from reconciler.planning.guards import mass_removal
from reconciler.planning.jobs.lifecycle import record_endings
from reconciler.planning.world import World
from reconciler.repo.load import LoadedRepo, gc_paused, load
from reconciler.repo.writing.adding import add_job
from reconciler.repo.writing.committing import Committer
from reconciler.repo.writing.edits import Edit
from reconciler.repo.writing.files import overlay_of, write_changes
from reconciler.repo.writing.job_flags import JobFlags
from reconciler.repo.writing.removing import find_documents, remove_documents
from reconciler.reports.forecast import forecast

_LISTED_IN_A_COMMIT = 200


class EditResult(Value, frozen=True):
    """What `submit`, `delete` and `prune` did. It is their JSON output, so no field has a default."""

    jobs: tuple[str, ...]  # for a matrix, the id of its document
    written: tuple[str, ...]
    removed: tuple[str, ...]
    commit: str | None
    mass_removal: bool  # the commit has the trailer
    warnings: tuple[str, ...]


def submit(folder: Path, job: JobFlags, file: str | None = None, *, commit: bool = False) -> EditResult:
    loaded = load(folder)
    edit, warnings = add_job(folder, loaded, job, file)
    if not commit:
        write_changes(folder, edit.changes)
        return _result([job.id], edit, warnings)
    committer = Committer(folder, edit.changes)
    if _as_committed(folder, loaded, edit) is None:
        warnings.append("the commit doesn't load without your uncommitted edits; commit them too")
    return _result([job.id], edit, warnings, committer.write_and_commit(f"Submit {job.id}"))


def delete(
    service: Service, folder: Path, patterns: Sequence[str], *, commit: bool = False, dry_run: bool = False
) -> EditResult:
    loaded = load(folder)
    ids, warnings = find_documents(loaded, patterns)
    edit = remove_documents(folder, loaded, ids)
    committer = Committer(folder, edit.changes) if commit else None
    if dry_run:
        return _result(ids, edit, warnings)
    if committer is None:
        write_changes(folder, edit.changes)
        return _result(ids, edit, warnings)
    message = _message("Delete", ids)
    if needed := _needs_trailer(service, folder, loaded, edit, set(ids)):
        message += f"\n\n{MASS_REMOVAL_TRAILER}"
    return _result(ids, edit, warnings, committer.write_and_commit(message), needed)


def prune(
    service: Service, folder: Path, age: float, *, commit: bool = False, dry_run: bool = False
) -> EditResult:
    loaded = load(folder)
    desired, reader = loaded.require(), service.reader()
    ids, warnings = [], []
    if reader.accepted:
        observed = reader.read(reads.snapshot).observed()
        world = World(reader.desired, observed, observed.at)
        record_endings(world)
        ids = _finished(desired, world.records, observed.at - age)
    else:
        warnings.append("nothing has been applied from here, so no job is known to have run")
    edit = remove_documents(folder, loaded, ids) if ids else Edit({}, loaded)
    committer = Committer(folder, edit.changes) if commit else None
    if dry_run or not ids:
        return _result(ids, edit, warnings)
    if committer is None:
        write_changes(folder, edit.changes)
        return _result(ids, edit, warnings)
    return _result(ids, edit, warnings, committer.write_and_commit(_message("Prune", ids)))


def _finished(desired: DesiredState, records: Records, cutoff: float) -> list[str]:
    """The documents whose jobs all finished by then, as the repo has them now."""
    verdicts: defaultdict[str, list[bool]] = defaultdict(list)
    for job in desired.jobs.values():
        record = records.jobs.get(job.id)
        verdicts[job.matrix or job.id].append(
            record is not None
            and record.outcome is not None
            and record.run_hash == job.run_hash
            and record.ended_at is not None
            and record.ended_at <= cutoff
            and job.restart != "always"
        )
    return sorted((name for name, each in verdicts.items() if all(each)), key=natural_key)


def _as_committed(folder: Path, loaded: LoadedRepo, edit: Edit) -> DesiredState | None:
    """The repo as the new commit will have it, which is without the edits in other files."""
    if loaded.revision.commit and not loaded.revision.modified:
        return edit.after.desired
    return load(folder, "HEAD", overlay_of(edit.changes)).desired


def _needs_trailer(service: Service, folder: Path, loaded: LoadedRepo, edit: Edit, ids: set[str]) -> bool:
    """Whether this deletion is a mass removal. If only earlier commits are, a trailer would let them through."""
    after = _as_committed(folder, loaded, edit) or edit.after.require()
    before = load(folder, "HEAD").desired if loaded.revision.modified else loaded.desired
    accepted = service.reader().accepted
    if accepted is None:
        earlier = before or loaded.desired
        return earlier is not None and _is_mass_if_all_run(earlier, ids)

    def is_mass(desired: DesiredState) -> bool:
        observed = service.state(desired).observed
        with gc_paused():
            plan = forecast(desired, observed, observed.at).plan
        return bool(mass_removal(desired, accepted.desired, observed, plan))

    return is_mass(after) and (not (before and is_mass(before)) or is_mass(_without(accepted.desired, ids)))


def _without(desired: DesiredState, ids: set[str]) -> DesiredState:
    jobs = {name: job for name, job in desired.jobs.items() if (job.matrix or name) not in ids}
    return replace(desired, jobs=jobs, content_hash="")


def _is_mass_if_all_run(desired: DesiredState, ids: set[str]) -> bool:
    after, target = _without(desired, ids), Target(desired.cluster.name, "local", "")
    somewhere = (Placement("", ()),)
    running = {
        name: JobRecord(0, "", 0, attempt=JobAttempt(0, 0, 0, "", job.terms.request, somewhere, 0))
        for name, job in desired.jobs.items()
        if not job.suspend
    }
    stops = tuple(Stop(name, "removed", (), 0, 0) for name in running if name not in after.jobs)
    observed = Observed(target, 0, {}, Records(jobs=running))
    return bool(mass_removal(after, desired, observed, Plan(target, 0, stops, (), (), (), ())))


def _message(verb: str, ids: Sequence[str]) -> str:
    if len(ids) == 1:
        return f"{verb} {ids[0]}"
    lines = list(ids[:_LISTED_IN_A_COMMIT])
    if rest := len(ids) - len(lines):
        lines.append(f"and {rest:,} more")
    return f"{verb} {counted(len(ids), 'job')}\n\n" + "\n".join(lines)


def _result(
    ids: Sequence[str], edit: Edit, warnings: list[str], commit: str | None = None, trailer: bool = False
) -> EditResult:
    written = tuple(name for name, change in edit.changes.items() if change.after is not None)
    removed = tuple(name for name, change in edit.changes.items() if change.after is None)
    return EditResult(tuple(ids), written, removed, commit, trailer, tuple(warnings))
