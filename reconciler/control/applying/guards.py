"""The checks that stop a valid repo from being applied by mistake: mass removal, rollback, wrong back end."""

from pathlib import Path
from typing import NamedTuple

from reconciler.model.desired import AppliedRevision, DesiredState, Revision
from reconciler.model.errors import ReconcilerError
from reconciler.model.names import first_few, natural_key
from reconciler.model.observed import Observed, Target
from reconciler.model.records import Records
from reconciler.model.review import MASS_REMOVAL_TRAILER, Review
from reconciler.model.wanted_jobs import clashing_submissions
from reconciler.repo.git import is_ancestor, trailers_since


class GuardOverrides(NamedTuple):
    """The `--allow-...` flags of `apply`."""

    mass_removal: bool = False
    rollback: bool = False


def check_guards(
    review: Review, desired: DesiredState, accepted: AppliedRevision | None, overrides: GuardOverrides
) -> None:
    if accepted and not overrides.rollback and _is_rollback(accepted, review.revision, desired):
        raise ReconcilerError(
            _rollback(accepted, review.revision),
            "Pull first. To go back on purpose, commit a `git revert`, or pass --allow-rollback.",
        )
    if not overrides.mass_removal:
        refuse_mass_removal(review.mass_removal)


def refuse_mass_removal(removal: str) -> None:
    if removal:
        raise ReconcilerError(
            f"mass removal: {removal}",
            f"If you mean it, apply with --allow-mass-removal, or give a commit the trailer `{MASS_REMOVAL_TRAILER}`.",
        )


def refuse_wrong_backend(desired: DesiredState, target: Target) -> None:
    if refusal := wrong_backend(desired, target):
        raise ReconcilerError(refusal, "Apply it to that back end, or change `spec.backend` of the Cluster.")


def refuse_unsupported(desired: DesiredState, observed: Observed) -> None:
    _refuse_taken_ids(desired, observed.records)
    if observed.target.backend == "kubernetes":
        from reconciler.backends.kubernetes import unsupported

        unsupported.refuse_unsupported(desired, observed)
    elif desired.cluster.backend != "kubernetes":  # such a repo gets here only in an offline plan
        _refuse_claims(desired)


def _refuse_taken_ids(desired: DesiredState, records: Records) -> None:
    """A job from `run` keeps its id, and its matrix's, until it has finished. Or `cancel` could hit the wrong jobs."""
    taken = [
        f"{job_id} ({records.submissions[job_id].job.owner})"
        for job_id in clashing_submissions(desired, records)
        if (record := records.jobs.get(job_id)) is None or not record.is_over
    ]
    if taken:
        raise ReconcilerError(
            "the repo uses the id of an unfinished job from `reconciler run`\n"
            f"  {first_few(sorted(taken, key=natural_key))}: it keeps its id",
            "Rename the repo's job, or apply it again once the other has finished or is cancelled.",
        )


def _refuse_claims(desired: DesiredState) -> None:
    jobs = [job.id for job in desired.jobs.values() for mount in job.launch.mounts if mount.claim]
    if jobs:
        raise ReconcilerError(
            "only Kubernetes can do what the repo asks\n"
            f"  {first_few(sorted(set(jobs), key=natural_key))}: a mount's `claim` is a PersistentVolumeClaim",
            "Give the mount a `source` on the node. For a Kubernetes cluster, pass --kubernetes, or give the Cluster"
            " `backend: kubernetes` to plan offline.",
        )


def wrong_backend(desired: DesiredState, target: Target) -> str:
    wanted = desired.cluster.backend
    if wanted in (None, target.backend):
        return ""
    return f"the Cluster's backend is {wanted}, but the target is {target.backend}"


def mass_removal_is_allowed(revision: Revision, since: str, *, is_branch: bool = False) -> bool:
    """Whether a commit after `since` has the trailer. It never covers edits that aren't committed.

    With `is_branch`, `since` is the base of a pull request rather than the applied commit.
    """
    if not revision.commit or revision.modified:
        return False
    folder = Path(revision.folder)
    if since and not is_branch and not is_ancestor(folder, since, revision.commit):
        # History was rewritten, so old trailers may look new. Count only the tip's, unless it is a rollback.
        if is_ancestor(folder, revision.commit, since):
            return False
        since = ""
    key, _, allowed = MASS_REMOVAL_TRAILER.partition(": ")
    values = trailers_since(folder, since, revision.commit, key)
    return allowed in (each.strip().lower() for value in values for each in value.split(","))


def history_warnings(
    accepted: AppliedRevision, revision: Revision, desired: DesiredState, *, followed: bool = False
) -> list[str]:
    """For a commit that doesn't descend from the applied one. A followed branch may be rolled back."""
    applied = accepted.revision.commit
    if not applied or not revision.commit or applied == revision.commit:
        return []
    if not followed and _is_rollback(accepted, revision, desired):
        return [f"{_rollback(accepted, revision)}; `apply` needs --allow-rollback"]
    if is_ancestor(Path(revision.folder), applied, revision.commit):
        return []
    return [f"the applied commit {applied[:8]} is not in this one's history: another branch, or a force-push"]


def _is_rollback(accepted: AppliedRevision, revision: Revision, desired: DesiredState) -> bool:
    applied, is_same = accepted.revision.commit, desired.content_hash == accepted.desired.content_hash
    if not applied or revision.commit in ("", applied) or is_same:
        return False
    return bool(is_ancestor(Path(revision.folder), revision.commit, applied))


def _rollback(accepted: AppliedRevision, revision: Revision) -> str:
    return f"commit {revision.commit[:8]} is an ancestor of the applied commit {accepted.revision.commit[:8]}"
