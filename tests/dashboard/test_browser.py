"""The pages in headless Chromium, on a real server."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.cli import doc, eventually, job
from tests.support.dashboard import chromium, serving
from tests.support.fleet import project


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def fleet(browser, tmp_path):
    with serving(tmp_path) as fleet:
        yield fleet


@pytest.fixture
def page(browser, fleet):
    """It fails the test on a script's error, a breach of the security policy, or a request to elsewhere."""
    with closing(browser.new_context()) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda asked: asked.url.startswith(fleet.url) or faults.append(asked.url))
        yield page
        assert not faults


def visit(page, fleet, path):
    """Leaves a mark that a reload would wipe."""
    page.goto(fleet.link)
    page.goto(fleet.url + path)
    page.evaluate("window.mark = true")


def test_signing_in_by_link_and_by_form_until_the_token_is_revoked(page, fleet):
    page.goto(fleet.link)
    assert page.url == f"{fleet.url}/"
    expect(page.locator("#figures")).to_contain_text("4 of 4")
    assert page.evaluate("document.cookie") == ""
    page.get_by_role("button", name="Sign out").click()

    page.goto(f"{fleet.url}/jobs?state=running")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That isn't a reconciler token.")
    page.get_by_label("Token").fill(fleet.token("read", "wall"))
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(4)
    assert page.url == f"{fleet.url}/jobs?state=running"

    fleet.access.revoke("wall")
    expect(page.get_by_role("alert")).to_contain_text("was revoked")


def test_a_displacement_a_rollout_and_a_bad_revision_appear_without_a_reload(page, fleet):
    page.set_viewport_size({"width": 400, "height": 400})
    visit(page, fleet, "/")
    expect(page.locator("#map .gpu text")).to_have_text(["A"] * 4)
    node = page.locator("#node-gpu-1").get_by_role("link", name="gpu-1")
    node.focus()

    fleet.write("more", job("b1", "team-b", preemptible=False))
    expect(page.locator("#recent")).to_contain_text("displaced by team-b/b1")
    expect(page.locator("#map .gpu text", has_text="B")).to_have_count(1)
    expect(page.locator("#projects")).to_contain_text("3 used · quota 1")

    pool = doc("NodePool", "main", nodes=["gpu-*"], gpuPolicy="linked")
    fleet.write("pools", pool, doc("GpuPolicy", "linked", schedule="topology"))
    expect(page.locator("#rollouts")).to_contain_text("waits for jobs that aren't preemptible (team-b/b1)")
    expect(page.locator("#rollouts")).to_contain_text("main: default to topology")
    expect(page.locator(".tile.closed")).to_contain_text("draining")

    fleet.write("bad", job("x", "<b>nobody"))
    expect(page.locator("#refusal")).to_contain_text("bad.yaml:")
    expect(page.locator("#refusal")).to_contain_text("<b>nobody")
    expect(node).to_be_focused()
    expect(node).to_be_in_viewport()
    assert page.evaluate("window.mark && scrollY > 0")

    for path in ("/", "/jobs", "/jobs/team-b/b1", "/nodes", "/nodes/gpu-0", "/usage"):
        assert page.goto(fleet.url + path).ok
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path
    expect(page.locator("#displacements")).to_contain_text("team-b/b1")
    expect(page.locator("#charts figure")).to_have_count(2)

    fleet.server.kill()
    expect(page.locator("#connection")).to_contain_text("No answer since")


def test_a_selector_filters_nodes_as_it_is_typed(page, fleet):
    visit(page, fleet, "/nodes")
    names, box = page.locator("tbody .name"), page.get_by_label("Name or selector")
    expect(names).to_have_text(["gpu-0", "gpu-1"])
    page.keyboard.press("/")
    page.keyboard.type("rack in (r1")
    expect(page.locator("#found.problem")).to_be_visible()
    page.keyboard.type(",r2)")
    expect(page.locator("#found")).to_contain_text("0 of 2 nodes. No node has the label 'rack'.")
    page.keyboard.press("ArrowLeft")

    fleet.write("nodes", doc("Node", "gpu-1", labels={"rack": "r2"}))
    expect(names).to_have_text(["gpu-1"])
    page.keyboard.type(",r3")
    expect(box).to_have_value("rack in (r1,r2,r3)")
    assert page.evaluate("window.mark")
    page.reload()
    expect(box).to_have_value("rack in (r1,r2,r3)")
    names.click()
    expect(page.locator("#labels tr", has_text="rack")).to_contain_text("Node gpu-1")

    page.go_back()
    box.fill("gpu-0")
    expect(names).to_have_text(["gpu-0"])
    page.locator(".skip").dispatch_event("click")  # another entry in the history of the same page
    box.fill("gpu")
    expect(names).to_have_text(["gpu-0", "gpu-1"])
    for go, text, found in ((page.go_back, "gpu-0", ["gpu-0"]), (page.go_forward, "gpu", ["gpu-0", "gpu-1"])):
        go()
        expect(box).to_have_value(text)
        expect(names).to_have_text(found)


def test_a_member_starts_at_their_own_jobs_and_long_names_fit_a_phone(page, fleet):
    team, name, person = "a-project-with" + "-a-long-name" * 3, "x" * 60, "ann.with.a.long.name@example.org"
    window = {"window": {"cron": "0 22 * * 6", "duration": "6h"}}
    fleet.write("long", doc("SimulatedNode", name), doc("NodePool", name, nodes=["x*"], rollout=window))
    fleet.write("team", project(team, quota=1, members=[person]), job(name, team))
    fleet.write(
        "deadline", doc("Reservation", name, project=team, gpus=1, start="2100-01-01", end="2100-01-02")
    )
    fleet.write("other", job("private", command=["no-such-program"], resources={}))
    eventually(lambda: fleet.states().get("team-a/private") == "failed")
    token = fleet.token("user", person)
    fleet.run("run", "-d", "--token", token, "--name", "mine", "--project", team, "--no-folder", "--", "true")

    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(fleet.url)
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.locator("td.job").first).to_contain_text(f"{team}/mine")
    page.locator("#member").click()
    expect(page.locator("td.job")).to_have_count(1)
    cut_off = """() => [document.documentElement, ...document.querySelectorAll(".card")]
        .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.id || each.tagName)"""
    jobs, nodes = ("/jobs", f"/jobs/{team}/{name}", "/jobs/team-a/private"), ("/nodes", f"/nodes/{name}")
    for path in ("/", *jobs, *nodes, "/events", "/usage", "/calendar"):
        assert page.goto(fleet.url + path).ok
        assert "no-such-program" not in page.content()
        for width in (360, 800):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate(cut_off) == [], (path, width)


def test_charts_can_be_read_and_neither_an_edit_nor_a_frozen_server_misleads(page, fleet):
    commit = fleet.commit()[:8]
    page.clock.install()
    visit(page, fleet, "/usage?since=14d")
    chart = page.locator("#charts figure", has_text="team-a")
    expect(chart.locator(".limit-label")).to_have_text("quota 1")
    expect(page.locator(".scale text:first-of-type")).to_have_text(["4", "4"])
    width = chart.locator(".plot").bounding_box()["width"]
    chart.locator(".plot").hover(position={"x": width - 14, "y": 50})
    expect(page.locator("#readout")).to_contain_text("booked: 4 quota: 1")
    expect(chart.locator(".ticks")).to_contain_text(re.compile(r"\d\d:\d\d.*[A-Z][a-z]{2} \d"))
    page.get_by_label("From").fill("14")
    expect(page.locator("#problem")).to_contain_text("has no unit")

    page.goto(fleet.url)
    fleet.write("bad", job("x", "nobody"))
    blame = f"An uncommitted edit on top of commit {commit} was not applied"
    expect(page.locator("#refusal h2")).to_have_text(blame)
    assert blame in fleet.run("status", status=None).stdout
    fleet.remove("bad")
    fleet.write("new", project("lab-a", quota=1))  # it sorts first, and the tag A fits it too
    expect(page.locator("#projects")).to_contain_text("lab-a")
    expect(page.locator("#map .gpu text")).to_have_text(["A"] * 4)
    expect(page.locator("#map .part.c0")).to_have_count(4)

    with fleet.server.paused():
        for _ in range(20):  # a third of the time after which a request is given up
            page.clock.run_for(1000)
        assert "No answer since" in page.locator("#connection").text_content()
    expect(page.locator("#connection")).to_have_text("Live")
