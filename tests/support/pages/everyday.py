"""The three questions that a member asks most."""

import re
from contextlib import closing

from playwright.sync_api import expect


def where_is_my_service(site, page):
    site.sign_in("user", "ana")
    page.goto("/jobs/team-a/web")
    expect(page.locator("pre.log")).to_have_text("listening")
    expect(page.locator(".address")).to_have_text(re.compile(rf"^{re.escape(site.host)}:\d+$"))
    address = page.locator(".address").inner_text()
    with closing(page.context.new_page()) as service:
        assert service.goto(f"http://{address}").text() == "served"
    assert f"http at {address}" in site.fleet.run("explain", "web").stdout
    assert address in site.fleet.run("jobs").stdout

    page.once("dialog", lambda question: question.accept())
    page.get_by_role("button", name="Cancel job").click()
    expect(page.locator("#events")).to_contain_text("cancelled by ana")
    site.fleet.until_states(web="cancelled")


def who_displaced_my_jobs(site, page):
    """Until they have stopped, the bars agree with the map that the GPUs are still theirs."""
    site.sign_in("user", "ana")
    site.fleet.write("more", *(site.job(f"b{n}", "team-b") for n in range(1, 4)))
    page.goto("/")
    bar, tags = page.locator("[id='share-default/team-b']"), page.locator("#pool-main .gpu text")
    expect(bar).to_contain_text("0 used · 3 promised")
    expect(tags).to_have_text(["A"] * 4)
    site.may_stop.touch()
    expect(bar).to_contain_text("3 used · quota 3")
    expect(tags.filter(has_text="B")).to_have_count(3)

    recent = page.locator("#recent li", has_text="team-b/b")
    expect(recent.filter(has_text="started on")).to_have_count(3)
    displaced = [re.compile(r"team-a/a\d displaced by team-b/b\d, whose project is owed the room")] * 3
    expect(recent.filter(has_text=re.compile("displaced|stop|promised"))).to_have_text(displaced)
    page.get_by_role("link", name="All events").click()
    page.get_by_text(re.compile(r"\d jobs of team-a: started")).click()
    page.get_by_label("Project").select_option("team-a")
    expect(page.locator("#list li", has_text=re.compile(r"team-b/b\d attempt"))).to_have_count(0)
    expect(page.locator("details").get_by_role("link", name="team-a/a1")).to_be_visible()
    page.get_by_label("Kind").select_option("Displacements")
    expect(page.locator("#list li")).to_have_text(displaced)


def why_did_my_job_fail(site, page):
    site.sign_in("user", "ana")
    view = site.fleet.views("jobs")["gang"]
    assert view["duration"] == round(view["endedAt"] - view["startedAt"], 1) > 0
    page.goto("/jobs/team-a/gang")
    cause = f"Exit code 3 from replica 1 on {view['placements'][1]['node']}"
    expect(page.locator("#why")).to_contain_text(re.compile(rf"{cause}.* It ran for \d"))
    expect(page.get_by_role("combobox", name="Replica")).to_have_value("1")
    expect(page.locator("pre.log")).to_have_text("bar 99% out of memory")
    assert b"bar 10%\rbar 99%\n" in site.download()

    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#output h2")).to_contain_text("of attempt 2")
