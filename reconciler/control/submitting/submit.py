"""Takes a job from `run`: checks it, which may take a while, and then decides quickly whether it is stored."""

import secrets
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from reconciler.backends.protocol import Backend
from reconciler.control.applying.guards import refuse_unsupported
from reconciler.control.submitting.decisions import require_applied
from reconciler.control.submitting.unreviewed import refuse_unreviewed
from reconciler.model import events as e
from reconciler.model.desired import DesiredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs import Job, project_of
from reconciler.model.names import first_few
from reconciler.model.notifications import NEEDS_A_SERVER
from reconciler.model.observed import Observed
from reconciler.model.people import Caller, Forbidden
from reconciler.model.records import Records
from reconciler.model.value import digest
from reconciler.model.wanted_jobs import wanted_jobs
from reconciler.planning.world import World
from reconciler.repo.submitted import load_job
from reconciler.reports.pending_reasons import why_no_node_could_take
from reconciler.wire.jobs import RunReceipt, RunRequest

MOST_UNFINISHED = 20_000  # of one owner


def _with_opaque_hash(job: Job) -> Job:
    """Everyone can read run hashes, and a true one would confirm a guess at the command and env.

    A submitted job is never edited, so its hash only has to stay the same.
    """
    return replace(job, run_hash=digest(secrets.token_hex()))


def with_placement_warning(receipt: RunReceipt, world: World | None) -> RunReceipt:
    """For a job that has just been stored, and that no node could ever take. The jobs of a matrix ask alike."""
    job = world.jobs.get(receipt.jobs[0]) if world and receipt.jobs else None
    if world and job and (reason := why_no_node_could_take(world, job)):
        return replace(receipt, warnings=(*receipt.warnings, f"{receipt.id} can't start: {reason}"))
    return receipt


class JobSubmission:
    """One request to run a job. Making it checks the job, and changes nothing."""

    def __init__(self, backend: Backend, caller: Caller, request: RunRequest, *, is_served: bool) -> None:
        """Without a server the caller has the state to itself, so a project needs no members."""
        applied = require_applied(backend)
        self._backend, self._caller, self._request, self._is_served = backend, caller, request, is_served
        usual = partial(self._usual_project, applied.desired)
        jobs, self.receipt, self._refuse_bad_parents = load_job(request, applied, caller.name, usual)
        self._jobs = {job_id: _with_opaque_hash(job) for job_id, job in jobs.items()}
        self._project = project_of(self.receipt.id)
        self._check_access(applied.desired)
        self._has_parents = any(job.after for job in jobs.values())
        if self._has_parents:
            self._refuse_bad_parents(wanted_jobs(applied.desired, backend.observe().records))
        if request.upload and not self.receipt.takes_folder:
            raise ReconcilerError("a job with a `source` or a `workdir` of its own takes no folder")
        if request.upload and not backend.uploads.has(
            self._project, request.upload
        ):  # it then stays for a day
            raise ReconcilerError("the job's folder isn't stored, or no longer", "Run it again.")
        nowhere = Observed(backend.target, 0.0, {}, Records())
        refuse_unsupported(replace(applied.desired, jobs=self._jobs), nowhere)

    def _usual_project(self, desired: DesiredState) -> str:
        own = self._caller.projects(desired)
        if not own and self._caller.role == "admin":
            departments = {project.parent for project in desired.projects.values()}
            teams = [each for name, each in desired.projects.items() if name not in departments]
            own = [each.name for each in teams if each.members or not self._is_served]
        if len(own) > 1:
            raise ReconcilerError(
                "say which project the job is for", f"Give -p and one of {first_few(own, 12)}."
            )
        if not own:
            raise Forbidden(
                f"{self._caller.name} is not a member of any project",
                "An administrator adds that name to a Project's `members` in the cluster repo.",
            )
        return own[0]

    def _check_access(self, desired: DesiredState) -> None:
        if (project := desired.projects.get(self._project)) is None:
            raise ReconcilerError(f"the project {self._project!r} has just been deleted")
        if self._is_served and not project.members:
            raise Forbidden(
                f"the project {self._project!r} has no members, so it takes only the repo's jobs",
                "Add `members` to the Project, or commit the job with `reconciler submit`.",
            )
        self._caller.require_member(desired, self._project)
        if self._caller.role != "admin":  # the jobs of a matrix have the same mounts and source
            refuse_unreviewed(next(iter(self._jobs.values())), desired, self._backend.target.backend)

    def decide(self, desired: DesiredState, observed: Observed) -> tuple[list[e.Event], RunReceipt]:
        """A `Decision`."""
        self._check_access(desired)  # a revision may have come since
        records, owner = observed.records, self._caller.name
        receipt = replace(self.receipt, warnings=(*self.receipt.warnings, *self._unsent(observed)))
        taken = list(self._namesakes(desired, records))
        if any((job.uid, job.owner) == (self._request.uid, owner) for job in taken):
            return [], receipt
        for job in taken:
            self._check_replaceable(job, records)
        if leaving := (self._jobs.keys() & records.jobs.keys()) - {job.id for job in taken}:
            raise ReconcilerError(f"an earlier {min(leaving)} is still stopping", "Choose another --name.")
        self._check_limit(records)
        if self._has_parents:  # again, since two requests at once could close a circle
            self._refuse_bad_parents(wanted_jobs(desired, records))
        events: list[e.Event] = [e.Forgotten(job.id, expired=True) for job in taken]
        return events + [e.Received(job_id, owner, job) for job_id, job in self._jobs.items()], receipt

    def _unsent(self, observed: Observed) -> list[str]:
        """Why notifications that the job asks for won't come."""
        secrets = {rule.secret for job in self._jobs.values() for rule in job.notify}
        if secrets and not self._is_served:
            return [NEEDS_A_SERVER]
        return [
            f"the secret {self._project}/{name} is not set, so it gets no notifications"
            for name in sorted(secrets)
            if observed.prerequisites.lacks_secret(self._project, name)
        ]

    def _namesakes(self, desired: DesiredState, records: Records) -> Iterator[Job]:
        """The jobs that have one of the new ids, as their own or as their matrix's."""
        ids = {self.receipt.id, *self._jobs}
        yield from (job for job_id, job in desired.jobs.items() if job_id in ids or job.matrix in ids)
        submitted = records.submissions.items()
        yield from (each.job for job_id, each in submitted if job_id in ids or each.job.matrix in ids)

    def _check_replaceable(self, job: Job, records: Records) -> None:
        name, record, hint = job.matrix or job.id, records.jobs.get(job.id), "Choose another --name."
        if not job.owner:
            raise ReconcilerError(f"the repo already has a job {name}", hint)
        if job.owner != self._caller.name:
            raise ReconcilerError(f"{job.owner} already has a job {name}", hint)
        if record and record.cron:
            hint = f"{hint} Or cancel it, and then use --replace."
            raise ReconcilerError(f"you already have a job {name}, which has more runs to come", hint)
        if record is None or not record.is_over:
            raise ReconcilerError(f"you already have a job {name}, which has not finished", hint)
        if not self._request.replace:
            raise ReconcilerError(
                f"you already have a job {name}, which has finished",
                f"{hint} With --replace the new job takes the name, and `logs` and `cp` no longer reach the old one.",
            )

    def _check_limit(self, records: Records) -> None:
        if len(records.submissions) + len(self._jobs) <= MOST_UNFINISHED:
            return
        own = (job_id for job_id, each in records.submissions.items() if each.job.owner == self._caller.name)
        unfinished = sum(not (record and record.is_over) for record in map(records.jobs.get, own))
        if unfinished + len(self._jobs) > MOST_UNFINISHED:
            raise ReconcilerError(
                f"you have {unfinished:,} unfinished jobs, and the limit is {MOST_UNFINISHED:,}",
                "Wait for some to finish, or cancel them.",
            )
