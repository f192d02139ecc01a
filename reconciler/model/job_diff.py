"""Which jobs differ between two desired states. Most commits change only a few, so caches can keep the rest."""

from msgspec.structs import replace

from reconciler.model.desired import DesiredState


def changed_jobs(old: DesiredState, new: DesiredState) -> set[str] | None:
    """The ids of those that were added, edited or removed. None where more than jobs has changed."""
    if old is new:
        return set()
    if replace(old, jobs={}, content_hash="") != replace(new, jobs={}, content_hash=""):
        return None
    before = old.jobs
    changed = {
        job_id for job_id, job in new.jobs.items() if (was := before.get(job_id)) is not job and was != job
    }
    return changed | (before.keys() - new.jobs.keys())


def reusing_jobs(old: DesiredState, new: DesiredState) -> DesiredState:
    """Equal to `new`, but it reuses `old`'s Job objects where they are equal, so that `is` can compare them."""
    before = old.jobs
    jobs = {job_id: was if (was := before.get(job_id)) == job else job for job_id, job in new.jobs.items()}
    return replace(new, jobs=jobs)
