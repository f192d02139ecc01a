"""Signing in, and what a member then sees."""

import shlex
from unittest.mock import patch

from playwright.sync_api import expect

from tests.support.pages.site import LONG_PERSON, LONG_PROJECT


def _type_token(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def _as_typed_elsewhere(fleet, command):
    """In a shell that knows nothing of the server."""
    env = {name: value for name, value in fleet.env.items() if not name.startswith("RECONCILER_")}
    with patch.object(fleet, "env", env):
        return fleet.run(*shlex.split(command)[1:]).stdout.strip()


def signing_in_by_form_until_the_token_is_revoked(site, page):
    fleet = site.fleet
    page.goto(f"/sign-in?token={fleet.token('read')}")
    assert page.url == f"{fleet.url}/" and page.evaluate("document.cookie") == ""
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()

    page.goto("/jobs?project=team-a")
    _type_token(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("That isn't a reconciler token.")
    command = page.locator("#command")
    expect(command).to_have_count(int(site.offers_a_token))
    if site.offers_a_token:
        _type_token(page, _as_typed_elsewhere(fleet, f"{command.text_content()} --name wall"))
    else:
        _type_token(page, fleet.token("read", "wall"))
    expect(page.get_by_role("link", name="team-a/a1")).to_be_visible()
    assert page.url == f"{fleet.url}/jobs?project=team-a"

    fleet.access.revoke("wall")
    expect(page.get_by_role("alert")).to_contain_text("was revoked")


def a_member_starts_at_their_own_jobs_and_sees_no_others_output(site, page):
    fleet, token = site.fleet, site.fleet.token("user", LONG_PERSON)
    flags = [f"--{name}={value}" for name, value in site.job_spec.items()]
    fleet.run("run", "-d", "--token", token, "--name", "mine", "--no-folder", *flags, "--", "true")
    page.context.clear_cookies()
    page.goto("/")
    _type_token(page, token)
    expect(page.locator("td.job").first).to_contain_text(f"{LONG_PROJECT}/mine")
    page.locator("#member").click()
    expect(page.locator("td.job")).to_have_count(1)
    expect(page.locator("td.owner")).to_have_text(LONG_PERSON)

    page.goto("/jobs/team-b/broken-0")
    expect(page.locator("#output")).to_contain_text("Only the members of team-b see it")
    expect(page.locator("#head button")).to_have_count(0)
    assert "private words" not in page.content()
    assert page.request.get("/jobs/team-b/broken-0/download").status == 403
