"""What the lists of events and the pages of jobs say, on a planner test's cluster."""

import html
import re

import pytest
from msgspec.structs import replace

from reconciler.control.inspecting import reads
from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.model import events as e
from reconciler.model.people import Caller
from reconciler.planning.jobs import requests
from reconciler.render.explanations import explanation_text
from reconciler.render.text import indented
from reconciler.render.views import jobs_text
from reconciler.server.dashboard import events, job_page, listings, node_pages
from reconciler.server.dashboard.events_page import events_page
from reconciler.server.dashboard.rendering import render
from reconciler.server.event_totals import EventTotals
from reconciler.server.view_cache import CachedView
from tests.support.clusters import Lab
from tests.support.dashboard import READER, ReadOnlyBackend, text_of


class LoggingLab(Lab):
    """It keeps a log with times, in which each step takes a second."""

    def __init__(self):
        super().__init__()
        self.entries = []

    def step(self, **options):
        taken = super().step(**options)
        new = enumerate(self.log[len(self.entries) :], len(self.entries) + 1)
        self.entries += [e.LoggedEvent(serial, self.now, event) for serial, event in new]
        self.now += 1
        return taken

    def view(self):
        self.settle()
        return CachedView(ClusterView(None, backend=LoggingBackend(self)), EventTotals())


class LoggingBackend(ReadOnlyBackend):
    def events(self, job="", node="", after=0, limit=None, before=0):
        found = [
            each
            for each in self.lab.entries[after : before - 1 if before else None]
            if job in ("", getattr(each.event, "job", "")) and node in ("", getattr(each.event, "node", ""))
        ]
        return found[-limit:] if limit else found


def page(template, values):
    return text_of(render(template, section="", status=None, **values))


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def lines(happenings):
    return [(" ".join(each.subjects), each.message) for each in happenings]


def test_a_displacement_is_one_line_with_its_cause():
    lab = LoggingLab().pool(gpus=3).projects(a=0, b=3).jobs("a", 3)
    lab.settle()
    cached = lab.jobs("b", 3).view()
    recent = events.recent(cached, 7)
    assert [each.type for each in recent] == ["start"] * 3 + ["displace"] * 3 + ["revision"]
    assert {each.claimant for each in recent[3:6]} == {"b/b1", "b/b2", "b/b3"}
    stopped = [each.message for each in cached.read(reads.events) if each.type == "stopped"]
    assert len(stopped) == 3 and all(
        each.startswith("attempt 1 stopped: displaced by b/b") for each in stopped
    )

    lab.job("b/urgent", 3, priority=1).job("a/a1", suspend=True)
    shown = lines(events_page(lab.view(), kind="displaced", project="b")["events"])
    assert sorted(shown) == [
        (f"b/b{n}", "displaced by b/urgent, which has a higher priority") for n in (1, 2, 3)
    ]


def test_the_same_news_of_many_nodes_or_jobs_is_one_line():
    cached = LoggingLab().pool(count=120).projects(a=0).jobs("a", 200).view()
    shown = words(page("events.html", events_page(cached)))
    assert "120 nodes: relabelled, in the pool gpu" in shown and "120 jobs of a: started" in shown
    assert 3 <= len(events.recent(cached, 10)) <= 5
    assert lines(events_page(cached, name="gpu-7")["events"]) == [("gpu-7", "relabelled, in the pool gpu")]


@pytest.mark.parametrize(("kind", "most_read"), [("", 16_000), ("all", 16_000), ("failed", 40)])
def test_older_pages_have_every_line_once(monkeypatch, kind, most_read):
    lab = LoggingLab().pool().projects(a=0)
    for number in range(30):
        lab.job(f"a/j{number}").settle()
        lab.exit(f"a/j{number}", number % 2)
        lab.settle()
    cached = lab.view()
    monkeypatch.setattr("reconciler.server.dashboard.events_page._LINES_A_PAGE", 10**6)
    whole = events_page(cached, kind)["events"]
    monkeypatch.setattr("reconciler.server.dashboard.events_page._LINES_A_PAGE", 7)
    monkeypatch.setattr(events, "_FIRST_READ", 10)
    monkeypatch.setattr(events, "_MOST_READ", most_read)
    pages = [events_page(cached, kind)]
    while pages[-1]["older"]:
        pages.append(events_page(cached, kind, before=pages[-1]["older"]))
    assert len(pages) > 2 and [line for each in pages for line in each["events"]] == whole


def test_an_ended_job_keeps_its_start_and_names_the_replica_that_failed():
    lab = LoggingLab().pool(count=3).projects(a=0).job("a/gang", replicas=3)
    lab.settle()
    attempt = lab.records.jobs["a/gang"].attempt
    lab.now = attempt.started_at + 7200
    lab.exit("a/gang", 137, rank=2)
    cached = lab.view()
    [view], node = cached.read(reads.jobs), attempt.placements[2].node
    assert (view.started_at, round(view.duration / 60), view.failed_replica) == (attempt.started_at, 120, 2)
    explained = "\n".join(explanation_text(cached.read(reads.explain, "a/gang")))
    for said in (f"exit code 137 from replica 2 on {node}", "ran for 2h", "logs a/gang --replica 2"):
        assert said in explained
    assert re.search(r"RAN FOR.*\n.* 2h ", "\n".join(jobs_text([view])))
    assert [job_page.job(cached, READER, "a", "gang", replica=each)["replica"] for each in (-1, 0)] == [2, 0]

    lab.commit(requests.retry(lab.desired.jobs["a/gang"], lab.records, "ana", failed_only=False))
    values = job_page.job(lab.view(), READER, "a", "gang", attempt=1)
    assert values["replica"] == 2
    assert "failed after 2h: exit code 137 in replica 2" in words(page("job.html", values))


def test_an_ipv6_address_is_shown_in_brackets():
    lab = LoggingLab().pool().projects(a=0).job("a/web", ports=["http"])
    lab.settle()
    lab.report("gpu-0", address="2001:db8::1")
    lab.tell("a/web", ports={"http": 80})
    assert "http at [2001:db8::1]:80" in words(page("jobs.html", listings.jobs(lab.view(), READER)))


def test_a_member_sees_their_own_jobs_first_and_buttons_only_for_those_they_control():
    lab = LoggingLab().pool(gpus=4).projects(a=0).put("Project", "b", members=["ana", "bo"])
    cached = lab.job("a/x").job("b/bos", owner="bo").job("b/repo").job("b/zs", owner="ana").view()
    ana = Caller("ana", "user")

    def listed(caller, **query):
        return [each.job for each in listings.jobs(cached, caller, **query)["rows"]]

    def with_buttons(caller):
        return [each for each in listed(READER) if job_page.job(cached, caller, *each.split("/"))["actions"]]

    assert listed(ana) == ["b/zs", "b/bos", "b/repo", "a/x"] and listed(ana, owner="bo") == ["b/bos"]
    assert (with_buttons(ana), with_buttons(Caller("ana", "read"))) == (["b/repo", "b/zs"], [])
    assert with_buttons(Caller("root", "admin")) == listed(READER)


def test_parents_and_children_are_links():
    lab = LoggingLab().pool().projects(a=0).job("a/prepare")
    lab.job("a/sweep", matrix={"SEED": [1, 2]}, after=["prepare"]).job("a/report", after=["sweep"])
    cached = lab.view()
    member = page("job.html", job_page.job(cached, READER, "a", "sweep-seed-1"))
    assert re.search('id="parents"><div><a href="/jobs/a/prepare"', member)
    assert re.search('id="children"><div><a href="/jobs/a/report"', member)
    assert 'Runs before <a href="/jobs?name=a%2Fsweep"' in page("jobs.html", listings.jobs(cached, READER))


def test_a_hooks_output_is_shown_as_a_terminal_leaves_it():
    output = "\x1b]0;title\x07\x1b[?25l1%\r\x1b[2K99%\nold\n\x1b[A\x1b[1;31mbad\x1b(B\x1b[m\x1b[1;2;3A end\n"
    assert list(indented(output)) == ["    | 99%", "    | bad end"]
    values = node_pages.node(LoggingLab().pool().projects(a=0).view(), "gpu-0")
    values["why"] = replace(values["why"], hook_output=output)
    assert ">99%\nbad end</pre>" in page("node.html", values)
