"""Decides how much of a followed revision applies: all of it, none, or all but some projects' jobs.

A project with `paths` is held back, at the jobs that it has in the applied revision, if its files have errors, if
the back end can't run one of its jobs, or if its own changes trip the guard. What results is checked like any
revision, so holding a project back never lets anything else past a check.

Each later revision is judged against what is in force, and so meets the same change again. A project that the guard
holds back stays so until it spares the jobs that were counted, or a trailer of its own allows it. Otherwise any commit
would let its mistake through, once the jobs that it stops were no longer half of those that run.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from functools import cached_property

from msgspec.structs import replace

from reconciler.control.applying.guards import refuse_mass_removal, refuse_unsupported
from reconciler.control.serving.revision_check import RevisionCheck
from reconciler.control.serving.trailers import Trailers
from reconciler.model.desired import AppliedRevision, DesiredState, HeldBack
from reconciler.model.errors import ReconcilerError
from reconciler.model.job_diff import reusing_jobs
from reconciler.model.jobs import Job, project_of
from reconciler.model.names import counted, first_few
from reconciler.model.review import MASS_REMOVAL_TRAILER
from reconciler.repo.load import invalid
from reconciler.repo.project_faults import SoundPart, with_jobs_of
from reconciler.reports.mass_removal import MassRemoval

_FEW_JOBS = 5  # a team may stop this many in the course of its work
_WAY_OUT = (
    f"Revert that. If you mean it, give the trailer `{MASS_REMOVAL_TRAILER}` to a commit in the project's paths,"
    " or apply with --allow-mass-removal."
)


class RevisionJudge:
    """Judges one revision. It doesn't use the back end."""

    def __init__(self, check: RevisionCheck, part: SoundPart) -> None:
        self.warnings: list[str] = []
        self._check = check
        self._part = part
        self._paths = part.loaded.inventory.paths
        self._last = check.last.desired if check.last else None
        self._trailers = Trailers(part.loaded.revision, check.last, self._paths)
        self._held: dict[str, HeldBack] = {}
        self._earlier = {each.project: each for each in check.last.held_back} if check.last else {}

    def revision_to_apply(self, now: float) -> AppliedRevision:
        """Raises ReconcilerError where none of it may apply."""
        for project, fault in self._part.faults.items():
            reason = f"{fault.file}:{fault.line}: {fault.message}. Fix that; `reconciler validate` shows every error."
            self._hold(project, reason)
        self._hold_unsupported()
        self._keep_guard_holds()
        desired = with_jobs_of(self._last, self._held, self._wanted, self._stray_jobs())
        self._check.refuse_errors(desired)
        if culprits := self._hold_mass_removals(desired):
            desired = with_jobs_of(self._last, culprits, desired)
            self._check.refuse_errors(desired)
        held_back = tuple(each for _, each in sorted(self._held.items()))
        loaded = self._part.loaded
        return AppliedRevision(desired, loaded.revision, now, None, held_back, loaded.label_schemas)

    @cached_property
    def _wanted(self) -> DesiredState:
        desired = self._part.loaded.require()
        return reusing_jobs(self._last, desired) if self._last else desired

    @cached_property
    def _wanted_jobs(self) -> dict[str, dict[str, Job]]:
        """By project."""
        jobs: defaultdict[str, dict[str, Job]] = defaultdict(dict)
        for job_id, job in self._wanted.jobs.items():
            jobs[job.project][job_id] = job
        return jobs

    def _hold(self, project: str, reason: str, refused_jobs: tuple[str, ...] = ()) -> None:
        if not refused_jobs and project in self._earlier:  # a fault doesn't end the guard's hold
            refused_jobs = self._earlier[project].refused_jobs
        self._held[project] = HeldBack(
            project, reason, self._trailers.last_good_commit(project), refused_jobs
        )

    def _hold_unsupported(self) -> None:
        if not self._paths.by_project or not self._unsupported(self._wanted):
            return
        if self._unsupported(without_jobs := replace(self._wanted, jobs={})):
            return
        for project in self._paths.by_project.keys() & self._wanted_jobs.keys():
            if refusal := self._unsupported(replace(without_jobs, jobs=self._wanted_jobs[project])):
                first, *problems = refusal.split("\n")
                self._hold(project, f"{first}: {'; '.join(map(str.strip, problems))}.")

    def _unsupported(self, desired: DesiredState) -> str:
        try:
            if self._check.observed:
                refuse_unsupported(desired, self._check.observed)
        except ReconcilerError as error:
            return error.message
        return ""

    def _keep_guard_holds(self) -> None:
        for project, earlier in self._earlier.items():
            if not (self._last and project in self._wanted.projects) or project in self._held:
                continue
            old, new = self._last.jobs, self._wanted.jobs
            still = tuple(
                each
                for each in earlier.refused_jobs
                if _disruptive(old.get(each)) != _disruptive(new.get(each))
            )
            is_too_many = len(still) > _FEW_JOBS or 0 < len(still) == len(earlier.refused_jobs)
            if is_too_many and not self._trailers.end_hold_of(project):
                reason = f"mass removal: it stops or runs again {counted(len(still), 'job')}. {_WAY_OUT}"
                self._hold(project, earlier.reason if earlier.reason.endswith(_WAY_OUT) else reason, still)

    def _stray_jobs(self) -> list[str]:
        """Those to keep. Refuses the revision where it lacks anything else that a held project's files may declare."""
        last, part, observed = self._last, self._part, self._check.observed
        if last is None:
            if observed and any(project_of(job_id) in self._held for job_id in observed.records.jobs):
                self._check.refuse_errors(
                    self._wanted
                )  # they have jobs, but their last good ones aren't known
                raise invalid("the cluster repo", part.diagnostics)
            return []
        jobs = part.stray_jobs(last)
        orphans = [job_id for job_id in jobs if project_of(job_id) not in self._wanted.projects]
        if lost := [*part.stray_documents(last), *(f"the job {each}" for each in orphans)]:
            subject = f"{first_few(lost)} would be lost without the files of {first_few(list(part.faults))}"
            raise invalid(f"{subject}, and the cluster repo", part.diagnostics)
        if jobs:
            self.warnings.append(
                f"kept as last applied, since a held-back project's files name them: {first_few(jobs)}"
            )
        return jobs

    def _hold_mass_removals(self, desired: DesiredState) -> Collection[str]:
        """The projects that it has held back. Refuses the revision where that isn't enough."""
        check, last, trailers = self._check, self._last, self._trailers
        if trailers.allow_all or check.is_small(desired):
            return ()
        if last is None:  # a first revision can evict others' Pods, and there is nothing to hold a project at
            if removal := check.mass_removal(desired):
                refuse_mass_removal(removal.message)
            return ()
        not_allowed = with_jobs_of(last, trailers.allowed_projects & desired.projects.keys(), desired)
        if (removal := check.mass_removal(not_allowed)) is None:
            return ()
        for culprits in self._culprits(last, not_allowed, removal):
            if check.mass_removal(with_jobs_of(last, culprits, not_allowed)) is None:
                for project in culprits:
                    reason = f"mass removal: {removal.message}. {_WAY_OUT}"
                    self._hold(
                        project,
                        reason,
                        tuple(sorted(each for each in removal.jobs if project_of(each) == project)),
                    )
                return culprits
        refuse_mass_removal(removal.message)
        return ()

    def _culprits(self, last: DesiredState, desired: DesiredState, removal: MassRemoval) -> list[set[str]]:
        """The sets of projects to try holding back. None where the change isn't one of projects with paths.

        Holding back just enough to pass would let a commit that empties every team's folder stop half of the jobs.
        So the only ones spared are those that stop a few jobs and keep others.
        """
        edited = (job_id for job_id in removal.jobs if desired.jobs.get(job_id) != last.jobs.get(job_id))
        counts = Counter(map(project_of, edited))
        lasting = last.projects.keys() & desired.projects.keys()
        main = {each for each, count in counts.items() if count > _FEW_JOBS} or set(counts)
        if not main or not main <= self._paths.by_project.keys() or not counts.keys() <= lasting:
            return []
        unusual = main | {each for each in counts if not self._wanted_jobs[each]}
        return [unusual] if unusual == counts.keys() else [unusual, set(counts)]


def _disruptive(job: Job | None) -> object:
    """What the guard may count a change of."""
    return job and (
        job.run_hash,
        job.uid,
        job.suspend,
        job.terms.constraints,
        job.terms.tolerations,
        job.terms.timeout,
    )
