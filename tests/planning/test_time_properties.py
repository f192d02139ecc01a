"""What else holds on random clusters with pipelines, schedules, windows and reservations. See `test_properties.py`."""

import random

import pytest

from reconciler.control.applying import world_cache
from reconciler.model import events as e
from reconciler.model.log_summary import LogSummary
from reconciler.model.plan import Stop
from reconciler.planning.jobs import requests
from reconciler.reports.timeline import Timeline
from tests.control.test_world_cache import ServedLab
from tests.planning.test_properties import give_every_turn, play
from tests.support.checker_time import is_open, next_time
from tests.support.clusters import DAY
from tests.support.clusters_random import CONTENTION, BusyTimedLab, TimedLab, WithTime, seeds


@pytest.mark.parametrize("seed", seeds(6))
def test_jobs_do_not_displace_each_other_in_turn_however_much_news_comes(seed):
    lab = TimedLab(seed, CONTENTION, cron=0, reservations=4)
    for _ in lab.rounds(4):
        lab.apply()
    taken = []
    for number in range(8):
        lab.now += 61
        lab.commit([e.RepoChanged(f"news {number}")])
        taken += [(each.claimant, each.job) for each in lab.settle().actions if isinstance(each, Stop)]
    assert len(taken) == len(set(taken))


@pytest.mark.parametrize("seed", seeds(5))
def test_the_turn_filter_changes_no_decision(seed, monkeypatch):
    lab = BusyTimedLab(seed)
    filtered = play(lab, seed)
    give_every_turn(monkeypatch)
    assert filtered == play(lab, seed)


class ServedTimedLab(WithTime, ServedLab):
    pass


@pytest.mark.parametrize("seed", seeds(3))
def test_a_kept_world_takes_in_news_like_a_new_one(seed, monkeypatch):
    monkeypatch.setattr(world_cache, "_LONGEST_KEPT", 1e9)
    lab = ServedTimedLab(seed, window=0.7)
    for number in range(80):
        if number % 30 == 10:
            lab.maintain()
        lab.step_both_ways()
        lab.have_news()
    assert lab.kept >= 10


@pytest.mark.parametrize("seed", seeds(6))
def test_nothing_is_due_before_the_time_to_wake(seed):
    lab = TimedLab(seed)
    for _ in lab.rounds(4):
        for _ in range(3):
            wake_at = lab.settle().wake_at
            assert wake_at > lab.now
            lab.now = min(wake_at - 0.001, lab.now + 3 * DAY)
            assert not lab.step().actions
            lab.now += 0.002


class Watched(TimedLab):
    """Keeps the log with its times, and follows the rules of time in it, without a look at the records."""

    def __init__(self, seed, **uses):
        self.logged = []
        self.outcomes, self.alive, self.begun = {}, set(), set()
        self.in_transition = set()
        super().__init__(seed, **uses)

    def step(self, **options):
        begun = {name for name, node in self.records.nodes.items() if node.phase != "steady"}
        taken = super().step(**options)
        assert not begun & {each.node for each in taken.waits if "its window" in each.reason}
        self._take_in()
        return taken

    def commit(self, events):
        super().commit(events)
        self._take_in()

    def _take_in(self):
        for event in self.log[len(self.logged) :]:
            self.logged.append(e.LoggedEvent(len(self.logged) + 1, self.now, event))
            if isinstance(event, e.JobEvent):
                self._follow_job(event, self.desired.jobs.get(event.job))
            elif isinstance(event, e.DrainBegan):
                self._follow_drain(event.node)
            elif isinstance(event, e.Uncordoned | e.Released | e.DrainCancelled):
                self.in_transition.discard(event.node)

    def _follow_job(self, event, job):
        name = event.job
        match event:
            case e.Started():
                assert name not in self.alive, "two runs overlap"
                self.alive.add(name)
                if name not in self.begun:
                    self._check_parents(job)
                self.begun.add(name)
            case e.Ended():
                self.alive.remove(name)
                if event.then == "finish":
                    self.outcomes.setdefault(name, "succeeded" if event.how == "succeeded" else "failed")
            case e.Cancelled():
                self.outcomes[name] = "cancelled"
            case e.Submitted() | e.Retried() | e.RunDue() | e.Forgotten():
                self.outcomes.pop(name, None)
                self.begun.discard(name)
            case e.Restored() | e.EditUndone():  # the log has these outcomes only by their run hashes
                self.outcomes[name] = "succeeded"
                self.begun.add(name)

    def _check_parents(self, child):
        for parent in child.after:
            for job in self.desired.jobs.values():
                if parent.job in (job.id, job.matrix):
                    outcome = self.outcomes.get(job.id)
                    assert job.id not in self.alive, f"{child.id} starts beside {job.id}"
                    assert outcome == "succeeded" or (outcome and parent.when == "ended"), (child.id, job.id)

    def _follow_drain(self, name):
        record, settings = self.records.nodes[name], self.desired.nodes.get(name)
        pool, is_drained = self.desired.pools.get(record.pool), settings and settings.state == "drained"
        if pool and pool.rollout.window and not is_drained and name not in self.in_transition:
            assert is_open(pool.rollout.window, self.desired.cluster.time_zone, self.now), name
        self.in_transition.add(name)


def history(seed):
    """Nodes answer late and out of order, and hooks fail."""
    lab, chance = Watched(seed, window=0.6), random.Random(seed)
    for _ in lab.rounds(6):
        for _ in range(chance.randrange(8)):
            lab.step(retry_up_to=chance.choice((0, lab.records.counters.serial)))
            lab.now += chance.choice((0, 1, 20, 200))
            for job_id in lab.stopping():
                if chance.random() < 0.5:
                    lab.exit(job_id, chance.choice((0, 143)), chance.choice((None, 0, 1)), interrupted=True)
            for name in lab.records.nodes:
                if chance.random() < 0.6:
                    lab.answer(name, chance.choice([None] * 6 + ["setup"]), hooks=chance.random() < 0.6)
    return lab


@pytest.mark.parametrize("seed", seeds(14))
def test_slow_nodes_break_no_order_and_the_log_tells_who_waits(seed):
    lab = history(seed)
    for name in lab.observed.nodes:
        lab.report(name, ready=True, foreign=())
    for job_id in lab.running():
        lab.exit(job_id)
    begun = {name for name, node in lab.records.nodes.items() if node.phase in ("resetting", "failed")}
    lab.settle()
    lab.settle(retry_up_to=lab.records.counters.serial)
    assert not lab.plan().actions
    assert not [name for name in begun if (node := lab.records.nodes.get(name)) and node.dirty is not None]
    assert not any(job.claim or (job.is_deferred and job.hold) for job in lab.records.jobs.values())
    check_waits_in_the_log(lab, 5 + seed % 20)


def under_way(events):
    timeline = Timeline()
    timeline.feed(events)
    return timeline


def check_waits_in_the_log(lab, interval):
    """A summary gives the same as the whole log, and that has the jobs waiting which ask for room."""
    log, summary = lab.logged, LogSummary()
    whole = under_way(log)
    for end in range(interval, len(log) + 1, interval):
        summary = summary.extended(log[end - interval : end])
        short = under_way(summary.window(log[end:]).events)
        assert short.queued.keys() == whole.queued.keys()
        waits = (
            sorted(
                each._replace(start=max(each.start, summary.latest))
                for each in waits
                if each.end > summary.latest
            )
            for waits in (short.waits, whole.waits)
        )
        assert next(waits) == next(waits)
    deferred = {job_id for job_id, record in lab.records.jobs.items() if record.is_deferred}
    assert not deferred & whole.queued.keys()
    asking = (each.job for each in lab.plan().pending if not lab.records.jobs[each.job].attempt)
    assert set(asking) - deferred <= whole.queued.keys()


@pytest.mark.parametrize("seed", seeds(5))
def test_a_loop_that_sleeps_until_it_is_woken_misses_no_run_and_begins_none_early(seed):
    lab, chance = Watched(seed, cron=0.6), random.Random(seed)
    for _ in lab.rounds(3):
        lab.settle()
    lab.settle()
    first, zone = len(lab.logged), lab.desired.cluster.time_zone
    scheduled = {each.id: each for each in lab.desired.jobs.values() if each.cron and not each.suspend}
    expected = {
        job_id: next_time(job.cron, zone, lab.now)
        for job_id, job in scheduled.items()
        if lab.records.jobs[job_id].next_run
    }
    for _ in range(25):
        lab.now = min(lab.settle().wake_at, lab.now + chance.choice((100, 1000, DAY)))
        for job_id in lab.running():
            if chance.random() < 0.3:
                lab.exit(job_id, chance.choice((0, 0, 1)))
    lab.settle()
    for at, event in ((each.at, each.event) for each in lab.logged[first:]):
        if isinstance(event, e.RunDue):
            assert at == expected.pop(event.job)
        elif isinstance(event, e.Started):
            assert event.job not in expected
        elif isinstance(event, e.Ended) and event.then == "finish" and event.job in scheduled:
            expected[event.job] = next_time(scheduled[event.job].cron, zone, event.at)
    assert all(at > lab.now for at in expected.values())


@pytest.mark.parametrize("seed", seeds(6))
def test_the_end_of_a_reservation_stops_nothing_by_itself(seed):
    lab = TimedLab(seed, CONTENTION, reservations=2)
    for _ in lab.rounds(4):
        lab.apply()
    for job_id, job in lab.desired.jobs.items():  # so nothing waits, or will
        if job_id not in lab.running():
            lab.commit(requests.cancel(job, lab.records, "ann"))
    lab.apply()
    running = lab.running()
    for end in sorted(each.end for each in lab.desired.reservations.values() if each.end > lab.now):
        lab.now = end
        assert not lab.apply().actions
    assert lab.running() == running
