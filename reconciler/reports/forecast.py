"""Makes a plan: what would happen if the repo were applied now.

It repeats the planner's step, and `predict` answers each one as well-behaved nodes would, until nothing changes.
As `apply` takes the same steps, the preview is what will happen.
"""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from reconciler.model.calendar import Calendar
from reconciler.model.desired import DesiredState
from reconciler.model.jobs import Job
from reconciler.model.names import natural_key
from reconciler.model.observed import Observed
from reconciler.model.plan import Action, Pending, Plan, Share
from reconciler.planning import queries
from reconciler.planning.jobs.lifecycle import record_endings
from reconciler.planning.options import StepOptions
from reconciler.planning.predict import predict
from reconciler.planning.state_updater import is_pending
from reconciler.planning.step import advance, waits
from reconciler.planning.world import World
from reconciler.reports.calendar_views import coming_windows, reservation_views
from reconciler.reports.pending_reasons import PendingReasons
from reconciler.reports.plan_warnings import node_warnings, remaining_warnings, taint_warnings
from reconciler.reports.reruns import reruns


class Forecast(NamedTuple):
    plan: Plan
    world: World  # once the plan is done


def forecast(desired: DesiredState, observed: Observed, now: float, calendar: Calendar) -> Forecast:
    world = World(desired, observed, now, calendar)
    record_endings(world, losses=False)
    used_before, forced_before = queries.gpus_used(world), queries.forced_preemptible(world)
    again = reruns(world.jobs, world.records)
    warnings = list(node_warnings(world))
    if world.paused:
        warnings.append(f"nothing starts yet, and this plan may change: {world.paused}")
        world.paused = ""
    predict(world)
    actions = run_to_rest(world, StepOptions(retry_up_to=observed.records.counters.serial))
    warnings += remaining_warnings(world, forced_before, actions)
    warnings += taint_warnings(observed, world)
    plan = Plan(
        observed.target,
        now,
        tuple(actions),
        tuple(pending(world)),
        tuple(waits(world)),
        tuple(shares(world, used_before)),
        tuple(warnings),
        tuple(again),
        tuple(coming_windows(world)),
        tuple(reservation_views(world)),
    )
    return Forecast(plan, world)


def run_to_rest(world: World, options: StepOptions) -> list[Action]:
    """Steps, with every node answering at once, until a step changes nothing."""
    done: list[Action] = []
    while True:
        events, actions = advance(world, options)
        if not events:
            return done
        done += actions
        predict(world, events)


def what_if(world: World, desired: DesiredState, *edited: Job) -> tuple[World, list[Action]]:
    """A copy of the world with this repo applied, and the actions that got it there.

    Each edited job takes the place of the job with its id, whether that is the repo's or was submitted.
    """
    observed = world.observed()
    submissions = observed.records.submissions
    submissions |= {job.id: replace(submissions[job.id], job=job) for job in edited if job.id in submissions}
    if in_repo := {job.id: job for job in edited if job.id not in submissions}:
        desired = replace(desired, jobs=desired.jobs | in_repo)
    copy = World(desired, observed, world.now, world.calendar)
    copy.paused = ""
    predict(copy)
    return copy, run_to_rest(copy, StepOptions())


def pending(world: World) -> list[Pending]:
    reasons, records = PendingReasons(world), world.records.jobs
    waiting = [
        reasons.of(job_id, job, record)
        for job_id, job in world.jobs.items()
        if (record := records.get(job_id)) and is_pending(job, record)
    ]
    return sorted(waiting, key=lambda each: natural_key(each.job))


def shares(world: World, used_before: Mapping[tuple[str, str], float] | None = None) -> list[Share]:
    """A project is listed in the groups where it has a quota, a share or a job, or else in the largest."""
    promised = queries.gpus_changing_hands(world, "claimed") if used_before is None else {}
    stopping = queries.gpus_changing_hands(world, "stopping") if used_before is None else {}
    found = [
        Share(
            each.name,
            each.group,
            each.quota,
            each.fair_share,
            each.used if used_before is None else used_before[each.name, each.group],
            each.used,
            project.parent if (project := world.desired.projects.get(each.name)) else "",
            each.past_use,
            each.weight_factor,
            promised.get((each.name, each.group), 0.0),
            stopping.get((each.name, each.group), 0.0),
        )
        for each in queries.standings(world)
    ]
    with_stake, gpus = {each.name for each in found if _has_stake(each)}, queries.gpus_in_service(world)
    largest = max(gpus, key=gpus.__getitem__)
    return [
        each for each in found if _has_stake(each) or (each.name not in with_stake and each.group == largest)
    ]


def _has_stake(share: Share) -> bool:
    return any((share.quota, share.fair_share, share.before, share.after, share.stopping))
