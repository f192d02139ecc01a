"""Why a job isn't in the queue yet: it waits for its next time, or for its parents."""

from reconciler.model.jobs import Dependency, Job
from reconciler.model.names import first_few
from reconciler.model.records import JobRecord
from reconciler.planning.world import World

NEXT_RUN = "its next run is due"


def describe_next_run(world: World, at: float) -> str:
    return f"{NEXT_RUN} {world.describe_time(at)}"


def unmet_parents(job: Job, record: JobRecord) -> list[Dependency]:
    return [each for each in job.after if each.job not in record.parents_met]


def has_failed(world: World, parent: Dependency) -> bool:
    """Whether the child will wait until somebody runs the parent again."""
    tally = world.parents.tally(parent.job)
    return parent.when == "succeeded" and bool(tally["failed"] or tally["cancelled"])


def describe_parents(world: World, job: Job, record: JobRecord) -> str:
    """A parent that needs somebody's help comes first."""
    unmet = unmet_parents(job, record)
    for parent in unmet:
        tally = world.parents.tally(parent.job)
        if not tally:
            return f"waits for {parent.job}, which no longer exists"
        if has_failed(world, parent):
            count, how = (
                (tally["failed"], "failed") if tally["failed"] else (tally["cancelled"], "been cancelled")
            )
            which = f"of whose {tally.total():,} jobs {count:,} {'has' if count == 1 else 'have'}"
            return f"waits for {parent.job}, {'which has' if parent.job in world.jobs else which} {how}"
    verb = "end" if all(each.when == "ended" for each in unmet) else "succeed"
    return f"waits for {first_few([each.job for each in unmet])} to {verb}"
