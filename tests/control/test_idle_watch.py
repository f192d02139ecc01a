"""From samples to marks, on a clock of the test's own."""

import msgspec
import pytest
from msgspec.structs import replace

from reconciler.control.applying.idle_watch import IdleWatch
from reconciler.model import events as e
from reconciler.model.records import Counters
from reconciler.model.samples import GpuSample, NodeSample, ReplicaSample
from tests.support.clusters import HOUR, Lab

EVERY = 20


class Watched(Lab):
    """A gang of two replicas with two GPUs each, on nodes whose samples are out of step."""

    def __init__(self, timeout="10m", **told):
        super().__init__()
        self.pool(count=2, gpus=2).put("Project", "a", idleTimeout=timeout)
        self.job("a/gang", 2, replicas=2).job("a/cpu", 0).apply()
        self.tell("a/gang", **told)
        self.tell("a/cpu")
        self.wakes = 0
        self.restart()

    def restart(self):
        self.watch, self.samples = IdleWatch(), {}
        self.record()

    def record(self):
        marked = [job for job, each in self.records.jobs.items() if each.attempt.idle_for]
        while events := self.watch.events(self.desired, self.observed, marked, lambda: self.samples):
            self.commit(events)

    def play(self, seconds, first=(0, 0), second=(0, 0)):
        """None: that node sends nothing."""
        attempt = self.records.jobs["a/gang"].attempt
        for _ in range(seconds // EVERY):
            for rank, use in enumerate((first, second)):
                self.now += EVERY / 2
                if use is not None:
                    replica = ReplicaSample(attempt.serial, rank, tuple(map(GpuSample, use)))
                    self.samples[attempt.placements[rank].node] = NodeSample(self.now, EVERY, (), (replica,))
                if self.watch.poll(self.samples, self.now):
                    self.wakes += 1
                    self.record()
        return self

    @property
    def is_marked(self):
        return bool(self.records.jobs["a/gang"].attempt.idle_for)

    def marks(self):
        return [each for each in self.log if isinstance(each, e.JobEvent)]


def test_it_is_marked_after_the_timeout_and_any_use_starts_the_count_afresh():
    lab = Watched()
    assert not lab.play(580).is_marked
    assert lab.wakes == 0
    assert lab.play(40).is_marked
    assert not lab.play(20, second=(0, 0.001)).is_marked
    assert not lab.play(580).is_marked
    assert lab.play(40).is_marked
    marked = e.MarkedIdle("a/gang", 600)
    assert lab.marks() == [marked, e.IdleMarkLifted("a/gang", "busy"), marked]


@pytest.mark.parametrize("unknown", [None, (), (0,), (0, None)])
def test_unknown_use_never_counts_and_lifts_a_mark(unknown):
    lab = Watched()
    assert not lab.play(1200, second=unknown).is_marked
    assert not lab.play(560).play(40, second=unknown).play(20).is_marked
    assert lab.play(60).is_marked
    assert not lab.play(40, second=unknown).is_marked
    assert lab.play(20).is_marked
    assert lab.marks()[1:] == [e.IdleMarkLifted("a/gang", "unknown"), e.MarkedIdle("a/gang", 600, again=True)]
    assert not lab.play(100, second=unknown).play(560).is_marked


def test_a_job_that_is_still_starting_is_not_idle():
    assert not Watched(starting=True).play(1200).is_marked


def test_a_job_on_mig_is_not_idle_whatever_is_measured():
    lab = Watched()
    job = lab.records.jobs["a/gang"]
    request = replace(job.attempt.request, mig_profile="1g.10gb")
    lab.records.jobs["a/gang"] = replace(job, attempt=replace(job.attempt, request=request))
    lab.restart()
    assert not lab.play(1200).is_marked


def test_a_step_lifts_a_mark_whose_samples_are_old_without_being_told():
    lab = Watched().play(640)
    lab.now += 31
    lab.record()
    assert lab.marks() == [e.MarkedIdle("a/gang", 600), e.IdleMarkLifted("a/gang", "unknown")]


def test_a_longer_timeout_lifts_the_mark_and_keeps_the_count():
    lab = Watched().play(640).put("Project", "a", idleTimeout="15m")
    lab.record()
    assert lab.marks()[-1] == e.IdleMarkLifted("a/gang", "timeout")
    assert lab.play(300).is_marked


@pytest.mark.parametrize(
    ("outage", "busy", "is_kept"), [(60, 0, True), (HOUR, 0, False), (60, 20, False), (-HOUR, 0, False)]
)
def test_a_restart_keeps_the_count_unless_it_is_long_or_the_job_was_busy(outage, busy, is_kept):
    lab = Watched("3h").play(2 * HOUR + 60)
    assert lab.wakes == 12
    assert lab.log[-1].counts and not e.LoggedEvent.of(1, 0, lab.log[-1]).event.counts
    lab.play(busy, first=(1, 0))
    counters = lab.records.counters
    assert msgspec.json.decode(msgspec.json.encode(counters), type=Counters) == counters
    lab.now += outage
    lab.restart()
    assert not lab.play(HOUR - 60).is_marked
    assert lab.play(120).is_marked == is_kept
