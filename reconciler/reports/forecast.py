"""A plan: `step` and `predict`, repeated until rest."""

from collections.abc import Iterator
from typing import NamedTuple

from reconciler.model.desired import DesiredState
from reconciler.model.names import natural_key
from reconciler.model.observed import Observed
from reconciler.model.plan import Action, Pending, Plan, Share
from reconciler.planning.jobs.lifecycle import take_in_endings
from reconciler.planning.jobs.share_history import past_use, weight_factor
from reconciler.planning.options import Options
from reconciler.planning.predict import predict
from reconciler.planning.state_sync import is_pending
from reconciler.planning.step import advance, waits
from reconciler.planning.world import World
from reconciler.reports.obstacles import Verdicts
from reconciler.reports.plan_warnings import cautions_after, cautions_before, evictions, over_quota
from reconciler.scheduling.accounts import Account


class Forecast(NamedTuple):
    plan: Plan
    world: World  # once the plan is done


def forecast(desired: DesiredState, observed: Observed, now: float) -> Forecast:
    world = World(desired, observed, now)
    take_in_endings(world, losses=False)
    before = {account: account.used for account in world.state.accounts.all}
    warnings, was_over_quota = list(cautions_before(world)), over_quota(world)
    if world.paused:
        warnings.append(f"nothing starts yet, and this plan may change: {world.paused}")
        world.paused = ""
    predict(world)
    actions = run_to_rest(world, Options(retry_up_to=observed.records.counters.serial))
    warnings += cautions_after(world, was_over_quota, actions)
    warnings += evictions(observed, world)
    plan = Plan(
        observed.target,
        now,
        tuple(actions),
        tuple(pending(world)),
        tuple(waits(world)),
        tuple(shares(world, before)),
        tuple(warnings),
    )
    return Forecast(plan, world)


def run_to_rest(world: World, options: Options) -> list[Action]:
    done: list[Action] = []
    while True:
        events, actions = advance(world, options)
        if not events:
            return done
        done += actions
        predict(world, events)


def pending(world: World) -> Iterator[Pending]:
    verdicts, records = Verdicts(world), world.records.jobs
    waiting = {
        job_id: (job, record)
        for job_id, job in world.jobs.items()
        if (record := records.get(job_id)) and is_pending(job, record)
    }
    for job_id in sorted(waiting, key=natural_key):
        yield Pending(job_id, *verdicts.of(*waiting[job_id]))


def shares(world: World, before: dict[Account, int] | None = None) -> Iterator[Share]:
    """Departments come before their projects. A project is listed in the groups where it has a stake."""
    fair, accounts = world.state.fair_shares(), world.state.accounts
    listed = []
    for account in accounts.all:
        assert account.parent
        if account.name != account.parent.name:  # a department's own jobs are in its sum
            was = account.used if before is None else before[account]
            listed.append((account, (account.quota, fair.of(account), was, account.used)))
    with_stake = {account.name for account, amounts in listed if any(amounts)}
    main_group = max(accounts.roots, key=world.state.nodes.gpus_in)
    for account, amounts in listed:
        if any(amounts) or (account.name not in with_stake and account.group == main_group):
            quota, share, earlier, after = map(world.gpus, amounts)
            parent = account.parent.name if account.parent else ""
            history = past_use(world, account), weight_factor(account)
            yield Share(account.name, account.group, quota, share, earlier, after, parent, *history)
