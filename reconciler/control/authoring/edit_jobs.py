"""`submit`, `delete` and `prune`: edits of the repo. None of them touches the cluster; `apply` does."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.control.inspecting import reads
from reconciler.control.service import Service
from reconciler.model.desired import AppliedRevision, DesiredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.job_identity import is_record_of
from reconciler.model.jobs import Job, project_of
from reconciler.model.names import counted, first_few, natural_key
from reconciler.model.records import Records
from reconciler.model.review import MASS_REMOVAL_TRAILER
from reconciler.model.value import Value
from reconciler.planning.jobs.lifecycle import record_endings
from reconciler.planning.world import World
from reconciler.repo.load import LoadedRepo, gc_paused, load
from reconciler.repo.project_faults import SoundPart, sound_part, with_jobs_of
from reconciler.repo.writing.adding import add_job
from reconciler.repo.writing.committing import Committer
from reconciler.repo.writing.edits import Edit
from reconciler.repo.writing.files import overlay_of, write_changes
from reconciler.repo.writing.job_flags import JobFlags
from reconciler.repo.writing.removing import find_documents, remove_documents
from reconciler.reports.deferral_reasons import unmet_parents
from reconciler.reports.mass_removal import find_mass_removal, stops_too_many

_LISTED_IN_A_COMMIT = 200


class EditResult(Value, frozen=True):
    """What `submit`, `delete` and `prune` did. It is their JSON output, so no field has a default."""

    jobs: tuple[str, ...]  # for a matrix, the id of its document
    written: tuple[str, ...]
    removed: tuple[str, ...]
    commit: str | None
    mass_removal: bool  # the commit has the trailer
    warnings: tuple[str, ...]


class Consent(NamedTuple):
    """What the user of `delete` has agreed to by its flags, and the way to ask for more."""

    all_projects: bool = False
    mass_removal: bool = False
    ask: Callable[[str], bool] | None = None  # None: there is no terminal

    def obtain(self, fact: str, question: str, hint: str) -> None:
        if self.ask is None:
            raise ReconcilerError(fact, f"Nothing was deleted. {hint}")
        if not self.ask(f"{fact[0].upper()}{fact[1:]}. {question}"):
            raise ReconcilerError("not approved, so nothing was deleted")


def submit(folder: Path, job: JobFlags, file: str | None = None, *, commit: bool = False) -> EditResult:
    loaded = load(folder)
    edit, warnings = add_job(folder, sound_part(loaded), job, file)
    if not commit:
        write_changes(folder, edit.changes)
        return _result([job.id], edit, warnings)
    committer = Committer(folder, edit.changes)
    if not _as_committed(folder, loaded, edit).loads_for([job.project]):
        warnings.append("the commit doesn't load without your uncommitted edits; commit them too")
    return _result([job.id], edit, warnings, committer.write_and_commit(f"Submit {job.id}"))


def delete(
    service: Service,
    folder: Path,
    patterns: Sequence[str],
    consent: Consent,
    *,
    commit: bool = False,
    dry_run: bool = False,
) -> EditResult:
    loaded = load(folder)
    ids, wide_globs, warnings = find_documents(loaded, patterns)
    edit = remove_documents(folder, loaded, ids)
    committer = Committer(folder, edit.changes) if commit else None
    for glob, projects in () if consent.all_projects else wide_globs.items():
        fact = f"{glob!r} matches jobs of {len(projects):,} projects: {first_few(projects, 8)}"
        if dry_run:
            warnings.append(f"{fact}; deleting them needs --all-projects")
        else:
            hint = f"Name your project, like 'PROJECT/{glob.rpartition('/')[2]}', or pass --all-projects."
            consent.obtain(fact, "Delete them all?", hint)
    if dry_run:
        return _result(ids, edit, warnings)
    if committer is None:
        write_changes(folder, edit.changes)
        return _result(ids, edit, warnings)
    warnings += _stranded_children(service, set(ids))
    message = _message("Delete", ids)
    if removal := _mass_removal(service, folder, loaded, edit, set(ids)):
        if not consent.mass_removal:
            question = f"Commit it with the trailer `{MASS_REMOVAL_TRAILER}`?"
            consent.obtain(f"mass removal: {removal}", question, "If you mean it, pass --allow-mass-removal.")
        message += f"\n\n{MASS_REMOVAL_TRAILER}"
    return _result(ids, edit, warnings, committer.write_and_commit(message), bool(removal))


def prune(
    service: Service, folder: Path, age: float, *, commit: bool = False, dry_run: bool = False
) -> EditResult:
    loaded = load(folder)
    part = sound_part(loaded)
    desired, reader = part.loaded.require(), service.reader()
    ids, warnings = [], []
    if reader.accepted:
        observed = reader.read(reads.snapshot).observed()
        world = World(reader.desired, observed, observed.at, CALENDAR)
        record_endings(world)
        # The last good jobs of a project whose files have errors still run, and so do those from `run`.
        others = [job for job in world.jobs.values() if job.owner or job.project in part.faults]
        finished = _finished(desired, world.records, observed.at - age)
        needed = _needed_parents(desired, finished, others)
        ids = [each for each in finished if each not in needed]
        if needed:
            kept = first_few([f"{parent} (for {child})" for parent, child in sorted(needed.items())])
            warnings.append(f"kept, as `after` names them: {kept}")
    else:
        warnings.append("nothing has been applied from here, so no job is known to have run")
    edit = remove_documents(folder, loaded, ids) if ids else Edit({}, part)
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
            and is_record_of(job, record, records)
            and record.ended_at is not None
            and record.ended_at <= cutoff
            and job.restart != "always"
            and not job.cron
        )
    return sorted((name for name, each in verdicts.items() if all(each)), key=natural_key)


def _needed_parents(desired: DesiredState, finished: Sequence[str], others: Sequence[Job]) -> dict[str, str]:
    """Those of the finished documents that a chain of `after` leads to from a job that stays, each with a child."""
    documents = {job.matrix or job.id: job for job in desired.jobs.values()}
    leaving, needed = set(finished), {}
    staying = [*others, *(job for name, job in documents.items() if name not in leaving)]
    while staying:
        child = staying.pop()
        for parent in child.after:
            if (name := _document_of(desired, parent.job)) in leaving:
                leaving.remove(name)
                needed[name] = child.matrix or child.id
                staying.append(documents[name])
    return needed


def _document_of(desired: DesiredState, name: str) -> str:
    job = desired.jobs.get(name)
    return (job and job.matrix) or name


def _stranded_children(service: Service, ids: Collection[str]) -> list[str]:
    """Warnings of the jobs from `run` that still wait for one of these documents."""
    reader = service.reader()
    if not reader.accepted:
        return []
    records = reader.read(reads.snapshot).records
    waiting = {
        each.job.matrix or job_id: None
        for job_id, each in records.submissions.items()
        if (record := records.jobs.get(job_id)) and record.awaits_parents
        for parent in unmet_parents(each.job, record)
        if _document_of(reader.desired, parent.job) in ids
    }
    return [f"{job}, from `run`, waits for a job that this deletes, and won't start" for job in waiting]


def _as_committed(folder: Path, loaded: LoadedRepo, edit: Edit) -> SoundPart:
    """The repo as the new commit will have it, which is without the edits in other files."""
    if loaded.revision.commit and not loaded.revision.modified:
        return edit.after
    return sound_part(load(folder, "HEAD", overlay_of(edit.changes)))


def _mass_removal(service: Service, folder: Path, loaded: LoadedRepo, edit: Edit, ids: set[str]) -> str:
    """What makes this deletion one, or empty. If only earlier commits are, a trailer would let them through."""
    before = sound_part(load(folder, "HEAD") if loaded.revision.modified else loaded)
    accepted = service.reader().accepted
    if accepted is None:
        earlier = before.loaded.desired or sound_part(loaded).loaded.desired
        return _mass_removal_if_all_run(earlier, ids) if earlier else ""

    def removal_by(desired: DesiredState) -> str:
        observed = service.state(desired).observed
        with gc_paused():
            found = find_mass_removal(desired, accepted.desired, observed, CALENDAR)
        return found.message if found else ""

    after = _as_committed(folder, loaded, edit)
    removal = removal_by(_as_served(after if after.loaded.desired else edit.after, accepted, ids))
    if removal and before.loaded.desired and removal_by(_as_served(before, accepted, ids)):
        return removal_by(_without(accepted.desired, ids))
    return removal


def _as_served(part: SoundPart, accepted: AppliedRevision, ids: set[str]) -> DesiredState:
    """With the applied jobs of the faulty projects, and of others' that the guard holds back."""
    others = {each.project for each in accepted.held_back if each.refused_jobs} - set(map(project_of, ids))
    desired = part.loaded.require()
    return with_jobs_of(accepted.desired, (others | part.faults.keys()) & desired.projects.keys(), desired)


def _without(desired: DesiredState, ids: set[str]) -> DesiredState:
    jobs = {name: job for name, job in desired.jobs.items() if (job.matrix or name) not in ids}
    return replace(desired, jobs=jobs, content_hash="")


def _mass_removal_if_all_run(desired: DesiredState, ids: set[str]) -> str:
    running = [job.matrix or name for name, job in desired.jobs.items() if not job.suspend]
    stopped = sum(each in ids for each in running)
    is_mass = stops_too_many(stopped, len(running))
    return f"this deletes {stopped:,} of the {len(running):,} jobs that may be running" if is_mass else ""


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
    if faults := list(edit.after.faults):
        warnings = [
            *warnings,
            f"the files of {first_few(faults)} have errors, which `reconciler validate` shows",
        ]
    return EditResult(tuple(ids), written, removed, commit, trailer, tuple(warnings))
