"""The pages in headless Chromium: locally, and with real agents over TLS."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from reconciler.server.dashboard.sessions import sign_in_link
from tests.support.cli import doc
from tests.support.dashboard import chromium, watched_page
from tests.support.fleet import LiveFleet
from tests.support.pages.checks import on_every_back_end
from tests.support.pages.site import LocalSite, TlsSite


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="class")
def site(request, browser, tmp_path_factory):
    with request.cls.kind.running(browser, tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.mark.xdist_group("browser-local")
class TestLocally:
    kind = LocalSite

    @on_every_back_end
    def test_pages(self, site, check):
        site.check(check)


@pytest.mark.xdist_group("browser-tls")
class TestWithAgentsOverTls:
    kind = TlsSite

    @on_every_back_end
    def test_pages(self, site, check):
        site.check(check)


@pytest.mark.xdist_group("browser-tls")
def test_a_large_pool_has_one_line_for_its_news(browser, tmp_path):
    with closing(LiveFleet(tmp_path)) as fleet:
        fleet.write("machines", doc("SimulatedNode", "gpu", count=120, gpus=1))
        fleet.serve(fleet.repo, "--local").says("the dashboard is at")  # by then it has revoked earlier links
        with watched_page(browser, fleet) as (page, faults):
            page.goto(sign_in_link(fleet.access, fleet.url, with_token=True))
            expect(page.locator("#recent")).to_contain_text("120 nodes: relabelled, in the pool main")
            expect(page.locator("#pool-main .blocks a")).to_have_count(3)
            fleet.server.kill()
            expect(page.locator("#connection")).to_contain_text("No answer since")
            assert not faults
