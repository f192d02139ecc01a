"""What the GPUs really do, and the usage page."""

import re

from playwright.sync_api import expect


def real_use_colours_the_map_and_is_charted(site, page):
    page.goto("/")
    page.get_by_role("link", name="Real use").click()
    for colour, text, name in (("use-3", "90", "busy"), ("use-0", "0", "notebook")):
        expect(page.locator(f"#node-spot-0 a[href$={name}]:has(.{colour}) text")).to_have_text(text)
    expect(page.locator("#node-gpu-0 a:has(.use-unknown) text")).to_have_text(["?", "?"])
    expect(page.locator("#use-legend .chip")).to_have_text(["simulated"] * site.is_simulated)

    page.locator("#node-spot-0 a:has(.use-3)").click()
    expect(page.locator("#use h2")).to_have_text("Real use simulated" if site.is_simulated else "Real use")
    expect(page.locator("#use-gpu-utilisation figcaption")).to_contain_text("mean 90%")
    expect(page.locator("#use-gpu-utilisation path")).to_have_attribute("d", re.compile("V90H"))
    page.goto("/jobs/sweeps/old")
    expect(page.locator("#use")).to_be_visible()
    expect(page.locator("#use-gpu-utilisation")).to_have_count(0)


def only_a_job_that_is_known_to_be_idle_is_marked(site, page):
    """Of the others, vision/busy is at work, and the use of the rest is unknown."""
    site.write_projects(idleTimeout="1s")
    site.write_vision(idleTimeout="1s")
    page.goto("/jobs?state=running")
    marked = page.locator("tr:has(.badge.idle) .job a")
    expect(marked).to_have_text(["vision/notebook"])
    marked.click()
    expect(page.locator("h1 .badge")).to_have_text(["running", "idle"])
    expect(page.locator("#facts")).to_contain_text("its GPUs have been idle for 1s")
    expect(page.locator("#events [data-type=idle]")).to_be_visible()
    site.write_projects()
    site.write_vision()
    expect(page.locator("h1 .badge")).to_have_text(["running"])


def usage_can_be_read_for_any_period_and_team(site, page):
    site.write_vision(site.project("science"), parent="science")
    page.goto("/usage?since=14d")
    expect(page.get_by_label("From")).to_have_value("14d")
    expect(page.locator("#key")).to_contain_text("when the records begin")
    team = page.locator("#teams tr", has_text="science").locator("[data-label=Booked]")
    expect(team).to_have_text(re.compile("[1-9]"))
    rows = page.locator("#hours tbody tr").evaluate_all(
        "rows => rows.map((row) => Object.fromEntries([...row.cells].map((x) => [x.dataset.label, x.innerText])))"
    )
    booked = {each["Project"]: each["Booked"] for each in rows if each["Group"] == "spot"}
    assert booked["science"] == booked["vision in science"] != "0"

    chart = page.locator("[id='chart-spot/vision']")
    expect(chart.locator(".limit-label")).to_have_text("quota 2")
    expect(chart.locator(".ticks")).to_contain_text(re.compile(r"\d\d:\d\d.*[A-Z][a-z]{2} \d"))
    assert set(page.locator(".scale text:first-of-type").all_text_contents()) == {"4"}
    width = chart.locator(".plot").bounding_box()["width"]
    chart.locator(".plot").hover(position={"x": width - 14, "y": 50})
    expect(page.locator("#readout")).to_contain_text("booked: 2 quota: 2")

    page.get_by_label("From").fill("14")
    expect(page.locator("#problem")).to_contain_text("has no unit")
    page.get_by_label("From").fill("14d")
    page.get_by_label("To").fill("13d")
    expect(page.locator("#nothing")).to_be_visible()
