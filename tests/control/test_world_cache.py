"""A world that is kept between steps decides exactly as one that is built afresh."""

from contextlib import suppress
from functools import partial
from operator import itemgetter

import pytest
from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.control.applying import world_cache
from reconciler.control.applying.world_cache import WorldCache
from reconciler.model.approval import Approval
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Received, SessionOpened
from reconciler.model.node_reports import ReplicaStatus
from reconciler.model.wanted_jobs import wanted_jobs
from reconciler.planning.apply_event import record
from reconciler.planning.jobs import requests
from reconciler.planning.nodes.cordons import set_cordon
from reconciler.planning.options import StepOptions
from reconciler.planning.step import advance, waits
from reconciler.planning.world import World
from reconciler.reports.forecast import pending
from reconciler.reports.views import count_states
from tests.support.clusters_random import RandomLab, seeds


class ServedLab(RandomLab):
    """News comes a piece at a time, as it does to a server."""

    def __init__(self, seed):
        super().__init__(seed)
        self.cache, self.world, self.kept, self.approval = WorldCache(), None, 0, None

    def step_both_ways(self):
        desired, observed, options = self.desired, self.observed, StepOptions(0, self.approval, back_off=True)
        world, fresh = (
            self.cache.check_out(desired, observed, options),
            World(desired, observed, self.now, CALENDAR),
        )
        self.kept, self.world = self.kept + (world is self.world), world
        events, actions = advance(world, options)
        assert (events, actions) == advance(fresh, options)
        assert waits(world) == waits(fresh)
        if not events:
            assert world.next_wake() <= fresh.next_wake()
            assert list(pending(world)) == list(pending(fresh))
        if self.chance.random() > 0.03:  # or else the commit fails
            self.observed = replace(observed, records=fresh.records)
            self.cache.check_in(world)
            assert self.cache.counts() == itemgetter("running", "stopping", "pending")(count_states(fresh))

    def let_agents_act(self):
        self.run_checks()
        for name, report in self.observed.nodes.items():
            if not report.ready or self.chance.random() < 0.2:
                continue
            known = {(each.serial, each.rank): each for each in report.replicas}
            replicas = [
                known.get((job.attempt.serial, rank)) or ReplicaStatus(job.attempt.serial, rank, "running")
                for job in self.records.jobs.values()
                for rank, placement in enumerate(job.attempt.placements if job.attempt else ())
                if placement.node == name
            ]
            self.report(name, replicas=tuple(map(self._fate, replicas)))
            if name in self.records.nodes:
                self.answer(name, self.chance.choice([None] * 5 + ["setup"]))

    def _fate(self, status):
        if status.state != "running":
            return status
        stopped = any(self.records.jobs[each].attempt.serial == status.serial for each in self.stopping())
        if stopped and self.chance.random() < 0.6:
            return replace(status, state="exited", exit_code=143, interrupted=True, ended_at=self.now)
        if self.chance.random() < 0.08:
            return replace(status, state="exited", exit_code=self.chance.choice((0, 0, 1)), ended_at=self.now)
        return status

    def let_time_pass(self):
        self.now += self.chance.choice((1, 1, 11, 70, 400))

    def toggle_silence(self):
        name, report = self.chance.choice(list(self.observed.nodes.items()))
        self.report(name, ready=not report.ready, silent_since=self.now if report.ready else None)

    def toggle_cordon(self):
        name, records = self.chance.choice(list(self.observed.nodes)), self.records.copy()
        for event in set_cordon(self.observed, name, name not in records.counters.operator_cordons):
            record(records, event, self.now)
        self.observed = replace(self.observed, records=records)

    def ask(self):
        """Somebody runs, cancels or retries a job."""
        jobs, chance = wanted_jobs(self.desired, self.records), self.chance
        if not jobs:
            return
        job, serial = jobs[chance.choice(sorted(jobs))], self.records.counters.serial
        new = replace(job, name=f"run{serial}", uid=f"u{serial}", owner="ana", suspend=False, matrix="")
        new = replace(new, max_parallel=None)
        asked = [
            [Received(new.id, "ana", new)],
            requests.cancel(job, self.records, "ana"),
            requests.retry(job, self.records, "ana", failed_only=False),
        ]
        with suppress(ReconcilerError):  # it has just replaced another
            events, records = list(chance.choice(asked)), self.records.copy()
            for event in events:
                record(records, event, self.now)
            self.observed = replace(self.observed, records=records)
            self.cache.take_in(events, self.now, serial)

    def toggle_pause(self):
        self.observed = replace(self.observed, paused="" if self.observed.paused else "agents reconnect")

    def toggle_approval(self):
        self.approval = None if self.approval else Approval(frozenset(), frozenset())

    def have_news(self):
        chance = self.chance
        if self.observed.paused and chance.random() < 0.5:
            self.toggle_pause()
        everyday = [self.let_agents_act] * 4 + [self.let_time_pass, self.ask] * 2
        everyday += [
            partial(self.commit_edits, [each]) for each in (self._add_jobs, self._edit_job, self._delete_job)
        ]
        rare = [self.edit, self.edit, self.happen]
        rare += [self.toggle_silence, self.toggle_cordon, self.toggle_pause, self.toggle_approval]
        for news in chance.choices(everyday * 5 + rare, k=chance.choice((0, 1, 1, 2))):
            news()


@pytest.mark.parametrize("seed", seeds(12))
def test_a_kept_world_takes_in_news_like_a_new_one(seed, monkeypatch):
    monkeypatch.setattr(world_cache, "_LONGEST_KEPT", 1e9)
    lab = ServedLab(seed)
    for _ in range(80):
        lab.step_both_ways()
        lab.have_news()
    assert lab.kept >= 10


def test_opening_a_shell_changes_no_decision_and_keeps_the_world():
    lab = ServedLab(0)
    lab.chance.random = lambda: 0.5  # no commit fails
    for _ in range(10):
        lab.step_both_ways()
    before, kept, records = lab.records, lab.kept, lab.records.copy()
    for job in (next(iter(records.jobs)), "gone/meanwhile"):
        record(records, SessionOpened(job, "alice"), lab.now)
    assert replace(records, counters=replace(records.counters, serial=before.counters.serial)) == before
    lab.observed = replace(lab.observed, records=records)
    lab.step_both_ways()
    assert (lab.kept, lab.world.records) == (kept + 1, records)
