"""A server on the local back end, and a browser to look at it with."""

import gzip
import shutil
from contextlib import closing, contextmanager

import httpx
from playwright.sync_api import expect, sync_playwright

from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.model.desired import AppliedRevision, Revision
from reconciler.model.log_summary import LogWindow
from reconciler.model.people import Caller
from reconciler.server.dashboard.rendering import render
from reconciler.server.dashboard.sessions import sign_in_link
from reconciler.server.event_totals import EventTotals
from reconciler.server.view_cache import CachedView
from tests.support.cli import doc, job, need
from tests.support.fleet import LiveFleet

READER = Caller("wall", "read")
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]


class ReadOnlyBackend:
    """What a `ClusterView` needs of a back end, answered from a planner test's cluster."""

    def __init__(self, lab):
        self.lab = lab
        self.target = lab.observed.target

    def accepted(self):
        return AppliedRevision(self.lab.desired, Revision("/repo"), 0)

    def attempted(self):
        return None

    def observe(self):
        return self.lab.observed

    def samples(self):
        return {}

    def events(self, *_, **__):
        return []

    def events_since(self, _):
        return LogWindow([], False)


def view_of(lab):
    return CachedView(ClusterView(None, backend=ReadOnlyBackend(lab)), EventTotals())


@contextmanager
def serving(top):
    """team-a runs a1 to a4 on two nodes of two GPUs."""
    with closing(LiveFleet(top)) as fleet:
        fleet.write("machines", doc("SimulatedNode", "gpu", count=2, gpus=2))
        fleet.write("jobs", *(job(f"a{n}") for n in range(1, 5)))
        fleet.serve(fleet.repo, "--local").says("the dashboard is at")  # by then it has revoked earlier links
        fleet.link = sign_in_link(fleet.access, fleet.url, with_token=True)
        fleet.until_states(a1="running", a2="running", a3="running", a4="running")
        yield fleet


def client_of(fleet, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=fleet.url, headers=headers, trust_env=False, timeout=60)


def text_of(document):
    return gzip.decompress(document.packed).decode()


def usage_tables(usage):
    """The usage page of this report, without its charts."""
    values = dict.fromkeys(("periods", "charts", "displacements", "totals"), ())
    values |= dict.fromkeys(("section", "since", "until", "zone"), "")
    return text_of(render("usage.html", usage=usage, status=None, problem=None, **values))


@contextmanager
def chromium():
    need("chromium", path := shutil.which("chromium") or shutil.which("chromium-browser"))
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=_OFFLINE)) as browser,
    ):
        yield browser


@contextmanager
def watched_page(browser, fleet):
    """A page, and its faults: scripts' errors, breaches of the security policy, and requests to elsewhere."""
    with closing(browser.new_context(base_url=fleet.url, ignore_https_errors=True)) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda asked: asked.url.startswith(fleet.url) or faults.append(asked.url))
        yield page, faults
