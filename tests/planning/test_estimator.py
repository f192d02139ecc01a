"""Start estimates. The lab's clock begins on a Thursday, at 00:16:40 UTC."""

import random
from math import inf

import msgspec
import pytest

from reconciler.calendars import CALENDAR
from reconciler.control.inspecting.snapshots import parse_snapshot, snapshot_of
from reconciler.model.plan import StartEstimate
from reconciler.planning.options import StepOptions
from reconciler.planning.step import advance
from reconciler.planning.world import World
from reconciler.reports.estimates import estimator
from reconciler.reports.estimates.estimator import Effort, Estimator
from reconciler.reports.estimates.run_times import RunTimes
from reconciler.reports.forecast import forecast
from tests.support.clusters import DAY, HOUR, Lab

BEGINS, GRACE = 1000, 30
NEVER = (None, None, None)


def estimates(lab, observed=None, **options):
    plan, world = forecast(lab.desired, observed or lab.observed, lab.now, CALENDAR)
    return Estimator(world, **options).starts([each.job for each in plan.pending])


def waits(lab, **options):
    """By job, the three times from now."""
    return {
        job_id: tuple(at if at is None else round(at - lab.now) for at in msgspec.structs.astuple(estimate))
        for job_id, estimate in estimates(lab, **options).items()
    }


def busy(gpus=1, **first):
    """a/first takes one GPU."""
    lab = Lab().pool(gpus=gpus).projects(a=gpus).job("a/first", **first)
    lab.settle()
    return lab


def with_history(lab, stem, *lengths):
    for number, seconds in enumerate(lengths):
        lab.job(f"{stem}{number}").settle()
        lab.now += seconds
        lab.exit(f"{stem}{number}")
    lab.settle()
    return lab


def test_timeouts_alone():
    lab = busy(timeout="2h").after(HOUR).jobs("a", 3, timeout="3h")
    lab.put("Job", "a/a2", timeout=None)
    assert waits(lab) == {
        "a/a1": (0, HOUR, HOUR + GRACE),
        "a/a2": (0, 4 * HOUR, 4 * HOUR + 2 * GRACE),
        "a/a3": (0, None, None),
    }


def test_latest_allows_for_retries_and_for_a_job_that_is_stopping():
    lab = busy(timeout="1h", restart="on-failure", maxRetries=2, gracePeriod="10m").job("a/next")
    lab.report("gpu-0", keeps_time=True)
    assert waits(lab)["a/next"] == (0, HOUR, 3 * (HOUR + 600))
    lab.delete("Job", "a/first")
    world = World(lab.desired, lab.observed, lab.now, CALENDAR)
    advance(world, StepOptions())
    assert Estimator(world).starts(["a/next"]) == {"a/next": StartEstimate(BEGINS, BEGINS, BEGINS + 600)}


def test_history_alone_goes_by_like_jobs_and_outlives_their_files():
    lab = with_history(Lab().pool().projects(a=1), "a/eval", 60, 60, 60)
    with_history(lab, "a/train", HOUR, 2 * HOUR, 2 * HOUR, 2 * HOUR, 9 * HOUR)
    lab.delete("Job", *(f"a/train{number}" for number in range(5)))
    lab.job("a/train9").after(600).job("a/eval9").job("a/last")
    found = waits(lab)
    assert found["a/eval9"][1:] == (2 * HOUR - 600, None)
    assert found["a/last"][1:] == (2 * HOUR - 540, None)
    assert HOUR - 600 <= found["a/eval9"][0] <= 2 * HOUR - 600
    lab.now += 3 * HOUR - 600
    assert waits(lab)["a/eval9"] == (6 * HOUR, 6 * HOUR, None)
    assert waits(lab.put("Job", "a/train9", timeout="4h"))["a/eval9"] == (HOUR, HOUR, HOUR + GRACE)


def test_jobs_that_still_run_count_as_lasting_at_least_so_long():
    lab = with_history(Lab().pool(gpus=8).projects(a=8), "a/a10", 60).jobs("a", 7).after(HOUR)
    run_times, job = RunTimes(lab.records, lab.now), lab.desired.jobs["a/a1"]
    assert run_times.remaining(job, 0, 0.1) == 60
    assert run_times.remaining(job, 0, 0.5) > HOUR


def test_with_nothing_to_go_on_only_the_earliest_is_given():
    assert waits(busy().job("a/next")) == {"a/next": (0, None, None)}
    others = with_history(Lab().pool().projects(a=1, b=0), "b/first", 60)
    assert waits(others.job("a/first").job("a/next")) == {"a/next": (0, None, None)}


def test_a_job_that_never_starts_has_no_times():
    lab = busy(timeout="1h").job("a/huge", gpus=2).job("a/child", after=["huge"])
    assert waits(lab) == {"a/huge": NEVER, "a/child": NEVER}
    assert waits(busy(restart="always").job("a/next")) == {"a/next": NEVER}


def test_a_chain_and_a_failed_parent():
    lab = (
        busy(4, timeout="1h").job("a/second", after=["first"], timeout="2h").job("a/third", after=["second"])
    )
    lab.job("a/tidy", after=[{"job": "second", "when": "ended"}])
    found = waits(lab)
    assert found["a/second"] == (0, HOUR, HOUR + GRACE)
    assert found["a/third"] == found["a/tidy"] == (0, 3 * HOUR, 3 * HOUR + 2 * GRACE)
    lab.exit("a/first", 1)
    assert set(waits(lab).values()) == {NEVER}
    assert waits(lab, size=10**6)["a/second"] == NEVER


def test_a_job_with_cron_starts_at_its_time_or_when_there_is_room():
    due = 2 * HOUR - BEGINS
    assert waits(busy(2).job("a/nightly", cron="0 2 * * *")) == {"a/nightly": (due, due, due)}
    lab = busy(timeout="5h").job("a/nightly", cron="0 2 * * *")
    assert waits(lab) == {"a/nightly": (due, 5 * HOUR, 5 * HOUR + GRACE)}


def test_a_job_that_needs_a_transition_starts_in_the_window():
    lab = Lab().pool(rollout={"window": {"cron": "0 22 * * 6", "duration": "6h"}}).projects(a=1)
    lab.settle()
    lab.put("GpuPolicy", "shared", schedule="share").put("NodePool", "gpu", gpuPolicy="shared")
    opens = 2 * DAY + 22 * HOUR - BEGINS
    assert waits(lab.job("a/half", resources={"gpuMemory": "50%"})) == {"a/half": (opens, opens, opens)}


@pytest.mark.parametrize(("timeout", "after_the_window"), [(None, None), ("7d", 7 * DAY)])
def test_a_job_that_has_outlasted_its_like_is_not_taken_to_be_short_once_it_restarts(
    timeout, after_the_window
):
    lab = Lab().pool(rollout={"window": {"cron": "0 22 * * 6", "duration": "6h"}}).projects(a=1)
    with_history(lab, "a/try", 60).job("a/long", timeout=timeout).settle()
    lab.after(HOUR).job("a/next").put("NodePool", "gpu", maintenance={"id": "driver", "run": ["upgrade"]})
    opens = 2 * DAY + 22 * HOUR
    assert estimates(lab)["a/next"].likely == (after_the_window and opens + after_the_window)


def test_a_reservation_starts_its_projects_job():
    lab = busy().projects(b=0).job("b/paper")
    lab.now = 365 * DAY
    lab.put("Reservation", "deadline", project="b", gpus=1, start="1971-01-02", end="1971-01-03")
    assert waits(lab)["b/paper"] == (0, DAY, DAY + GRACE)


def test_patience_bounds_the_wait_beyond_quota():
    lab = Lab().pool(gpus=2).projects(a=0, b=0).jobs("a", 2).after(5 * HOUR).job("b/late")
    assert waits(lab) == {"b/late": (0, DAY, DAY + GRACE)}


@pytest.mark.parametrize(
    "recurring", [{"cron": "* * * * *", "timeout": "10s"}, {"restart": "always", "timeout": "2m"}]
)
def test_recurring_jobs_neither_hide_a_distant_start_nor_play_for_ever(recurring):
    lab = busy(3, timeout="7d").job("a/tick", **recurring).job("a/service", restart="always").after(0)
    lab.job("a/child", after=["first"]).job("a/whole", gpus=3)
    steps = []
    found = waits(lab, pause=lambda: steps.append(1))
    assert found["a/child"][1:] == (7 * DAY, 7 * DAY + GRACE)
    assert found["a/whole"] == NEVER
    assert len(steps) < 1000


def test_a_deep_queue_is_rough_but_follows_pools_and_limits(monkeypatch):
    lab = Lab().pool("big", count=2, gpus=4, labels={"kind": "big"}).pool("small", labels={"kind": "small"})
    lab.projects(a=6, b=2, c=1).jobs("a", 90, timeout="1h", constraints=["kind=big"])
    lab.jobs("b", 20, timeout="2h", constraints=["kind=big"]).jobs(
        "c", 30, timeout="1h", constraints=["kind=small"]
    )
    lab.pool("spare", gpus=8, labels={"kind": "spare"})
    lab.job("c/sweep", timeout="1h", constraints=["kind=spare"], matrix={"n": list(range(20))}, maxParallel=2)
    full = waits(lab, is_asked=True)
    assert full["c/c30"][1] == 29 * HOUR
    monkeypatch.setattr(estimator, "LISTING", Effort(0, 1000, 90))
    rough = waits(lab)
    assert rough != full
    for job_id, (_, likely, latest) in full.items():
        assert abs(rough[job_id][1] - likely) <= 2 * HOUR and rough[job_id][2] >= latest, job_id
    monkeypatch.setattr(estimator, "LISTING", Effort(0, 100, 90))
    assert set(waits(lab).values()) == {(0, None, None)}


def test_a_deep_queue_gets_the_gpus_of_other_kinds_of_job(monkeypatch):
    lab = Lab().pool("x", gpus=4, labels={"kind": "x"}).pool("y", gpus=4).projects(a=8)
    lab.jobs("a", 8, timeout="1h").after(0).jobs("a", 8, first=9, timeout="1h", constraints=["kind=x"])
    lab.job("a/hourly", cron="0 * * * *")
    monkeypatch.setattr(estimator, "LISTING", Effort(0, 1000, 3))
    likely = {job_id: each[1] for job_id, each in waits(lab).items()}
    assert likely == {f"a/a{n}": HOUR if n < 13 else 2 * HOUR for n in range(9, 17)} | {"a/hourly": 2 * HOUR}


def test_children_beyond_the_playback_follow_their_parents(monkeypatch):
    lab = busy(2, timeout="1h").job("a/sweep", after=["first"], timeout="2h", matrix={"n": [1, 2, 3]})
    lab.job("a/report", after=["sweep"])
    monkeypatch.setattr(estimator, "LISTING", Effort(0, 1000, 3))
    assert sorted(each[1] for each in waits(lab).values()) == [HOUR, HOUR, 3 * HOUR, 5 * HOUR]


def random_lab(seed):
    chance = random.Random(seed)
    lab = Lab().pool(count=chance.randint(1, 3), gpus=4).projects(a=chance.randint(0, 3), b=1, c=0)
    with_history(lab, "a/j10", *(chance.randint(60, 9000) for _ in range(chance.choice((0, 3)))))
    lab.fair_share(patience="3h")
    names = []
    for number in range(14):
        project = chance.choice("abc")
        parents = [name for name in names if name[0] == project and chance.random() < 0.1]
        lab.job(
            name := f"{project}/j{number}",
            gpus=chance.choice((1, 1, 2, 4)),
            timeout=f"{chance.randint(10, 300)}m",
            gracePeriod=chance.choice(("30s", "5m")),
            priority=chance.choice((0, 0, 1)),
            after=[{"job": each[2:], "when": "ended"} for each in parents],
            **chance.choice(({}, {}, {}, {"restart": "on-failure", "maxRetries": 1})),
        )
        names.append(name)
        if number == 6:
            lab.after(chance.randint(0, 500))
    lab.apply()
    return lab


def real_starts(lab, wanted):
    """Every job runs until it is stopped, and then uses its grace period. Each step is taken from scratch."""
    starts = {}
    while True:
        while (taken := lab.step()).events:
            starts = dict.fromkeys(lab.running(), lab.now) | starts
        if wanted <= starts.keys():
            return starts
        attempts = {job_id: lab.records.jobs[job_id].attempt for job_id in lab.stopping()}
        exits = {job_id: each.stopped_at + each.grace_period for job_id, each in attempts.items()}
        lab.now = min([taken.wake_at, *exits.values()])
        assert lab.now < inf
        for job_id in (job_id for job_id, at in exits.items() if at == lab.now):
            lab.exit(job_id, None, interrupted=True)


@pytest.mark.parametrize("seed", [*range(5), 71, 100])
def test_random_clusters(seed):
    lab = random_lab(seed)
    plan, world = forecast(lab.desired, lab.observed, lab.now, CALENDAR)
    before = msgspec.json.encode(world.observed())
    found = Estimator(world).starts([each.job for each in plan.pending])
    assert found and all(lab.now <= each.earliest <= each.likely <= each.latest for each in found.values())

    assert msgspec.json.encode(world.observed()) == before
    assert advance(world, StepOptions()) == ([], [])
    snapshot = parse_snapshot(msgspec.json.encode(snapshot_of(lab.observed)), "snapshot")
    assert estimates(lab, snapshot) == found

    starts = real_starts(lab, found.keys())
    assert {job_id for job_id, each in found.items() if starts[job_id] > each.latest} == set()
