"""Within a project and a priority owners take turns, `maxPriority` caps priority, and listings name the owner."""

import json
import re

import msgspec
import pytest
from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.control.inspecting import reads
from reconciler.model import events as e
from reconciler.model.desired import Revision
from reconciler.model.review import Review
from reconciler.planning import queries
from reconciler.planning.apply_event import record
from reconciler.planning.jobs import requests
from reconciler.planning.world import World
from reconciler.render.plan_json import plan_json
from reconciler.render.plan_markdown import plan_markdown
from reconciler.render.plan_text import plan_text
from reconciler.render.usage import usage_csv, usage_text
from reconciler.render.views import jobs_text
from reconciler.render.workload import workload_line
from reconciler.reports.history import history
from reconciler.reports.plan_warnings import unplaceable_jobs
from reconciler.reports.timeline import Timeline
from reconciler.reports.usage import usage
from reconciler.server.dashboard import listings
from reconciler.server.dashboard.rendering import render
from tests.support.clusters import DAY, HOUR, Lab, starts, stops
from tests.support.dashboard import READER, text_of, usage_tables, view_of
from tests.support.workloads import by_job, line, play


class Team(Lab):
    """The project `a`, whose members submit jobs as `run` does."""

    def __init__(self, gpus=1, **pool):
        super().__init__()
        self.logged = []
        self.pool(gpus=gpus, **pool).projects(a=gpus).settle()

    def run(self, owner, count=1, first=1, **spec):
        """a/ann1, a/ann2…"""
        names = [f"a/{owner}{number}" for number in range(first, first + count)]
        for name in names:
            self.job(name, **spec)
        jobs = [replace(self.desired.jobs[name], owner=owner) for name in names]
        self.delete("Job", *names)
        return self.commit(e.Received(job.id, owner, job) for job in jobs)

    def ask(self, request, job_id, **options):
        return self.commit(request(self.records.submissions[job_id].job, self.records, "root", **options))

    def commit(self, events):
        records = self.records.copy()
        for event in (events := list(events)):
            record(records, event, self.now)
        self.observed = replace(self.observed, records=records)
        self._note(events)
        return self

    def step(self, **options):
        taken = super().step(**options)
        self._note(taken.events)
        return taken

    def _note(self, events):
        for event in events:
            self.logged.append(e.LoggedEvent.of(len(self.logged) + 1, self.now, event))

    def turns(self, count):
        """Ends the oldest running job so many times. Whose jobs start, by initial."""
        started = []
        for _ in range(count):
            self.now += 10
            self.exit(min(self.running(), key=lambda job: self.records.jobs[job].attempt.serial))
            plan = self.apply()
            assert not stops(plan)
            started += starts(plan)
        return "".join(job_id[2] for job_id in started)


def test_owners_share_free_gpus_evenly():
    lab = Team(6).run("ann", 9).run("bo", 9).run("cy", 9)
    assert starts(lab.plan()) == ["a/ann1", "a/bo1", "a/cy1", "a/ann2", "a/bo2", "a/cy2"]


def test_a_late_teammate_gets_each_gpu_that_comes_free_until_they_are_level_and_displaces_nothing():
    lab = Team(4).run("ann", 30).after(HOUR).run("bo", 9)
    assert not lab.apply().actions
    assert lab.turns(8) == "bbaabbaa"


def test_long_jobs_do_not_crowd_out_a_teammates_short_ones():
    lab = Team(4).run("ann", 9).run("bo", 9).after(10)
    for number in range(1, 8):
        lab.exit(f"a/bo{number}")
        assert starts(lab.apply()) == [f"a/bo{number + 2}"]


def test_on_one_gpu_they_go_round_and_the_repo_is_one_owner():
    lab = Team().job("a/repo", matrix={"N": list(range(9))}).after(10).run("ann", 9).after(10).run("bo", 9)
    lab.apply()
    assert lab.turns(9) == "abrabrabr"


def test_jobs_with_no_gpu_take_turns_by_their_number():
    lab, cpu = Team(machine={"cpu": 4}), {"gpus": 0, "resources": {"cpu": 1}}
    lab.run("ann", 30, **cpu).after(10).run("bo", 9, **cpu).apply()
    assert lab.turns(8) == "bbaabbaa"


def test_an_owners_gpus_do_not_count_against_its_jobs_with_none():
    lab, cpu = Team(machine={"cpu": 1}), {"gpus": 0, "resources": {"cpu": 1}}
    lab.run("bo").run("ann", 9, **cpu).after(10).run("bo", first=2, **cpu).apply()
    lab.exit("a/ann1")
    assert starts(lab.apply()) == ["a/bo2"]


def test_use_in_another_quota_group_does_not_count():
    lab = Team(labels={"zone": "x"}).pool("other", gpus=4, quotaGroup="other", labels={"zone": "y"})
    lab.run("bo", 4, constraints="zone=y").run("ann", 9, constraints="zone=x").after(10)
    lab.run("bo", first=5, constraints="zone=x").apply()
    lab.exit("a/ann1")
    assert starts(lab.apply()) == ["a/bo5"]


def test_priority_comes_before_turns():
    lab = Team().run("ann", 3, priority=1).run("bo", 2).after(10)
    assert lab.turns(4) == "aabb"


def test_room_is_held_for_a_large_job_against_a_teammates_older_sweep():
    lab = Team(4).run("ann", 30).after(10).run("bo", gpus=4).after(10)
    assert lab.turns(5) == "baaaa"


def test_the_holds_of_a_sweep_of_large_jobs_do_not_keep_out_a_teammate():
    lab = Team(6).projects(a=12).run("ann", 9, gpus=4).after(10)
    assert lab.records.jobs["a/ann2"].hold
    assert starts(lab.run("ann", first=10).run("bo").apply()) == ["a/bo1"]


def test_explain_and_the_dashboard_put_ahead_only_the_jobs_whose_turn_comes_first():
    lab = Team(2).run("ann", 30).after(10).run("bo", 4).after(10)
    assert lab.explain("a/bo1").ahead == ()
    assert lab.explain("a/bo4").ahead == ("a/bo1", "a/bo2", "a/ann3", "a/bo3", "a/ann4")
    places = queries.places_in_turn(World(lab.desired, lab.observed, lab.now, CALENDAR))
    assert sorted(places, key=places.get)[:4] == ["a/bo1", "a/bo2", "a/ann3", "a/bo3"]


# maxPriority


def errors(lab):
    return [(each.code, each.message) for each in lab.load().diagnostics if each.severity == "error"]


def test_a_priority_above_the_cap_is_an_error_that_names_who_set_it():
    lab = Lab().pool().put("Project", "x", maxPriority=2).put("Project", "a", parent="x", maxPriority=5)
    assert not errors(lab.job("a/j", priority=2))
    lab.job("a/j", priority=3).job("a/k", priority=3)
    assert errors(lab) == [("max-priority", "priority 3 is above the maxPriority of 'x', 2")] * 2
    lab.delete("Job", "a/k")
    assert errors(lab.put("Project", "a", maxPriority=0))[0][1].endswith("of 'a', 0")
    assert lab.load().diagnostics[0].line == 2 * len(lab.documents) - 1


def test_a_cap_below_the_default_priority_is_refused():
    assert [code for code, _ in errors(Lab().put("Project", "a", maxPriority=-1))] == ["bad-value"]


def test_lowering_the_cap_stops_nothing_and_older_jobs_count_as_at_it():
    lab = Team().run("ann", priority=9).after(HOUR).run("bo", priority=5).run("cy", priority=7).after(HOUR)
    shares_before = lab.records.counters.shares
    assert not lab.put("Project", "a", maxPriority=5).apply().actions
    assert lab.records.counters.shares == shares_before
    assert lab.turns(2) == "bc"


def test_explain_advises_no_priority_above_the_cap():
    lab = Team().job("a/running", priority=1).after(HOUR).job("a/waiting").after(HOUR)
    assert lab.explain("a/waiting").suggestions == ("set `priority: 2`, which displaces a/running",)
    assert lab.put("Project", "a", maxPriority=1).after(HOUR).explain("a/waiting").suggestions == ()


def test_explain_tries_its_advice_on_a_submitted_job_and_puts_it_as_a_new_run():
    lab = Team().run("ann").after(HOUR).run("bo").after(HOUR)
    assert lab.explain("a/bo1").suggestions == (
        "cancel it, and in a new `run` set `priority: 1`, which displaces a/ann1",
    )


def test_a_plan_warns_of_a_submitted_job_that_fits_nowhere():
    lab = Team().run("ann", gpus=2)
    plan = lab.apply()
    (warning,) = unplaceable_jobs(plan, World(lab.desired, lab.observed, lab.now, CALENDAR), ())
    assert warning.startswith("a/ann1 would wait for ever")


# Listings


def test_a_plan_names_everyone_whose_job_it_stops_or_keeps_waiting():
    lab = Team(64).run("ann", 63).run("bo").after(HOUR).run("cy").job("a/urgent", 64, priority=1)
    review = Review(lab.plan(), Revision("", ""), "", "live")
    text, markdown = "\n".join(plan_text(review)), plan_markdown(review)
    assert "a/ann1 (ann)" in text and "by owner: ann 63, bo 1" in text
    assert "by owner: `ann` (63), `bo` (1)." in markdown and "| `a/cy1` | `cy` |" in markdown
    data = json.loads(msgspec.json.encode(plan_json(review)))
    assert {each["owner"] for each in data["actions"] if each["type"] == "stop"} == {"ann", "bo"}
    assert {each["owner"] for each in data["pending"]} == {"ann", "bo", "cy"}


def test_the_listings_show_owners_cancelled_jobs_and_the_queue_in_the_order_of_turns():
    lab = Team().run("ann", 4).after(10).run("bo").ask(requests.cancel, "a/ann4").after(10)
    cached = view_of(lab)
    page = text_of(render("jobs.html", section="", status=None, **listings.jobs(cached, READER)))
    rows = re.findall(r'<tr id="job-a/(\w+)">.*?<td class="owner">(\w+).*?"badge (\w+)', page, re.DOTALL)
    assert rows == [
        ("bo1", "bo", "pending"),
        ("ann2", "ann", "pending"),
        ("ann3", "ann", "pending"),
        ("ann1", "ann", "running"),
        ("ann4", "ann", "cancelled"),
    ]
    lines = [each.split()[:3] for each in jobs_text(cached.read(reads.jobs))]
    assert ["a/ann4", "ann", "cancelled"] in lines


def test_deleting_a_project_shows_whose_jobs_stop():
    lab = Team().run("ann").after(HOUR)
    lab.delete("Project", "a")
    assert [(each.job, each.owner) for each in lab.plan().actions] == [("a/ann1", "ann")]


@pytest.fixture
def last_month():
    """ann2 is cancelled after an hour and retried, and bo1 is cancelled as it waits. Then they expire."""
    lab = Team(3).job("a/repo").run("ann", 2)
    for then in (
        lambda: lab.run("bo", gpus=3),
        lambda: lab.ask(requests.cancel, "a/bo1").ask(requests.cancel, "a/ann2"),
        lambda: lab.ask(requests.retry, "a/ann2", failed_only=False),
        lambda: [lab.exit(job) for job in lab.running()],
    ):
        lab.settle()
        then()
        lab.settle()
        lab.now += HOUR
    lab.now += 30 * DAY
    lab.settle()
    assert not lab.records.submissions
    return lab


def test_usage_is_broken_down_by_owner_after_the_jobs_have_expired(last_month):
    (timeline := Timeline()).feed(last_month.logged)
    found = usage(timeline, 0, last_month.now)
    assert usage_csv(found, "owners").splitlines() == [
        "project,owner,group,gpuHours,peakGpus,measuredHours,busyHours,simulatedHours",
        "a,ann,default,5,2,0,,0",
        "a,,default,3,1,0,,0",
    ]
    assert (found.waits[0].total, found.waits[0].still_waiting) == (HOUR, 0)
    assert ["a", "ann", "default", "5", "2"] in [each.split() for each in usage_text(found)]
    page = usage_tables(found)
    assert re.search(r'by owner.*"name">ann\s*<td class="figure">5<', page, re.DOTALL)


def test_history_has_expired_cancelled_and_retried_jobs_and_simulate_keeps_their_owners(last_month):
    found = history(last_month.logged, last_month.desired)
    assert {
        each.job.name: (each.job.owner, each.at / HOUR, each.duration / HOUR) for each in found.arrivals
    } == {
        "ann1": ("ann", 0, 3),
        "ann2": ("ann", 0, 1),
        "ann2.2": ("ann", 2, 1),
        "repo": ("", 0, 3),
    }
    assert found.withdrawn == 1
    assert by_job(play(last_month, *map(workload_line, found.arrivals)), "owner")["a/ann2.2"] == "ann"


def test_in_a_simulation_owners_take_turns_under_the_cap_and_nothing_expires():
    def owned(job_id, owner, **spec):
        return json.dumps(json.loads(line(job_id, 0, 5 * DAY, **spec)) | {"owner": owner})

    lab = Lab().pool().put("Project", "a", maxPriority=0)
    played = play(lab, owned("a/a1", "ann"), owned("a/a2", "ann", priority=9), owned("a/b1", "bo"))
    assert by_job(played, "start") == {"a/a1": 0, "a/b1": 5 * DAY, "a/a2": 10 * DAY}
