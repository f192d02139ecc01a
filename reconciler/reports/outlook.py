"""When a queued job starts if only time passes, and what it waits for until then.

Many rules depend on the time: patience, probation, `minRuntime`, how long a hold keeps room idle. So that this can't
disagree with them, it runs the real planner on a copy of the cluster, and moves the clock from one of the
scheduler's deadlines to the next until the job starts.
"""

from itertools import count
from math import inf

from reconciler.model.jobs import Job
from reconciler.model.names import first_few
from reconciler.model.plan import Action, Start, Stop
from reconciler.model.quantities import format_duration
from reconciler.planning import queries
from reconciler.planning.options import Options
from reconciler.planning.world import World
from reconciler.reports.forecast import run_to_rest, what_if
from reconciler.reports.obstacles import time_until

_MOST_DEADLINES = 50  # of other jobs and projects; after so many, the clock jumps to the job's own


def outlook(world: World, job: Job) -> tuple[str, float | None]:
    """What the job waits for, and until when. Empty where time alone won't start it."""
    settings, record = world.desired.cluster.fair_share, world.records.jobs[job.id]
    patience = format_duration(settings.patience)
    causes = {
        since + settings.patience: (
            f"Beyond its quota, a job displaces others at once only if they lose at most"
            f" {round(settings.max_work_lost / 3600, 2):g} GPU-hours (fairShare.maxWorkLost). So it waits until"
            f" {job.project} has been below its fair share for {patience} (fairShare.patience)"
        )
        for since in queries.below_share_since(world, job)
    }
    if record.hold:
        held = f"It waits until room has been held for it for {patience} (fairShare.patience)"
        causes.setdefault(record.hold.since + settings.patience, held)
    if record.probation and record.probation.until:
        causes[record.probation.until] = "It waits for its probation to end"
    at, actions = _next_start(world, job.id, list(causes))
    if at == inf:
        return "", None
    sentences = [causes[at]] if at in causes else []
    if victims := victims_of(job.id, actions):
        lost = round(sum(queries.gpu_hours_at_risk(world, each) for each in victims), 1)
        sentences = sentences or ["It waits until the jobs in its way have run long enough to be displaced"]
        sentences.insert(0, f"Displacing {first_few(victims)} now would lose {lost:g} GPU-hours")
    return ". ".join(
        [*sentences, f"Unless the cluster changes, it starts within {time_until(world, at)}"]
    ), at


def _next_start(world: World, job_id: str, own_deadlines: list[float]) -> tuple[float, list[Action]]:
    """When the job starts, and all that is done at that moment."""
    future, actions = what_if(world, world.desired)
    if starts(job_id, actions):  # it waits only for the nodes to do what they have been told
        return inf, []
    for passed in count():
        deadlines = [*own_deadlines, future.wake_at if passed < _MOST_DEADLINES else inf]
        if (at := min((each for each in deadlines if each > future.now), default=inf)) == inf:
            break
        future.advance_to(at)
        if starts(job_id, actions := run_to_rest(future, Options())):
            break
    return at, actions


def starts(job_id: str, actions: list[Action]) -> bool:
    return any(isinstance(each, Start) and each.job == job_id for each in actions)


def victims_of(job_id: str, actions: list[Action]) -> list[str]:
    return [each.job for each in actions if isinstance(each, Stop) and each.claimant == job_id]
