import csv
import io
import random
import re
from collections import Counter
from math import inf

import pytest
from msgspec.structs import astuple, replace

from reconciler.calendars import CALENDAR
from reconciler.model.events import LoggedEvent, Started, StopOrdered
from reconciler.model.jobs import Request, Terms
from reconciler.model.records import Placement
from reconciler.planning.jobs.lifecycle import record_endings
from reconciler.planning.world import World
from reconciler.render.usage import usage_csv, usage_text
from reconciler.reports.timeline import Timeline
from reconciler.reports.usage import levels, usage
from reconciler.server.dashboard.charts import averages
from tests.support.clusters import Lab
from tests.support.dashboard import usage_tables

HOUR = 3600


class Timed(Lab):
    """Its clock is in hours, and a job that is told to stop goes on until `exit`."""

    def __init__(self):
        super().__init__()
        self.now, self.timeline = 0.0, Timeline()

    def at(self, hour):
        self.now = float(hour * HOUR)
        return self

    def act(self):
        while True:
            for name in self.records.nodes:
                self.answer(name)
            if not (events := self.step().events):
                return
            first = len(self.log) - len(events) + 1
            self.timeline.feed(LoggedEvent(at, self.now, each) for at, each in enumerate(events, first))

    def usage(self, since=-inf, until=None):
        world = World(self.desired, self.observed, self.now, CALENDAR)
        record_endings(world)
        return usage(self.timeline, since * HOUR, self.now if until is None else until * HOUR, world.events)


def hours(found):
    return {
        (each.project, each.group): pytest.approx(
            (each.within_quota, each.over_quota, each.quota_hours), abs=1e-6
        )
        for each in found.projects
    }


def waits(found):
    return {each.project: (each.waits, each.still_waiting, each.total / HOUR) for each in found.waits}


@pytest.fixture
def dispute():
    lab = Timed()
    lab.pool("whole", gpus=2).pool("parts", gpuPolicy="share").put("GpuPolicy", "share", schedule="share")
    lab.projects(a=1, b=1).jobs("a", 2).job("a/quarter", 0, {"gpuMemory": "25%"}).act()
    lab.at(2).job("b/b1").act()
    (lab.victim,) = lab.stopping()
    lab.at(3).exit(lab.victim, 0, interrupted=True)
    lab.act()
    lab.at(5).projects(a=2, b=0.5).job("b/b1", preemptible=True).put("Project", "b", minRuntime="1d").act()
    lab.at(6).exit("b/b1")  # nobody notices
    return lab.at(10)


def test_a_dispute_worked_out_by_hand(dispute):
    found = dispute.usage()
    # a holds 2.25 GPUs until its displaced job exits at 3, then 1.25. Its quota is 1 until 5, then 2.
    # b holds 1 from 3 to 6. Its quota is 1 until 5, then 0.5.
    assert hours(found) == {
        ("a", "default"): (5 * 1 + 5 * 1.25, 3 * 1.25 + 2 * 0.25, 5 * 1 + 5 * 2),
        ("b", "default"): (2 * 1 + 0.5, 0.5, 5 * 1 + 5 * 0.5),
    }
    assert [(each.gpu_hours, each.peak_gpus) for each in found.projects] == [(15.5, 2.25), (3, 1)]
    assert waits(found) == {"a": (4, 1, 7), "b": (1, 0, 1)}
    assert list(map(astuple, found.displacements)) == [
        (2 * HOUR, dispute.victim, "b/b1", "reclaim", "default", 1, 2)
    ]
    assert [astuple(each) for each in found.quota_changes] == [
        (5 * HOUR, "a", "default", 1, 2),
        (5 * HOUR, "b", "default", 1, 0.5),
    ]
    dispute.act()
    assert dispute.usage().projects == found.projects


@pytest.mark.parametrize(("saved", "lost"), [(True, 2 * 0.25), (False, 2 * 3.25)])
def test_a_job_that_resumes_loses_only_what_ran_since_its_last_checkpoint(saved, lost):
    terms, timeline = Terms(Request(2), checkpoint_every=HOUR / 2), Timeline()
    started = Started("a/j", 1, terms, (Placement("n", (0, 1)),), 30, "default", 2)
    stopped = StopOrdered("a/j", "reclaim", "b/j", terms.checkpoint_every if saved else None)
    timeline.feed([LoggedEvent(1, 100, started), LoggedEvent(2, 100 + 3.25 * HOUR, stopped)])
    assert [each.gpu_hours for each in usage(timeline, 0, 4 * HOUR).displacements] == [lost]


def test_the_period_clips_at_both_ends(dispute):
    found = dispute.usage(2.5, 4)
    assert hours(found) == {("a", "default"): (1.5, 0.5 * 1.25 + 0.25, 1.5), ("b", "default"): (1, 0, 1.5)}
    assert waits(found) == {"a": (1, 1, 1), "b": (1, 0, 0.5)}
    assert (found.displacements, found.quota_changes) == ((), ())
    assert dispute.usage(10).projects == ()


def test_the_page_shows_busy_hours_beside_booked_ones_and_never_unknown_as_idle(dispute):
    found = dispute.usage()
    assert "Busy" not in usage_tables(found)
    first, second = (replace(each, gpu_hours=10) for each in found.projects)
    first = replace(first, measured_hours=8, busy_hours=6, simulated_hours=1)
    page = usage_tables(replace(found, projects=(first, second)))
    rows = [re.findall(r'<td class="figure">([^<\s]+)', row)[:4] for row in page.split("<tr>")[2:4]]
    assert rows == [["10", "6*", "2*", "2"], ["10", "-", "-", "10"]]


def test_the_page_lists_the_quota_changes(dispute):
    page = usage_tables(dispute.usage()).partition("Quota changes")[2]
    rows = re.findall(r'"name">(\w+)<td class="figure">([\d.]+)<td class="figure">([\d.]+)', page)
    assert rows == [("b", "1", "0.5"), ("a", "1", "2")]


def test_a_chart_averages_each_part_of_the_period(dispute):
    found = levels(dispute.timeline, 0, 10 * HOUR)["a", "default"]
    used, quota = averages(found, 0, 10 * HOUR, 5)
    assert used == pytest.approx([2.25, 1.75, 1.25, 1.25, 1.25])
    assert quota == pytest.approx([1, 1, 1.5, 2, 2])


def test_it_is_printed_as_tables_and_as_csv_with_no_formula(dispute):
    found = dispute.usage()
    lines = [line.split() for line in usage_text(found)]
    assert ["a", "default", "15.5", "11.25", "4.25", "15", "2.25"] in lines
    assert ["b", "a", "reclaim", "1", "2"] in lines
    assert usage_csv(found, "projects").splitlines()[:2] == [
        "project,group,parent,gpuHours,withinQuota,overQuota,quotaHours,peakGpus,measuredHours,busyHours,simulatedHours",
        "a,default,,15.5,11.25,4.25,15,2.25,0,,0",
    ]
    assert usage_csv(found, "quota-changes").splitlines()[1] == "1970-01-01T05:00:00Z,a,default,1,2"
    for name in ("=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", 'x",=1'):
        text = usage_csv(replace(found, waits=(replace(found.waits[0], project=name),)), "waits")
        _, row = csv.reader(io.StringIO(text))
        assert len(row) == 6 and row[0][0] in "'x"


def test_a_log_that_has_lost_its_beginning_says_so(dispute):
    assert dispute.usage().warnings == ()
    rest = Timeline()
    rest.feed([LoggedEvent(at, 0, each) for at, each in enumerate(dispute.log, 1)][-4:])
    assert "no longer kept" in usage(rest, 0, HOUR).warnings[0]


def test_a_suspended_or_removed_job_is_not_waiting():
    lab = Timed()
    lab.pool().projects(a=1).job("a/first").job("a/later", suspend=True).job("a/never").act()
    lab.at(1).delete("Job", "a/never")
    lab.act()
    lab.at(4).job("a/later").act()
    lab.at(6).job("a/later", suspend=True).act()
    assert waits(lab.at(9).usage()) == {"a": (3, 0, 1 + 2)}


def test_a_running_job_follows_its_pool_and_its_project_when_they_move():
    lab = Timed()
    lab.pool(gpus=2).projects(a=1, old=None, new=None).put("Project", "a", parent="old").jobs("a", 2).act()
    lab.at(1).put("Project", "a", parent="new").act()
    lab.at(3).put("NodePool", "gpu", quotaGroup="fast").act()
    assert hours(lab.at(7).usage()) == {
        ("a", "default"): (3, 3, 7),
        ("a", "fast"): (0, 8, 0),
        ("old", "default"): (1, 1, 1),
        ("new", "default"): (2, 2, 6),
        ("new", "fast"): (0, 8, 0),
    }
    assert lab.usage().warnings == (
        "a joined new in this period, and only its use since then counts for new",
    )


def test_a_new_department_is_the_sum_of_its_projects_for_the_whole_period():
    lab = Timed()
    lab.pool(gpus=4).projects(a=1, b=2).jobs("a", 2).jobs("b", 1).act()
    lab.at(3).projects(lab=None).put("Project", "a", parent="lab").put("Project", "b", parent="lab").act()
    lab.at(4).projects(school=None).put("Project", "lab", parent="school").act()
    found = lab.at(5).usage()
    assert {each.project: (each.gpu_hours, each.quota_hours) for each in found.projects} == {
        "school": (15, 15),
        "lab": (15, 15),
        "a": (10, 5),
        "b": (5, 10),
    }
    assert not found.warnings


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_a_count_of_the_processes_every_hour(seed):
    chance, lab = random.Random(seed), Timed()
    lab.pool("whole", 2, gpus=2).pool("parts", gpuPolicy="share").put("GpuPolicy", "share", schedule="share")
    quotas, sizes = {"a": 2, "b": 1, "c": 1}, {}
    lab.projects(**quotas)
    counted, queued, displaced = {(name, "default"): [0, 0, 0] for name in quotas}, Counter(), Counter()
    for hour in range(60):
        lab.at(hour)
        for job in lab.stopping():
            lab.exit(job, None, interrupted=True)
        if chance.random() < 0.25 and lab.running():
            lab.exit(chance.choice(list(lab.running())), chance.choice((0, 1)))
        if chance.random() < 0.15:
            quotas[chance.choice("abc")] = chance.choice((0, 0.5, 1, 3))
            lab.projects(**quotas)
        if chance.random() < 0.6:
            job = f"{chance.choice('abc')}/j{hour}"
            sizes[job] = size = chance.choice((0.25, 0.5, 1, 1, 2))
            asked = {"gpuMemory": f"{size:.0%}"} if size < 1 else {"gpus": size}
            lab.job(job, 0, asked, priority=chance.randrange(2))
        lab.act()
        if 10 <= hour < 55:
            records = lab.records.jobs
            for name, quota in quotas.items():
                used = sum(sizes[job] for job, each in records.items() if each.attempt and job[0] == name)
                for at, amount in enumerate((min(used, quota), max(used - quota, 0), quota)):
                    counted[name, "default"][at] += amount
            queued.update(job[0] for job, each in records.items() if not (each.attempt or each.outcome))
            displaced.update(lab.stopping())
    found = lab.usage(10, 55)
    assert hours(found) == {key: tuple(each) for key, each in counted.items() if any(each)}
    assert +Counter({each.project: each.total / HOUR for each in found.waits}) == queued
    assert Counter(each.job for each in found.displacements if each.at < 55 * HOUR) == displaced
    assert displaced and found.quota_changes
