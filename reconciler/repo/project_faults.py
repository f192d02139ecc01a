"""Loads a repo without the projects whose own `paths` have errors, so that one team's mistake stops no other.

The files of such a project are left out whole, and the rest is loaded again, until it loads or an error is
nobody's. What remains lacks those projects' jobs: `with_jobs_of` puts their last good ones back.

A file that is left out may also declare something that doesn't belong there, and yet is in force, because it was
moved there or the paths were drawn around it. Its absence must not be taken for a removal. So the text of whatever
is misplaced or unreadable in those files is kept as `stray`, to be searched for the names of what has gone.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from reconciler.model.desired import DesiredState
from reconciler.model.diagnostics import Diagnostic
from reconciler.model.job_diff import changed_jobs
from reconciler.model.value import digest
from reconciler.repo.load import LoadedRepo, in_order, invalid, load_files
from reconciler.repo.reading.files import RepoFiles
from reconciler.repo.word_index import WordIndex


class SoundPart(NamedTuple):
    """A repo without its faulty projects' files. Where that doesn't load either, the whole repo, and no faults."""

    loaded: LoadedRepo
    whole: LoadedRepo
    faults: dict[str, Diagnostic]  # by project, its first error
    diagnostics: tuple[Diagnostic, ...]  # of the whole repo
    stray: WordIndex

    def loads_for(self, projects: Collection[str]) -> bool:
        return self.loaded.desired is not None and self.faults.keys().isdisjoint(projects)

    def require_for(self, projects: Collection[str]) -> DesiredState:
        if not self.loads_for(projects):
            raise invalid("the cluster repo", self.diagnostics)
        return self.loaded.require()

    def stray_jobs(self, last: DesiredState) -> list[str]:
        """The jobs of sound projects that have gone, but may be declared in a file that was left out."""
        present = self.loaded.require().jobs
        return [
            job_id
            for job_id, job in (last.jobs.items() if self.stray else ())
            if job_id not in present
            and job.project not in self.faults
            and self.stray.mentions(job.matrix or job_id)
        ]

    def stray_documents(self, last: DesiredState) -> Iterator[str]:
        """Likewise for the other kinds, like `the Node gpu-1`."""
        new = self.loaded.require()
        machines = last.machines.keys() - new.machines.keys()
        gone = {
            "GpuPolicy": last.policies.keys() - new.policies.keys(),
            "LabelSchema": last.label_types.keys() - new.label_types.keys(),
            "Node": last.nodes.keys() - new.nodes.keys(),
            "NodePool": last.pools.keys() - new.pools.keys(),
            "Project": last.projects.keys() - new.projects.keys(),
            "Reservation": last.reservations.keys() - new.reservations.keys(),
            "SimulatedNode": machines | {name.removesuffix("-0") for name in machines},
        }
        for kind, names in gone.items():
            yield from (f"the {kind} {name}" for name in sorted(names) if self.stray.mentions(kind, name))


def sound_part(whole: LoadedRepo) -> SoundPart:
    paths, loaded = whole.inventory.paths, whole
    faults: dict[str, Diagnostic] = {}
    diagnostics = list(whole.diagnostics)

    def is_left_out(file: str) -> bool:
        return bool(owners := paths.owners(file)) and owners <= faults.keys()

    while loaded.desired is None:
        known = len(faults)
        for each in loaded.diagnostics:
            if each.severity == "error" and (owners := paths.owners(each.file)):
                may_be_a_folder = each.file not in whole.files
                for project in owners | paths.inside(each.file) if may_be_a_folder else owners:
                    faults.setdefault(project, each)
        left_out = set(filter(is_left_out, whole.source.names))
        if len(faults) == known or _hides_a_shared_file(whole.source, left_out):
            return SoundPart(whole, whole, {}, whole.diagnostics, WordIndex())
        loaded = load_files(whole.source.without(left_out), faults.keys())
        diagnostics += loaded.diagnostics
    stray = WordIndex()
    for file, text in whole.inventory.stray:
        if is_left_out(file):
            stray.add(text)
    return SoundPart(loaded, whole, dict(sorted(faults.items())), in_order(diagnostics), stray)


def _hides_a_shared_file(source: RepoFiles, left_out: Collection[str]) -> bool:
    """A file that two links lead to is read under one name only, so the other link would seem to have lost it."""
    targets = tuple(f"{target}/" for name, target in source.links.items() if name not in left_out)
    return any(f"{path}/".startswith(targets) for name, path in source.linked.items() if name in left_out)


def with_jobs_of(
    last: DesiredState | None, projects: Collection[str], new: DesiredState, also: Collection[str] = ()
) -> DesiredState:
    """`new`, but with the jobs that these projects had in `last`, and `also` those with these ids."""
    if not projects and not also:
        return new
    jobs = {job_id: job for job_id, job in new.jobs.items() if job.project not in projects}
    if last:
        jobs |= {job_id: job for job_id, job in last.jobs.items() if job.project in projects}
        jobs |= {job_id: last.jobs[job_id] for job_id in also}
    mixed = replace(new, jobs=dict(sorted(jobs.items())), content_hash="")
    return last if last and changed_jobs(last, mixed) == set() else replace(mixed, content_hash=digest(mixed))
