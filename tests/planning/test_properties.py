"""What holds on every random cluster. PLANNER_SEEDS chooses more seeds, or others."""

import copy
import random

import msgspec
import pytest
from msgspec.structs import replace

from reconciler.model.plan import Stop
from reconciler.model.records import Records
from reconciler.planning.forecast import forecast, run_to_rest
from reconciler.planning.options import Options
from reconciler.planning.predict import end_attempt, predict
from reconciler.planning.step import advance, step
from reconciler.planning.world import World
from reconciler.scheduling.claimant import Claimant
from reconciler.scheduling.prospects import Prospects
from tests.support.clusters_random import BusyLab, RandomLab, seeds

CONTENTION = {"gangs", "priorities", "weights", "departments", "limits", "cpu", "constraints"}


@pytest.mark.parametrize("seed", seeds(120))
def test_every_plan_passes_the_checker(seed):
    lab = RandomLab(seed)
    for _ in lab.rounds(7):
        lab.apply()


@pytest.mark.parametrize("seed", seeds(60))
def test_crowded_clusters_come_to_rest_and_stay_there(seed):
    """A cycle would show as a job that is displaced twice with no news in between."""
    lab = RandomLab(seed, CONTENTION)
    for _ in lab.rounds(8):
        stopped = [a.job for a in lab.apply().actions if isinstance(a, Stop) and a.claimant]
        assert len(stopped) == len(set(stopped))


def play(lab, seed):
    """Every event, as the lab's jobs arrive in bursts, time out or end, and are slow to stop."""
    chance, log = random.Random(seed), []
    waiting = chance.sample(list(lab.desired.jobs.values()), len(lab.desired.jobs))
    world, burst = World(replace(lab.desired, jobs={}), lab.observed, lab.now), len(waiting) // 4
    run_to_rest(world, Options())
    for tick in range(16):
        world.advance_to(world.now + chance.choice((1, 20, 60, 200)))
        arrivals = [waiting.pop() for _ in range(min(chance.choice((1, 2, burst)), len(waiting)))]
        world.change_jobs(arrivals, (), f"commit {tick}")
        for job_id, record in sorted(world.records.jobs.items()):
            if record.attempt and chance.random() < (0.5 if record.attempt.stop else 0.04):
                end_attempt(world, job_id, interrupted=bool(record.attempt.stop))
        while events := advance(world, Options())[0]:
            log += events
            if chance.random() < 0.3:
                break
            predict(world, events)
    return log


@pytest.mark.parametrize("seed", seeds(16))
def test_passing_over_hopeless_turns_changes_no_plan(seed, monkeypatch):
    lab = BusyLab(seed)
    quick = play(lab, seed)
    monkeypatch.setattr(Prospects, "hopeless", lambda *_: lambda *_: False)
    monkeypatch.setattr(Prospects, "might_backfill", lambda *_: True)
    monkeypatch.setattr(Claimant, "might_get_under_limits", lambda *_: True)
    assert quick == play(lab, seed)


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
        world = World(lab.desired, lab.observed, lab.now)
        predict(world)
        events = True
        while events:
            fresh = step(lab.desired, world.observed(), lab.now, Options())
            events, actions = advance(world, Options())
            assert (events, actions) == (fresh.events, fresh.actions)
            predict(world, events)
        lab.observed = world.observed()


@pytest.mark.parametrize("seed", seeds(30))
def test_prompt_nodes_do_what_the_forecast_said(seed):
    lab = RandomLab(seed)
    for _ in lab.rounds(5):
        plan = forecast(lab.desired, lab.observed, lab.now).plan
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
                    records.counters, *map(shuffled, (records.jobs, records.nodes, records.last_starts))
                ),
            ),
            lab.now,
        )
        untouched = copy.deepcopy(observed)
        plan, world = forecast(desired, observed, lab.now)
        assert observed == untouched
        assert msgspec.json.encode(plan) == msgspec.json.encode(other.plan)
        assert world.records == other.world.records
        lab.observed = world.observed()
