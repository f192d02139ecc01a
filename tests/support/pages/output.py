"""A job's output, on a page that stays open."""

import re

from playwright.sync_api import expect

from tests.support.cli import eventually
from tests.support.pages.site import SECRET


def _open_job_that_prints(site, page, name, text):
    """Returns the file that the job follows, and a function that adds to it."""
    feed = site.fleet.top / f"{name}.feed"
    feed.write_text(text)
    command = ["tail", "-n", "+1", "-s", "0.1", "-f", str(feed)]
    site.fleet.write(name, site.job(name, command=command, resources={}, secrets={"KEY": "key"}))
    site.fleet.until_states(**{name: "running"})
    page.goto(f"/jobs/team-a/{name}")

    def write(data):
        with feed.open("ab") as file:
            file.write(data)

    return feed, write


def output_is_shown_as_a_terminal_would_and_downloaded_whole(site, page):
    feed, write = _open_job_that_prints(site, page, "talk", f"<script>window.ran = 1</script> {SECRET}\n")
    log, first = page.locator("pre.log"), "<script>window.ran = 1</script> **************"
    expect(log).to_have_text(first)
    bar = b"#" * 60
    frames = (b"\repoch %d %s\n\rbatch %d %s\x1b[K\x1b[A" % (n, bar, n, bar) for n in range(4000))
    write(b"\x1b[?25l" + b"".join(frames) + b"\n\n\x1b[2147483647S\x1b[32m<img src=x>\x1b(B\x1b[m \xe2\x9c")
    expect(log.locator(".ansi-2")).to_have_text("<img src=x>")
    write(b"\x93 " + b"w" * 700 + b"\n")
    expect(log).to_contain_text("✓ " + "w" * 700)
    bars = [f"{name} 3999 {bar.decode()}" for name in ("epoch", "batch")]
    assert log.text_content().splitlines() == [first, *bars, f"<img src=x> ✓ {'w' * 700}"]
    assert page.evaluate("!window.ran && !document.querySelector('.log :not(span)')")

    whole = re.sub(rb"\A\[reconciler: this log .*\n", b"", site.download())  # said of a Pod that began slowly
    assert whole == feed.read_bytes().replace(SECRET.encode(), b"*" * len(SECRET))


def long_output_keeps_its_end_and_the_readers_place(site, page):
    feed, write = _open_job_that_prints(site, page, "long", "")
    log = page.locator("pre.log")
    write(b"".join(b"line %d\n" % n for n in range(6000)))
    expect(page.locator("#output")).to_contain_text("Only the end is shown")
    expect(log).to_contain_text("line 5999")
    assert log.evaluate("log => log.childElementCount < 5200 && log.scrollTop > 0")
    log.evaluate("log => log.scrollTop = 40")
    write(b"".join(b"line %d\n" % n for n in range(6000, 6300)))
    expect(log).to_contain_text("line 6299")
    site.fleet.remove("long")
    expect(page.locator("h1")).to_contain_text("removed")
    assert log.evaluate("log => log.scrollTop") == 40
    numbers = [int(line.split()[1]) for line in log.text_content().splitlines()]
    assert numbers == list(range(numbers[0], 6300))
    assert site.download() == feed.read_bytes()


def an_open_page_follows_attempts_and_never_joins_two_jobs(site, page):
    def write(word):
        fleet.write("again", site.job("again", command=["echo", word], resources={}))

    def shows(word, attempt):
        expect(log).to_have_text(word)
        expect(log).to_have_accessible_name(f"Output of attempt {attempt}")

    fleet, log, box = site.fleet, page.locator("pre.log"), page.get_by_role("combobox", name="Attempt")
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
