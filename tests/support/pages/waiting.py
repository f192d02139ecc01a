"""What lies ahead: for a job, and on the calendar."""

import re
from datetime import UTC, datetime, timedelta

from playwright.sync_api import expect

from tests.support.cli import doc
from tests.support.pages.site import LONG_JOB, LONG_NODE, LONG_PROJECT


def a_job_shows_its_parent_and_when_it_will_start(site, page):
    """The parent has a timeout of three days."""
    parent, child = f"{LONG_PROJECT}/{LONG_JOB}", f"{LONG_PROJECT}/next"
    estimate = "Expected start: in about 3 days"
    page.goto("/jobs?name=next")
    row = page.locator(f"[id='job-{child}']")
    expect(row).to_contain_text(estimate)
    expect(row).to_contain_text(f"Runs after {parent}")
    row.get_by_role("link", name=parent).click()
    expect(page.locator("#children")).to_contain_text(f"{child} pending")
    page.locator("#children").get_by_role("link", name=child).click()
    expect(page.locator("#parents")).to_have_text(f"{parent} running")
    expect(page.locator("#estimate")).to_contain_text(estimate)


def the_calendar_shows_what_a_window_stops_and_a_reservation_cuts(site, page):
    day = datetime.now(UTC).date() + timedelta(days=10)
    times = {"start": str(day), "end": str(day + timedelta(days=1))}
    site.write_spot_pool(
        doc("Reservation", "deadline", project="team-a", gpus=3, **times),
        rollout={"window": {"cron": f"0 22 {day.day} {day.month} *", "duration": "6h"}},
        maintenance={"id": "firmware", "run": ["true"]},
    )
    page.goto("/calendar")
    window, reservation = page.locator("#window-spot"), page.locator("#reservation-deadline")
    expect(window).to_contain_text(re.compile(rf"Opens.*{day}.* 22:00"))
    expect(window.locator("dt:text('Will change') + dd a")).to_have_text(["spot-0", LONG_NODE])
    expect(window.locator("dt:text('Would stop') + dd")).to_contain_text("vision/busy, vision/notebook")
    expect(reservation.locator("dt:text('Cuts') + dd")).to_have_text(
        "The quotas of team-b (3), by 3 GPUs in all"
    )

    bars = page.locator("#days :is([href='#window-spot'], [href='#reservation-deadline']) + svg rect")
    expect(bars).to_have_class(["awaited", re.compile(r"c\d")])
    page.get_by_role("link", name="7d").click()
    expect(page.get_by_role("link", name="7d")).to_have_attribute("aria-current", "true")
    expect(bars).to_have_count(0)
    expect(page.locator("[href='#reservation-deadline'] + svg")).to_have_text("later →")
    site.write_spot_pool()
    expect(window).to_have_count(0)
