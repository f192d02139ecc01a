"""A job's page in headless Chromium, on real servers."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.cli import doc, eventually, job
from tests.support.dashboard import chromium, client_of
from tests.support.everyday_tasks import OTHER_LOOPBACK, everyday_tasks, signed_in
from tests.support.fleet import LiveFleet, project

pytestmark = pytest.mark.xdist_group("job-page")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with closing(LiveFleet(tmp_path_factory.mktemp("local"))) as fleet:
        fleet.write("machines", doc("SimulatedNode", "gpu", count=2, gpus=2))
        fleet.write("projects", project("team-a", members=["ana"]), project("team-b"))
        fleet.serve(fleet.repo, "--local")
        yield fleet


@pytest.fixture
def page(browser, fleet):
    with signed_in(browser, fleet, fleet.token("read")) as page:
        yield page


def test_everyday_tasks_locally(browser, fleet):
    everyday_tasks(browser, fleet, "127.0.0.1")


def test_everyday_tasks_with_agents_over_tls(browser, tmp_path):
    with closing(LiveFleet(tmp_path)) as fleet:
        fleet.serve(fleet.repo, "--tls")
        for name in ("gpu-0", "gpu-1"):
            fleet.agent(name, "--address", OTHER_LOOPBACK)
        everyday_tasks(browser, fleet, OTHER_LOOPBACK)


def test_output_is_followed_as_a_terminal_shows_it_and_downloaded_whole(page, fleet):
    feed = fleet.top / "feed"
    feed.write_bytes(b"<script>window.ran = 1</script> a-secret-value\n")
    with client_of(fleet, fleet.token("admin")) as admin:
        secret = {"version": 1, "value": "a-secret-value"}
        admin.put("/api/v1/secrets/team-a/key", json=secret).raise_for_status()
    fleet.write("talk", job("talk", command=["tail", "-s", "0.1", "-f", str(feed)], resources={}))
    fleet.until_states(talk="running")
    page.goto("/jobs/team-a/talk")
    log, first = page.locator("pre.log"), "<script>window.ran = 1</script> **************"

    def write(data):
        with feed.open("ab") as file:
            file.write(data)

    expect(log).to_have_text(first)
    bar = b"#" * 60
    frames = (b"\repoch %d %s\n\rbatch %d %s\x1b[K\x1b[A" % (n, bar, n, bar) for n in range(4000))
    write(b"\x1b[?25l" + b"".join(frames) + b"\n\n\x1b[2147483647S\x1b[32m<img src=x>\x1b(B\x1b[m \xe2\x9c")
    expect(log.locator(".ansi-2")).to_have_text("<img src=x>")
    write(b"\x93 " + b"w" * 700 + b"\n")
    expect(log).to_contain_text("✓")
    bars = [f"{name} 3999 {bar.decode()}" for name in ("epoch", "batch")]
    assert log.text_content().splitlines() == [first, *bars, f"<img src=x> ✓ {'w' * 700}"]
    assert page.evaluate("!window.ran && !document.querySelector('.log :not(span)')")

    write(b"".join(b"line %d\n" % n for n in range(6000)))
    expect(page.locator("#output")).to_contain_text("Only the end is shown")
    expect(log).to_contain_text("line 5999")
    assert log.evaluate("log => log.childElementCount < 5200 && log.scrollTop > 0")
    log.evaluate("log => log.scrollTop = 40")
    write(b"".join(b"line %d\n" % n for n in range(6000, 6300)))
    fleet.remove("talk")
    expect(page.locator("h1")).to_contain_text("removed")
    expect(log).to_contain_text("line 6299")
    assert log.evaluate("log => log.scrollTop") == 40
    numbers = [int(line.split()[1]) for line in log.text_content().splitlines()]
    assert numbers == list(range(numbers[0], 6300))

    whole = page.request.get(page.get_by_role("link", name="Download").get_attribute("href")).body()
    assert whole == feed.read_bytes().replace(b"a-secret-value", b"*" * 14)


def test_an_open_page_follows_attempts_and_never_joins_two_jobs(page, fleet):
    def write(word):
        fleet.write("again", job("again", command=["echo", word], resources={}))

    def shows(word, attempt):
        expect(log).to_have_text(word)
        expect(log).to_have_accessible_name(f"Output of attempt {attempt}")

    log, box = page.locator("pre.log"), page.get_by_role("combobox", name="Attempt")
    write("one")
    fleet.until_states(again="succeeded")
    page.goto("/jobs/team-a/again")
    shows("one", 1)
    old_output = page.locator("[data-log]").get_attribute("data-log")
    write("two")
    shows("two", 2)
    box.focus()
    box.select_option("1")
    shows("one", 1)
    write("three")
    expect(box.locator("option")).to_have_count(4)
    expect(box).to_have_value("1")
    shows("one", 1)

    fleet.remove("again")
    eventually(lambda: "again" not in fleet.views("jobs"))
    write("another job, which prints more")
    shows("another job, which prints more", 1)
    assert page.request.get(f"{old_output}&offset=4").status == 409


def test_only_the_jobs_own_page_can_cancel_it(fleet):
    fleet.write("projects", project("team-a", members=["ana"]), project("team-b"))
    fleet.write("kept", job("kept", resources={}))
    fleet.until_states(kept="running")
    serial = str(fleet.get("snapshot")["records"]["jobs"]["team-a/kept"]["serial"])
    with client_of(fleet) as browser:
        browser.post("/sign-in", data={"token": fleet.token("user", "ana")})
        url, own = "/jobs/team-a/kept/cancel", {"Job-Serial": serial}
        assert browser.post(url, data=own).status_code == 403  # a form can add no header
        assert browser.post(url, headers=own | {"Sec-Fetch-Site": "same-site"}).status_code == 403
        assert browser.get(url, headers=own).status_code == 405
        preflight = {"Origin": "http://127.0.0.1:1", "Access-Control-Request-Method": "POST"}
        assert "access-control-allow-origin" not in browser.options(url, headers=preflight).headers
        assert "no longer the job" in browser.post(url, headers={"Job-Serial": "1"}).json()["error"]
        assert fleet.views("jobs")["kept"]["state"] == "running"
        assert browser.post(url, headers=own).json()["changed"] == ["team-a/kept"]
