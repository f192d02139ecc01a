"""Narrow screens, and addresses that lead nowhere."""

from playwright.sync_api import expect

from tests.support.pages.site import LONG_JOB, LONG_NODE, LONG_PERSON, LONG_PROJECT

_CUT_OFF = """() => [document.documentElement, ...document.querySelectorAll(".card")]
    .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.id || each.tagName)"""


def long_names_fit_a_phone_on_every_page(site, page):
    site.sign_in("user", LONG_PERSON)
    details, widths = (f"/jobs/{LONG_PROJECT}/{LONG_JOB}", f"/nodes/{LONG_NODE}"), [360, 800]
    for path in ("/", "/jobs", "/nodes", "/events", "/usage", "/calendar", *details):
        assert page.goto(path).ok
        assert "private words" not in page.content()
        widths.reverse()  # which saves a resize
        for width in widths:
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate(_CUT_OFF) == [], (path, width)


def a_mistyped_address_gets_a_page(site, page):
    assert page.goto("/jobs/team-a/a1/output?attempt=9").status == 400
    expect(page.locator("h1")).to_contain_text("team-a/a1 has no attempt 9")
    assert page.goto("/node/gpu-0").status == 404
    expect(page.locator("h1")).to_have_text("There is no page '/node/gpu-0'")
    page.get_by_role("link", name="/nodes/gpu-0").click()
    expect(page.locator("h1")).to_have_text("gpu-0 ready")
