"""Start estimates as the reads give them, and how a server shares them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from reconciler.control.inspecting import hiding, reads, waiting_news
from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.model import events as e
from reconciler.model.plan import StartEstimate
from reconciler.render.explanations import explanation_text
from reconciler.render.views import jobs_text
from reconciler.reports.estimates import estimator, words
from reconciler.server import shared_estimates
from reconciler.server.dashboard import job_page, listings
from reconciler.server.dashboard.rendering import render
from reconciler.server.event_totals import EventTotals
from reconciler.server.shared_estimates import EstimateWorker, SharedEstimates
from reconciler.server.view_cache import CachedView
from tests.support.cli import eventually
from tests.support.clusters import DAY, HOUR, Lab
from tests.support.dashboard import READER, ReadOnlyBackend, text_of, view_of


def read(lab, which, *arguments, estimates=None, **named):
    return ClusterView(None, backend=ReadOnlyBackend(lab), estimates=estimates).read(
        which, *arguments, **named
    )


def estimates_of(lab, **named):
    return {each.job: each.estimate for each in read(lab, reads.jobs, **named) if each.state == "pending"}


def half_full(timeout="3h"):
    lab = Lab().pool(gpus=8).projects(a=8).job("a/first", 4, timeout=timeout).after(0).job("a/big", 8)
    lab.settle()
    return lab


@pytest.mark.parametrize(
    ("likely", "latest", "text"),
    [
        (3 * HOUR + 200, 4.9 * HOUR, "in about 3 hours; by 5 hours at the latest"),
        (3 * HOUR, 3 * HOUR + 30, "in about 3 hours at the latest"),
        (61, 3.1 * DAY, "in about 1 minute; by 3.5 days at the latest"),
        (3400, None, "in about 1 hour, but perhaps later"),
        (-5, 20, "within a minute"),
        (0, 1250, "within a minute; by 25 minutes at the latest"),
        (40 * DAY, None, "in about 40 days, but perhaps later"),
    ],
)
def test_words(likely, latest, text):
    assert words.describe_range(-10, likely, latest, 0) == text


def test_jobs_explain_and_the_dashboard_say_when_it_starts():
    lab = half_full()
    big, first = jobs = read(lab, reads.jobs)
    assert (first.estimated_start, first.estimate) == (None, "")
    assert big.estimated_start.likely == lab.now + 3 * HOUR <= big.estimated_start.latest
    assert big.estimate == "in about 3 hours at the latest"
    assert read(lab, reads.waiting, "a/big") == [big]
    header, row, _ = jobs_text(jobs)
    assert "STARTS" in header and big.estimate in row
    why = read(lab, reads.explain, "a/big")
    assert why.sizes == "4 GPUs would start now; 8 in about 3 hours"
    assert lab.explain("a/big").waits_until > big.estimated_start.latest and not why.waits_for
    assert {f"Expected start: {big.estimate}.", f"{why.sizes}."} <= set(explanation_text(why))
    cached = view_of(lab)
    common = {"section": "Jobs", "status": cached.overview.status}
    assert big.estimate in text_of(render("jobs.html", **common, **listings.jobs(cached, READER)))
    page = text_of(render("job.html", **common, **job_page.job(cached, READER, "a", "big")))
    assert big.estimate in page and why.sizes in page


@pytest.mark.parametrize("is_from_run", [False, True])
def test_each_size_that_starts_sooner_is_named(is_from_run):
    lab = Lab().pool(count=8).projects(a=8).job("a/short", replicas=3, timeout="1h")
    lab.job("a/long", replicas=4, timeout="6h").after(0).job("a/gang", replicas=8)
    if is_from_run:
        lab.put("Job", "a/gang", owner="ana", uid="one")
        job = lab.desired.jobs["a/gang"]
        lab.delete("Job", "a/gang")
        lab.commit([e.Received(job.id, "ana", job)])
    lab.settle()
    sizes = read(lab, reads.explain, "a/gang").sizes
    assert sizes == "1 replica would start now; 4 in about 1 hour; 8 in about 6 hours"


def test_with_nothing_to_go_on_it_says_what_would_help_and_repeats_no_remedy():
    lab = half_full(timeout=None)
    why = read(lab, reads.explain, "a/big")
    assert why.job.estimated_start.likely is None and "`timeout`" in why.job.estimate
    assert why.sizes == "" and "ask for `gpus: 4`" in why.suggestions
    assert list(jobs_text(read(lab, reads.jobs)))[-1] == f"Expected start of a/big: {why.job.estimate}."


def test_it_blames_no_timeout_for_what_needs_a_person():
    lab = half_full(timeout=None).job("a/huge", 9).job("a/prep", 0).job("a/nightly", cron="0 2 * * *")
    lab.job("a/mid", after="prep").job("a/last", after="mid").job("a/next", after="huge")
    lab.put("Project", "b", limit=1).job("b/over", 2).settle()
    lab.exit("a/prep", 1)
    lab.delete("Job", "a/big")
    lab.settle()
    lab.job("a/new", 0)
    assert estimates_of(lab) == {
        "a/huge": "not until the job or the cluster changes",
        "b/over": "not until the job or the cluster changes",
        "a/mid": "not until a/prep has run again and succeeded",
        "a/last": "not until a/prep has run again and succeeded",
        "a/next": "not until a/huge can start",
        "a/nightly": "in about 1.5 hours",
        "a/new": "now",
    }


def test_the_estimate_agrees_with_what_time_alone_does_and_is_not_said_twice():
    lab = Lab().pool().put("Project", "a", minRuntime="2h").projects(b=1).job("a/young").after(HOUR)
    lab.job("b/new").settle()
    why = read(lab, reads.explain, "b/new")
    assert why.job.estimated_start.likely == why.job.estimated_start.latest == why.waits_until
    assert "Expected start" not in "".join(explanation_text(why))


def test_a_listing_of_a_large_cluster_points_to_explain(monkeypatch):
    monkeypatch.setattr(estimator, "LISTING", estimator.LISTING._replace(large_cluster=1))
    lab = half_full()
    assert estimates_of(lab) == {"a/big": words.ASK_EXPLAIN}
    assert read(lab, reads.explain, "a/big").job.estimate.startswith("in about 3 hours")


def test_another_project_sees_the_next_run_but_not_why_the_last_failed():
    lab = Lab().pool().projects(a=1).job("a/nightly", cron="0 2 * * *")
    lab.settle()
    lab.now = 2 * HOUR
    lab.settle()
    lab.exit("a/nightly", 1, message="private; its next run is due (private)")
    lab.settle()
    assert "private" in (jobs := read(lab, reads.jobs))[0].reason
    assert hiding.in_jobs(jobs, ["b"])[0].reason == "its next run is due Fri 1970-01-02 02:00 UTC"


def test_a_waiting_command_speaks_only_when_the_estimate_has_moved(monkeypatch):
    lab = half_full()
    monkeypatch.setattr(
        waiting_news, "time", SimpleNamespace(monotonic=lambda: lab.now, time=lambda: lab.now)
    )
    news = waiting_news.WaitingNews(SimpleNamespace(reader=lambda: view_of(lab)))

    def said(seconds):
        lab.now += seconds
        return list(news.of("a/big"))

    reason, estimate = said(1)
    assert reason.startswith("waiting: no room") and estimate.startswith("expected start: in about 3 hours")
    assert said(5) == said(HOUR) == said(HOUR) == []
    lab.put("Job", "a/first", timeout="9h").settle()
    assert said(5) == ["expected start: in about 7 hours at the latest"]


class Server:
    """The worker, with a loop that is idle when the test says so."""

    def __init__(self):
        self.idle, self.threads = threading.Event(), set()
        self.idle.set()
        self.worker = EstimateWorker(self.give_way)
        self.typed, self.polled = (SharedEstimates(self.worker, is_polled=each) for each in (False, True))

    def give_way(self):
        self.threads.add(threading.current_thread().name)
        assert self.idle.wait(60)


def test_a_crowd_shares_one_estimate_and_other_reads_ask_for_none(monkeypatch):
    monkeypatch.setattr(shared_estimates, "_ALWAYS_REUSED_FOR", 0)
    monkeypatch.setattr(shared_estimates, "_LISTING_WAIT", 60)
    lab, server = half_full(), Server()
    for which, *arguments in (
        (reads.overview,),
        (reads.explain, "a/first"),
        (reads.jobs, "", False, "running"),
    ):
        read(lab, which, *arguments, estimates=server.typed)
    assert not server.threads
    with ThreadPoolExecutor(8) as crowd:
        found = list(crowd.map(lambda _: read(lab, reads.jobs, estimates=server.typed), range(30)))
    assert found == [read(lab, reads.jobs)] * 30
    assert (server.worker.answered, server.threads) == (1, {"estimates"})
    assert read(lab, reads.explain, "a/big", estimates=server.typed) == read(lab, reads.explain, "a/big")
    lab.put("Job", "a/first", timeout="9h").settle()
    assert estimates_of(lab, estimates=server.typed) == {"a/big": "in about 9 hours at the latest"}


def test_it_stands_still_while_the_loop_works_and_a_cached_view_gets_it_later():
    lab, server = half_full(), Server()
    server.idle.clear()
    cached = CachedView(
        ClusterView(None, backend=ReadOnlyBackend(lab), estimates=server.polled), EventTotals()
    )
    (job,) = cached.read(reads.waiting, "a/big")
    assert (job.estimated_start, job.estimate) == (StartEstimate(None, None, None), words.NOT_READY)
    assert server.worker.answered == 0
    server.idle.set()
    eventually(lambda: server.worker.answered)
    assert cached.read(reads.waiting, "a/big")[0].estimate == "in about 3 hours at the latest"
    server.idle.clear()
    assert cached.read(reads.explain, "a/big").estimate == "in about 3 hours at the latest"  # the listing's
    server.idle.set()
    assert eventually(lambda: cached.read(reads.explain, "a/big").sizes).startswith("4 GPUs")


def test_polling_spends_only_its_share_and_leaves_some_for_a_command(monkeypatch):
    """On the test's clocks, an estimate costs a second."""
    clock = SimpleNamespace(monotonic=lambda: now, thread_time=iter(range(1000)).__next__)
    now = 0.0
    monkeypatch.setattr(shared_estimates, "time", clock)
    lab, server = half_full(), Server()
    for hours in range(4, 19):
        now += 4
        lab.put("Job", "a/first", timeout=f"{hours}h").settle()
        assert read(lab, reads.waiting, "a/big", estimates=server.polled)
    assert 3 <= server.worker.answered <= shared_estimates.MOST_SAVED / 2 + shared_estimates.SHARE * now + 1
    now += 4
    assert estimates_of(lab, estimates=server.typed) == {"a/big": "in about 18 hours at the latest"}
