"""What the pages of one job and of the nodes say."""

from reconciler.server.dashboard import listings
from reconciler.server.dashboard.rendering import render
from tests.support.clusters import HOUR, Lab
from tests.support.dashboard import text_of, view_of


def page(template, values):
    return text_of(render(template, section="", status=None, **values))


def test_a_jobs_page_says_what_it_waits_for_and_until_when():
    lab = Lab().pool(count=2, gpus=2).projects(a=1, b=1).jobs("a", 4)
    lab.after(5 * HOUR).jobs("b", 4).apply()
    cached = view_of(lab)
    waiting, running = (page("job.html", listings.job(cached, "b", each)) for each in ("b2", "b1"))
    assert "Displacing a/a" in waiting and ', at <time datetime="1970-01-02T05:16:40Z">' in waiting
    assert 'id="waits-for"' not in running
