"""The planner is broken on purpose, one way at a time, and the checker has to notice."""

import ast
from math import inf
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from reconciler.model import events
from reconciler.model.prerequisites import Prerequisites
from reconciler.planning.jobs import checkpoints, deferrals, starts
from reconciler.planning.nodes import disruption_budget, health, transitions, windows
from reconciler.reports import forecast
from reconciler.scheduling import (
    accounts,
    capacity,
    displacement,
    drafts,
    node_sets,
    ranking,
    reservations,
    reserved_turns,
    resources,
    scheduler,
    state,
)
from tests.support import checker
from tests.support.clusters import DAY, HOUR, Lab
from tests.support.clusters_random import RandomLab


def forget_bookings(patch):
    patch.setattr(capacity.CapacityIndex, "take", lambda *_: None)
    patch.setattr(capacity.CapacityIndex, "give", lambda *_: None)


def ignore_constraints(patch):
    patch.setattr(node_sets.LabelIndex, "selected", lambda self, selector: -1)


def ignore_taints(patch):
    patch.setattr(node_sets.LabelIndex, "repelling", lambda self, tolerations: {})


def spare_nobody(patch):
    patch.setattr(drafts, "STOPS_RECONSIDERED", 0)


def forecast_one_step(patch):
    patch.setattr(forecast, "run_to_rest", lambda world, options: forecast.advance(world, options)[1])


def count_every_job_as_within_quota(patch):
    patch.setattr(accounts.Account, "has_quota_for", lambda *_: True)


def ignore_limits(patch):
    patch.setattr(accounts.Accounts, "limits_on", lambda *_: ())


def ignore_budgets(patch):
    patch.setattr(disruption_budget.DisruptionBudgets, "_spent", lambda *_: False)


def close_every_failing_node(patch):
    close = health._close
    patch.setattr(health, "_close", lambda world, failing, allowed: close(world, failing, len(failing)))


def skip_drains(patch):
    patch.setattr(transitions, "is_empty", lambda *_: True)


def skip_gangs(patch):
    candidate = scheduler.candidate

    def nowhere_for_gangs(*arguments):
        job = candidate(*arguments)
        return job if job.terms.replicas == 1 else replace(job, usable=0, eligible=0, preferred=0)

    patch.setattr(scheduler, "candidate", nowhere_for_gangs)


def displace_nobody(patch):
    patch.setattr(scheduler, "find_victims", lambda *_: None)


def change_settings(patch, **settings):
    """For the planner alone."""
    world = forecast.World

    def changed(desired, *arguments):
        cluster = replace(desired.cluster, fair_share=replace(desired.cluster.fair_share, **settings))
        return world(replace(desired, cluster=cluster), *arguments)

    patch.setattr(forecast, "World", changed)


def have_no_patience(patch):
    change_settings(patch, patience=0)


def lose_any_work(patch):
    change_settings(patch, max_work_lost=inf)


def ignore_checkpoints(patch):
    patch.setattr(checkpoints.Checkpoints, "interval", lambda *_: inf)


def leave_checkpoints_behind(patch):
    patch.setattr(checkpoints.Checkpoints, "waits_for", lambda *_: ())


def ignore_missing_secrets(patch):
    patch.setattr(Prerequisites, "unmet", lambda *_: "")


def ignore_owners(patch):
    patch.setattr(ranking.OwnerRanking, "in_order", lambda self, account, classes: classes)


def ignore_past_use(patch):
    patch.setattr(state.SchedulerState, "set_weights", lambda *_: None)


def ignore_departments_quotas(patch):
    limits_on = accounts.Accounts.limits_on

    def only_its_own(self, job, account):
        return tuple(each for each in limits_on(self, job, account) if each not in account.quotas[:-1])

    patch.setattr(accounts.Accounts, "limits_on", only_its_own)


def let_nothing_settle(patch):
    patch.setattr(displacement, "SETTLING_TIME", 0)


def double_each_share_of_cpu(patch):
    beyond_share = resources.NodeType.beyond_share
    patch.setattr(
        resources.NodeType,
        "beyond_share",
        lambda self, empty, gpus, *held: beyond_share(self, empty, 2 * gpus, *held),
    )


def forget_loans(patch):
    started = events.Started
    patch.setattr(
        starts,
        "e",
        SimpleNamespace(
            **vars(events) | {"Started": lambda *a, **k: replace(started(*a, **k), yields_to=())}
        ),
    )


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        (forget_bookings, "booked twice"),
        (ignore_constraints, "constraint"),
        (ignore_taints, "taint"),
        (forecast_one_step, "rest"),
        (count_every_job_as_within_quota, "unfair"),
        (ignore_limits, "limit"),
        (ignore_budgets, "budget"),
        (close_every_failing_node, "health"),
        (skip_drains, "order"),
        (skip_gangs, "idle"),
        (displace_nobody, "quota"),
        (ignore_missing_secrets, "probation"),
    ],
)
def test_the_checker_notices(fault, rule, monkeypatch):
    fault(monkeypatch)
    for seed in range(100):
        lab = RandomLab(seed)
        for _ in lab.rounds(7):
            _, lab.observed, violations = lab.checked_forecast()
            if rule in {each.rule for each in violations}:
                return
            if violations:
                break
    pytest.fail(f"no plan was found to break the rule {rule!r}")


def two_claimants():
    lab = Lab().pool(gpus=4).projects(a=0, b=3).job("a/large", 3).after(DAY).job("a/small").after(100)
    return lab.job("b/first").job("b/second", 2)


def old_borrowers():
    return Lab().pool(gpus=2).projects(a=0, b=0).jobs("a", 2).after(DAY).job("b/new")


def drifted_standings():
    lab = Lab().pool(gpus=5).put("Project", "a", minRuntime="10m").projects(b=0).job("b/b1").jobs("a", 4)
    return lab.after(60).job("b/b2").after(60).job("a/news").after(600)


def tolerate_no_drift(monkeypatch):
    monkeypatch.setattr(displacement, "DRIFT_TOLERATED", 1)


def borrowed_cpu():
    lab = Lab().pool(gpus=4, machine={"cpu": 8}).projects(a=4, b=0).job("b/cpu", 0, {"cpu": 8})
    return lab.after(DAY).job("a/hungry", 1, {"cpu": 4})


def modest_claimant():
    return borrowed_cpu().job("a/hungry", 1, {"cpu": 2})


def local_checkpoint():
    lab = Lab().pool("x", labels={"zone": "x"}).projects(a=0, b=1).job("a/j", checkpointEvery="30m")
    return lab.after(HOUR).pool("y").job("b/new", constraints="zone=x")


def month_of_borrowing():
    lab = Lab().fair_share(halfLife="7d", patience=0).pool(gpus=8).projects(a=0, b=0).jobs("a", 8)
    return lab.after(30 * DAY).jobs("b", 8).after(100).job("a/news")


def oversubscribed_department():
    lab = Lab().pool(gpus=2).put("Project", "x", quota=1)
    for name in "ab":
        lab.put("Project", name, parent="x", quota=1).job(f"{name}/firm", preemptible=False)
    return lab


def just_started():
    lab = (
        Lab().pool(gpus=2).put("Project", "a", minRuntime="86410s").projects(b=2, c=0).job("a/first").after(0)
    )
    return lab.job("b/big", 2).after(0).job("c/small").after(DAY).after(10)


def two_sweeps():
    return Lab().pool(gpus=2).projects(a=2).jobs("a", 2, owner="ann").jobs("a", 2, first=3, owner="bo")


def held_room():
    lab = Lab().pool(gpus=2).projects(a=1, b=2, c=0).job("a/long").after(100).job("b/big", 2).after(100)
    return lab.job("c/saves", checkpointEvery="30m")


def pipeline():
    return Lab().pool(gpus=4).projects(a=4).job("a/prep").job("a/train", after="prep")


def nightly_job():
    return Lab().pool().projects(a=1).job("a/nightly", cron="0 2 * * *")


def closed_window():
    lab = Lab().pool(rollout={"window": {"cron": "0 22 * * 6", "duration": "6h"}}).after(60)
    return lab.put("NodePool", "gpu", maintenance={"id": "driver", "run": ["upgrade"]})


def reserved_node():
    lab = Lab().pool().projects(a=0, b=1)
    lab.now = 366 * DAY
    return lab.put("Reservation", "paper", project="a", gpus=1, start="1971-01-01", end="1971-02-01")


def firm_borrower():
    return reserved_node().job("b/firm", preemptible=False)


def lent_reservation():
    return reserved_node().job("b/first").after(HOUR).job("a/run")


def covered_borrower():
    lab = reserved_node().job("a/run").after(HOUR).pool("other").job("a/more").after(HOUR)
    return lab.put("NodePool", "gpu", labels={"tier": "fast"}).job("b/owed", constraints=["tier=fast"])


def cover_nothing(patch):
    patch.setattr(displacement.Claimant, "_is_covered", lambda *_: False)


def defer_nothing(patch):
    patch.setattr(deferrals, "follow_schedule", lambda *_: None)
    patch.setattr(deferrals, "_is_met", lambda *_: True)


def ignore_windows(patch):
    patch.setattr(windows.Windows, "closed_until", lambda *_: 0.0)


def lend_to_any_job(patch):
    patch.setattr(reservations.Reservations, "closed_to", lambda *_: {})


def give_no_reserved_turn(patch):
    patch.setattr(reserved_turns.ReservedTurns, "take_all", lambda _: False)


@pytest.mark.parametrize(
    ("cluster", "fault", "rule"),
    [
        (two_claimants, spare_nobody, "wasted stop"),
        (old_borrowers, have_no_patience, "work lost"),
        (old_borrowers, lose_any_work, "work lost"),
        (drifted_standings, tolerate_no_drift, "unfair"),
        (borrowed_cpu, double_each_share_of_cpu, "unfair"),
        (modest_claimant, displace_nobody, "quota"),
        (local_checkpoint, ignore_checkpoints, "work at risk"),
        (local_checkpoint, leave_checkpoints_behind, "checkpoint"),
        (month_of_borrowing, ignore_past_use, "unfair"),
        (oversubscribed_department, ignore_departments_quotas, "limit"),
        (just_started, let_nothing_settle, "unfair"),
        (held_room, forget_loans, "hold"),
        (two_sweeps, ignore_owners, "turns"),
        (pipeline, defer_nothing, "after"),
        (nightly_job, defer_nothing, "cron"),
        (closed_window, ignore_windows, "window"),
        (firm_borrower, lend_to_any_job, "lent"),
        (covered_borrower, cover_nothing, "unfair"),
        (lent_reservation, give_no_reserved_turn, "reserved"),
    ],
)
def test_the_checker_notices_what_random_clusters_seldom_show(cluster, fault, rule, monkeypatch):
    lab = cluster()
    lab.plan()
    fault(monkeypatch)
    assert rule in {each.rule for each in lab.checked_forecast()[2]}


def test_the_checker_imports_nothing_of_the_product():
    paths = list(Path(checker.__file__).parent.glob("checker*.py"))
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    assert not [line for line in imports if "reconciler" in line]
