"""What holds on every random cluster. PLANNER_SEEDS chooses more seeds, or others."""

import copy
import gc
import random
from math import inf

import msgspec
import pytest
from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.model.jobs import project_of
from reconciler.model.plan import Stop
from reconciler.model.records import TABLES, Records
from reconciler.planning.options import StepOptions
from reconciler.planning.predict import end_attempt, predict
from reconciler.planning.step import advance, step
from reconciler.planning.world import World
from reconciler.repo.load import gc_paused
from reconciler.reports.forecast import forecast, run_to_rest
from reconciler.scheduling import capacity, failed_jobs, openings, turn_filter
from reconciler.scheduling.capacity import CapacityIndex
from reconciler.scheduling.cheap_victims import CheapVictims
from reconciler.scheduling.packing import Packer
from tests.support.clusters import DAY
from tests.support.clusters_random import CONTENTION, BusyLab, BusyTimedLab, RandomLab, TimedLab, seeds


def on_labs(usual_seeds):
    """Runs a test on each kind of lab, with so many seeds."""
    cases = [(lab, seed) for lab, count in usual_seeds.items() for seed in seeds(count)]
    return pytest.mark.parametrize(("make_lab", "seed"), cases)


@on_labs({RandomLab: 120, TimedLab: 24})
def test_every_plan_passes_the_checker(make_lab, seed):
    lab = make_lab(seed)
    for _ in lab.rounds(7):
        lab.apply()


@on_labs({BusyLab: 8, BusyTimedLab: 2})
def test_every_plan_for_a_long_queue_passes_the_checker(make_lab, seed):
    lab = make_lab(seed)
    for _ in lab.rounds(5):
        lab.apply()


@on_labs({RandomLab: 60, TimedLab: 8})
def test_crowded_clusters_come_to_rest_and_stay_there(make_lab, seed):
    """A cycle would show as a job that is displaced twice with no news in between."""
    lab = make_lab(seed, CONTENTION)
    for _ in lab.rounds(8):
        stopped = [a.job for a in lab.apply().actions if isinstance(a, Stop) and a.claimant]
        assert len(stopped) == len(set(stopped))


def play(lab, seed, advance=advance):
    """Every event, as the lab's jobs arrive in bursts, time out or end, and are slow to stop."""
    chance, idleness, log = random.Random(seed), random.Random(seed), []
    waiting = chance.sample(list(lab.desired.jobs.values()), len(lab.desired.jobs))
    world, burst = World(replace(lab.desired, jobs={}), lab.observed, lab.now, CALENDAR), len(waiting) // 4
    run_to_rest(world, StepOptions())
    for tick in range(16):
        world.advance_to(world.now + chance.choice((1, 20, 60, 200, 200, DAY if tick % 4 == 3 else 1)))
        arrivals = [waiting.pop() for _ in range(min(chance.choice((1, 2, burst)), len(waiting)))]
        world.change_jobs(arrivals, (), f"commit {tick}")
        for job_id, record in sorted(world.records.jobs.items()):
            if record.attempt and chance.random() < (0.5 if record.attempt.stop else 0.04):
                end_attempt(world, job_id, interrupted=bool(record.attempt.stop))
        for event in list(lab.idle_news(world.records, idleness)):
            world.emit(event)
        while events := advance(world, StepOptions())[0]:
            log += events
            if chance.random() < 0.3:
                break
            predict(world, events)
    return log


def give_every_turn(patch):
    def next_account(self, done, has_started):
        return next((each for each in self._state.ranking().projects() if each not in done), None)

    def turns(self, account, classes, first):
        return ((at, turn_filter.ANYWHERE) for at in range(first, len(classes)))

    patch.setattr(turn_filter.TurnFilter, "next_account", next_account)
    patch.setattr(turn_filter.TurnFilter, "turns", turns)


@pytest.mark.parametrize("seed", seeds(6))
def test_the_quick_checks_of_room_and_of_cost_change_no_decision(seed, monkeypatch):
    lab = BusyLab(seed)
    no_request_is_common = property(lambda _: (), lambda *_: None)
    monkeypatch.setattr(Packer, "common", no_request_is_common, raising=False)
    quick = play(lab, seed)
    monkeypatch.setattr(capacity, "FEW_CLASSES", seed % 3 - 1)
    monkeypatch.setattr(capacity, "_EMPTY_CLASSES_KEPT", 0)
    monkeypatch.setattr(capacity, "_MOST_SCORES_CACHED", 5)
    assert quick == play(lab, seed)
    monkeypatch.setattr(capacity, "FEW_CLASSES", -1)
    monkeypatch.setattr(CapacityIndex, "fits", lambda index, request, mask: bool(index.best(request, mask)))
    monkeypatch.setattr(CapacityIndex, "_least_gpus", lambda *_: 0)
    monkeypatch.setattr(CheapVictims, "too_dear_to_clear", lambda *_: 0)
    assert quick == play(lab, seed)


def test_displacing_leaves_nothing_for_the_cycle_collector():
    """`plan` turns the collector off, and in a long simulation collecting cycles costs a tenth of the time."""
    lab, displaced = BusyLab(1), 0
    for _ in lab.rounds(3):
        world = World(lab.desired, lab.observed, lab.now, CALENDAR)
        with gc_paused():
            gc.collect()
            actions = run_to_rest(world, StepOptions())
            assert gc.collect() == 0
        displaced += sum(isinstance(each, Stop) and bool(each.claimant) for each in actions)
        lab.apply()
        del world
    assert displaced


# In 300 a start takes a waiting job beyond quota, and in 721 a service starts on a held node.
@pytest.mark.parametrize("seed", sorted({*seeds(16), 300, 721}))
def test_the_turn_filter_changes_no_decision(seed, monkeypatch):
    lab = BusyLab(seed)
    filtered = play(lab, seed)
    monkeypatch.setattr(openings, "FEW", seed % 3)
    monkeypatch.setattr(failed_jobs, "LONG_SCAN", 0)
    with_few = play(lab, seed)
    give_every_turn(monkeypatch)
    unfiltered = play(lab, seed)
    assert filtered == unfiltered
    assert with_few == unfiltered


@pytest.mark.parametrize("seed", seeds(60))
def test_time_alone_comes_to_rest_and_no_two_projects_displace_each_other_in_turn(seed):
    lab = RandomLab(seed, CONTENTION)  # no timeouts and no restarts, which would be news
    for _ in lab.rounds(4):
        lab.apply()
    lab.now = max(lab.now, *(each.not_before or 0 for each in lab.records.jobs.values()))
    lab.now = max(
        lab.now, 0, *(each.probation.until or 0 for each in lab.records.jobs.values() if each.probation)
    )
    lab.apply()
    epoch, end, taken = lab.records.counters.epoch, lab.now + 42 * DAY, {}
    while (wake_at := lab.settle().wake_at) <= end:
        assert wake_at > lab.now
        lab.now = wake_at
        for stop in lab.apply().actions:
            if isinstance(stop, Stop):
                taken.setdefault((project_of(stop.claimant), project_of(stop.job)), []).append(lab.now)
    assert (wake_at, lab.records.counters.epoch) == (inf, epoch)
    for (ours, theirs), times in taken.items():
        assert ours == theirs or not any(times[0] < at < times[-1] for at in taken.get((theirs, ours), ()))
    lab.now = end
    assert not lab.plan().actions


@pytest.mark.parametrize("seed", seeds(30))
def test_nothing_is_due_before_the_time_to_wake(seed):
    lab = RandomLab(seed)
    for _ in lab.rounds(5):
        wake_at = lab.settle().wake_at
        assert wake_at > lab.now
        lab.now = min(wake_at - 0.001, lab.now + 5000)
        assert not lab.step().actions


@pytest.mark.parametrize("seed", seeds(40))
def test_a_kept_world_steps_like_a_new_one(seed):
    lab = RandomLab(seed)
    for _ in lab.rounds(6):
        world = World(lab.desired, lab.observed, lab.now, CALENDAR)
        predict(world)
        events = True
        while events:
            fresh = step(lab.desired, world.observed(), lab.now, CALENDAR, StepOptions())
            events, actions = advance(world, StepOptions())
            assert (events, actions) == (fresh.events, fresh.actions)
            predict(world, events)
        lab.observed = world.observed()


@on_labs({BusyLab: 10, BusyTimedLab: 2})
def test_a_world_that_is_kept_for_days_steps_like_a_new_one(make_lab, seed):
    def advance_both(world, options):
        desired = replace(world.desired, jobs=dict(world.jobs), content_hash=world.content_hash)
        fresh = step(desired, world.observed(), world.now, CALENDAR, options)
        events, actions = advance(world, options)
        assert (events, actions) == (fresh.events, fresh.actions)
        return events, actions

    play(make_lab(seed), seed, advance_both)


@pytest.mark.parametrize("seed", seeds(30))
def test_prompt_nodes_do_what_the_forecast_said(seed):
    lab = RandomLab(seed)
    for _ in lab.rounds(5):
        plan = forecast(lab.desired, lab.observed, lab.now, CALENDAR).plan
        assert tuple(lab.settle().actions) == plan.actions


@pytest.mark.parametrize("seed", seeds(40))
def test_late_and_reordered_answers_book_nothing_twice_and_end_at_rest(seed):
    """`Lab.step` checks each start against the processes that still exist."""
    lab, chance = RandomLab(seed), random.Random(seed)
    for _ in lab.rounds(5):
        for _ in range(chance.randrange(8)):
            lab.step(retry_up_to=chance.choice((0, lab.records.counters.serial)))
            lab.now += chance.choice((0, 1, 20))
            for job_id in lab.stopping():
                if chance.random() < 0.5:
                    lab.exit(job_id, chance.choice((0, 143)), chance.choice((None, 0, 1)), interrupted=True)
            for name in lab.records.nodes:
                if chance.random() < 0.6:
                    failing = chance.choice([None] * 6 + ["reset", "setup", "verify"])
                    lab.answer(name, failing, hooks=chance.random() < 0.6)
    for name in lab.observed.nodes:
        lab.report(name, ready=True)
    lab.settle()
    lab.settle(retry_up_to=lab.records.counters.serial)
    assert not lab.plan().actions
    assert not any(job.claim for job in lab.records.jobs.values())


@pytest.mark.parametrize("seed", seeds(25))
def test_the_order_of_the_input_means_nothing(seed):
    lab, chance = RandomLab(seed), random.Random(seed)

    def shuffled(mapping):
        return dict(chance.sample(list(mapping.items()), len(mapping)))

    for _ in lab.rounds(5):
        desired, observed, records = lab.desired, lab.observed, lab.records
        fields = ("policies", "pools", "nodes", "projects", "jobs", "machines")
        other = forecast(
            replace(desired, **{name: shuffled(getattr(desired, name)) for name in fields}),
            replace(
                observed,
                nodes=shuffled(observed.nodes),
                records=Records(
                    records.counters, **{each: shuffled(getattr(records, each)) for each in TABLES}
                ),
            ),
            lab.now,
            CALENDAR,
        )
        untouched = copy.deepcopy(observed)
        plan, world = forecast(desired, observed, lab.now, CALENDAR)
        assert observed == untouched
        assert msgspec.json.encode(plan) == msgspec.json.encode(other.plan)
        assert world.records == other.world.records
        lab.observed = world.observed()
