"""Narrow screens, and addresses that lead nowhere."""

from playwright.sync_api import expect

from tests.support.pages.site import LONG_JOB, LONG_NODE, LONG_PERSON, LONG_PROJECT

_CUT_OFF = """() => [document.documentElement, ...document.querySelectorAll(".card")]
    .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.id || each.tagName)"""


def long_names_of_jobs_and_nodes_fit_a_phone(site, page):
    _check_fit(site, page, "/jobs", f"/jobs/{LONG_PROJECT}/{LONG_JOB}", "/nodes")


def the_other_pages_fit_a_phone(site, page):
    _check_fit(site, page, "/", f"/nodes/{LONG_NODE}", "/events", "/usage", "/calendar")


def _check_fit(site, page, *paths):
    site.sign_in("user", LONG_PERSON)
    for path in paths:
        assert page.goto(path).ok
        assert "private words" not in page.content()
        for width in (800, 360):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate(_CUT_OFF) == [], (path, width)


def a_mistyped_address_gets_a_page(site, page):
    assert page.goto("/jobs/team-a/a1/output?attempt=9").status == 400
    expect(page.locator("h1")).to_contain_text("team-a/a1 has no attempt 9")
    assert page.goto("/node/gpu-0").status == 404
    expect(page.locator("h1")).to_have_text("There is no page '/node/gpu-0'")
    page.get_by_role("link", name="/nodes/gpu-0").click()
    expect(page.locator("h1")).to_have_text("gpu-0 ready")
