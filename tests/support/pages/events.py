"""The events page."""

import re

from playwright.sync_api import expect

from tests.support.pages.site import LONG_JOB, LONG_PROJECT


def events_are_filtered_and_go_on_to_older_ones(site, page):
    """One step queues more jobs than a page has lines."""
    lines, name = page.locator("#list li"), page.get_by_role("searchbox")
    many = {"matrix": {"N": list(range(55))}, "after": [LONG_JOB], "resources": {}}
    site.fleet.write("many", site.job("many", LONG_PROJECT, **many))
    page.goto("/")
    expect(page.locator("#recent li", has_text="many-n-")).to_contain_text([f"55 jobs of {LONG_PROJECT}"])

    page.get_by_role("link", name="All events").click()
    page.get_by_label("Kind").select_option("Failures")
    name.fill("broken")
    expect(lines).to_have_text([re.compile(r"/broken-\d attempt 1 failed")] * 3)
    page.get_by_label("Project").select_option("team-b")
    expect(lines).to_contain_text(["team-b/broken-0"])
    expect(lines).to_have_count(1)
    name.fill("nobody")
    expect(lines).to_have_text("No event matches.")

    name.clear()
    page.get_by_label("Project").select_option(LONG_PROJECT)
    page.get_by_label("Kind").select_option("Every entry of the log")
    newer, older = (
        lines.filter(has_text=f"{LONG_PROJECT}/{each}") for each in ("many-n-54", f"{LONG_JOB} attempt")
    )
    expect(newer.first).to_be_visible()
    expect(older).to_have_count(0)
    page.get_by_role("link", name="Older").click()
    expect(older).to_contain_text("started on")
    expect(newer).to_have_count(0)
    expect(lines.filter(has_not_text=LONG_PROJECT)).to_have_count(0)
    page.get_by_role("link", name="Newest").click()
    expect(newer.first).to_be_visible()
    site.fleet.remove("many")
