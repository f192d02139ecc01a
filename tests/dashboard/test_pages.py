"""What the pages of one job and of the nodes say."""

from reconciler.control.inspecting import reads
from reconciler.render.views import nodes_text
from reconciler.server.dashboard import job_page, listings, node_pages
from reconciler.server.dashboard.rendering import render
from tests.support.clusters import HOUR, Lab
from tests.support.dashboard import READER, text_of, view_of


def page(template, values):
    return text_of(render(template, section="", status=None, **values))


def test_a_jobs_page_says_what_it_waits_for_and_until_when():
    lab = Lab().pool(count=2, gpus=2).projects(a=1, b=1).jobs("a", 4)
    lab.after(5 * HOUR).jobs("b", 4).apply()
    cached = view_of(lab)
    waiting, running = (page("job.html", job_page.job(cached, READER, "b", each)) for each in ("b2", "b1"))
    assert "Displacing a/a" in waiting and ', at <time datetime="1970-01-02T05:16:40Z">' in waiting
    assert 'id="waits-for"' not in running


def test_a_job_that_is_stopping_says_why_in_words():
    lab = Lab().pool(count=1, gpus=2).projects(a=1, b=1).jobs("a", 2)
    lab.apply()
    lab.jobs("b", 1).step()
    cached = view_of(lab)
    listing = listings.jobs(cached, READER, state="stopping")
    (stopping,) = listing["rows"]
    for text in (
        page("jobs.html", listing),
        page("job.html", job_page.job(cached, READER, *stopping.job.split("/"))),
    ):
        assert "it was displaced" in text and "reclaim" not in text


def test_a_jobs_page_stays_between_the_revision_that_removes_it_and_the_next_step():
    lab = Lab().pool().projects(a=1).jobs("a", 1)
    lab.apply()
    lab.delete("Job", "a/a1")
    text = page("job.html", job_page.job(view_of(lab), READER, "a", "a1"))
    assert 'aria-label="Output of attempt 1"' in text and '"badge running"' in text


def test_agents_versions_are_shown_once_a_node_has_one():
    lab = Lab().projects(a=1).pool(count=2)
    lab.apply()

    def shown():
        cached = view_of(lab)
        pages = (
            page("nodes.html", node_pages.nodes(cached)),
            page("node.html", node_pages.node(cached, "gpu-0")),
        )
        return [line.split()[-1] for line in list(nodes_text(cached.read(reads.nodes)))[1:3]], pages

    last_column, pages = shown()
    assert last_column == ["0", "0"] and not any("Agent" in each for each in pages)
    lab.report("gpu-0", agent_version="1.2.3")
    last_column, pages = shown()
    assert last_column == ["1.2.3", "-"] and all("Agent" in each and "1.2.3" in each for each in pages)
