"""The overview, while the cluster changes under it."""

from playwright.sync_api import expect

from tests.support.cli import doc

_FAILS = r"printf '\033]0;title\0071%%\r\033[2Kno \033[1;31mdriver\033(B\033[m\n'; exit 3"


def a_rollout_shows_how_far_it_is_and_keeps_its_failure(site, page):
    def roll_out(setup):
        policy = doc("GpuPolicy", "linked", schedule="topology", hooks={"setup": ["sh", "-c", setup]})
        site.write_spare_pool(policy, gpuPolicy="linked")

    rollouts, state = page.locator("#rollouts"), page.locator("#node-spare-0 .badge")
    policy, may_end = page.locator("#pool-spare h3 .chip").first, site.fleet.top / "may-end"
    roll_out(_FAILS)
    page.goto("/")
    expect(rollouts).to_contain_text("waits for jobs that aren't preemptible (vision/steady)")
    expect(state).to_have_text("draining")
    expect(policy).to_have_text("whole GPUs → topology")

    site.fleet.remove("steady")
    expect(rollouts).to_contain_text("the setup hook exited 3")
    rollouts.get_by_role("link", name="spare-0").click()
    expect(page.get_by_label("The hook's output")).to_have_text("no driver")

    roll_out(f"until [ -e {may_end} ]; do sleep 0.1; done")
    page.goto("/")
    expect(state).to_have_text("resetting")
    expect(rollouts).to_contain_text("the last try failed: the setup hook exited 3")
    may_end.touch()
    expect(policy).to_have_text("topology")
    expect(rollouts).to_have_count(0)


def neither_an_edit_nor_a_frozen_server_misleads(site, page):
    fleet, commit = site.fleet, site.fleet.commit()[:8]
    page.set_viewport_size({"width": 400, "height": 400})
    page.goto("/")
    page.evaluate("window.isNotReloaded = true")
    node = page.locator("#node-gpu-1").get_by_role("link", name="gpu-1")
    node.focus()

    fleet.write("bad", site.job("x", "<b>nobody"))
    blame = f"An uncommitted edit on top of commit {commit} was not applied"
    expect(page.locator("#refusal h2")).to_have_text(blame)
    expect(page.locator("#refusal")).to_contain_text("bad.yaml:")
    expect(page.locator("#refusal")).to_contain_text("<b>nobody")
    expect(node).to_be_focused()
    expect(node).to_be_in_viewport()
    assert page.evaluate("window.isNotReloaded && scrollY > 0")
    assert blame in fleet.run("status", status=None).stdout

    def marks():
        return page.locator("#projects .tag").evaluate_all(
            "tags => Object.fromEntries(tags.map((tag) => [tag.nextSibling.data, [tag.textContent, tag.className]]))"
        )

    before = marks()
    fleet.remove("bad")
    fleet.write("new", site.project("a-a", quota=0))  # it sorts first, and the tag A fits it too
    expect(page.locator("#projects")).to_contain_text("a-a")
    after = marks()
    tag, colour = after.pop("a-a")
    assert after == before and all(tag != each[0] and colour != each[1] for each in before.values())

    with fleet.server.paused():  # for half the time after which a request is given up
        expect(page.locator("#connection")).to_contain_text("No answer since", timeout=30_000)
    expect(page.locator("#connection")).to_have_text("Live")
