"""What a member does on the dashboard, in a browser. It is the same on every back end."""

import re
import sys
from contextlib import closing, contextmanager
from functools import partial

from playwright.sync_api import expect

from tests.support import cli
from tests.support.fleet import project

OTHER_LOOPBACK = "127.0.0.77"
_SERVICE = """
import os, socket, sys
listener = socket.create_server((sys.argv[1], int(os.environ["PORT_HTTP"])))
print("listening", flush=True)
while True:
    with listener.accept()[0] as peer:
        peer.recv(65536)
        peer.sendall(b"HTTP/1.0 200 OK\\r\\nContent-Type: text/plain\\r\\n\\r\\nserved")
"""
_GANG = r"""
[ $NODE_RANK = 0 ] && exec sleep 600
sleep 1; printf 'bar 10%%\rbar 99%%\n\033]0;title\007\033[31mout of memory\033[0m\n'; exit 3
"""


@contextmanager
def signed_in(browser, fleet, token):
    """A page that fails the test on a script's error, a breach of the security policy, or a request to elsewhere."""
    with closing(browser.new_context(base_url=fleet.url, ignore_https_errors=True)) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda asked: asked.url.startswith(fleet.url) or faults.append(asked.url))
        page.goto(f"/sign-in?token={token}")
        yield page
        assert not faults


def everyday_tasks(browser, fleet, host, **spec):
    """`fleet` serves two nodes of two GPUs, whose jobs' ports are at `host`. Every job gets `spec`."""
    job = partial(cli.job, **spec)
    team = partial(cli.doc, "Project") if "image" in spec else project  # Kubernetes takes no `runAs`
    fleet.write("projects", team("team-a", quota=1, members=["ana"]), team("team-b", quota=3))
    fleet.write(
        "jobs",
        *(job(f"a{n}") for n in range(1, 5)),
        job("gang", command=_GANG, resources={}, replicas=2),
        job("web", command=[sys.executable, "-Sc", _SERVICE, host], resources={}, ports=["http"]),
    )
    fleet.until_states(a1="running", a2="running", a3="running", a4="running", web="running")
    fleet.write("more", *(job(f"b{n}", "team-b") for n in range(1, 4)))
    with signed_in(browser, fleet, fleet.token("user", "ana")) as page:
        _where_is_my_service(page, fleet, host)
        _who_displaced_my_jobs(page, fleet)
        _why_did_my_job_fail(page, fleet)


def _where_is_my_service(page, fleet, host):
    page.goto("/jobs/team-a/web")
    expect(page.locator("pre.log")).to_have_text("listening")
    expect(page.locator(".address")).to_have_text(re.compile(rf"^{re.escape(host)}:\d+$"))
    address = page.locator(".address").inner_text()
    with closing(page.context.new_page()) as service:
        assert service.goto(f"http://{address}").text() == "served"
    assert f"http at {address}" in fleet.run("explain", "web").stdout

    page.once("dialog", lambda question: question.accept())
    page.get_by_role("button", name="Cancel job").click()
    expect(page.locator("#events")).to_contain_text("cancelled by ana")


def _who_displaced_my_jobs(page, fleet):
    fleet.until_states(b1="running", b2="running", b3="running", web="cancelled", gang="failed")
    page.goto("/")
    expect(page.locator("#recent li", has_text="started on").filter(has_text="team-b/")).to_have_count(3)
    displaced = [re.compile(r"team-a/a\d displaced by team-b/b\d, whose project is owed the room")] * 3
    expect(page.locator("#recent li", has_text=re.compile("displaced|stop|promised"))).to_have_text(displaced)
    page.get_by_role("link", name="All events").click()
    page.get_by_text(re.compile(r"\d jobs of team-a: started")).click()
    page.get_by_label("Project").select_option("team-a")
    expect(page.locator("#list li", has_text=re.compile(r"team-b/b\d attempt"))).to_have_count(0)
    expect(page.locator("details").get_by_role("link", name="team-a/a1")).to_be_visible()
    page.get_by_label("Kind").select_option("Displacements")
    expect(page.locator("#list li")).to_have_text(displaced)


def _why_did_my_job_fail(page, fleet):
    view = fleet.views("jobs")["gang"]
    assert view["duration"] == round(view["endedAt"] - view["startedAt"], 1) > 0
    page.goto("/jobs/team-a/gang")
    cause = f"Exit code 3 from replica 1 on {view['placements'][1]['node']}"
    expect(page.locator("#why")).to_contain_text(re.compile(rf"{cause}.* It ran for \d"))
    expect(page.get_by_label("Replica")).to_have_value("1")
    expect(page.locator("pre.log")).to_have_text("bar 99% out of memory")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_bytes().startswith(b"bar 10%\rbar 99%\n")

    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#output h2")).to_contain_text("of attempt 2")
