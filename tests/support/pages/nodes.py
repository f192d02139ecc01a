"""The list of nodes, its filter, and a node's page."""

from playwright.sync_api import expect

from tests.support.pages.site import GPUS, LONG_NODE


def nodes_are_found_by_selector_name_and_label_and_after_back(site, page):
    names, box = page.locator("tbody .name"), page.get_by_label("Name or selector")
    page.goto("/nodes")
    expect(page.locator("tr:has(.suspect) .name")).to_have_text(["spot-0"])
    page.keyboard.press("/")
    page.keyboard.type("rack in (r1")
    expect(page.locator("#found.problem")).to_be_visible()
    page.keyboard.type(")")
    expect(names).to_have_text(["spot-0"])
    page.keyboard.press("ArrowLeft")
    page.keyboard.type(",r2")
    expect(names).to_have_text(["spot-0", LONG_NODE])
    page.reload()
    expect(box).to_have_value("rack in (r1,r2)")

    box.fill("rakc=r1")
    expect(page.locator("#found")).to_contain_text("No node has the label 'rakc'. Did you mean 'rack'?")

    box.fill("spot-0")
    expect(names).to_have_text(["spot-0"])
    page.locator(".skip").dispatch_event("click")  # another entry in the history of the same page
    box.fill("gpu")
    expect(names).to_have_text(["gpu-0", "gpu-1"])
    for go, text, found in (
        (page.go_back, "spot-0", ["spot-0"]),
        (page.go_forward, "gpu", ["gpu-0", "gpu-1"]),
        (page.go_back, "spot-0", ["spot-0"]),
    ):
        go()
        expect(box).to_have_value(text)
        expect(names).to_have_text(found)

    names.click()
    expect(page.locator("h1")).to_have_text("spot-0 ready suspect")
    expect(page.locator("#labels tr", has_text="rack")).to_contain_text("Node spot-0")
    page.get_by_role("link", name=site.odd_label, exact=True).click()
    expect(page.locator("#found")).to_have_text(f"1 of {len(GPUS)} nodes")


def a_nodes_page_shows_the_health_checks_that_pass_and_fail(site, page):
    def declare(script):
        checks = {"disk": "true", "gpus": script}
        site.write_spot_pool(
            healthChecks=[{"name": name, "run": ["sh", "-c", each]} for name, each in checks.items()]
        )

    results, output = page.locator("#checks p"), page.get_by_label("The output of gpus")
    declare(r"[ $RECONCILER_NODE != spot-0 ] || { printf '1%%\r\033[31m<off the bus>\033[m\n'; exit 3; }")
    page.goto("/nodes/spot-0")
    expect(results).to_have_text(["disk passes", "gpus fails: exited 3"])
    expect(output).to_have_text("<off the bus>")
    expect(page.locator("#why")).to_contain_text("so it takes no new jobs")
    expect(page.locator("h1 .badge").first).to_have_text("unhealthy")

    declare("true")
    expect(results).to_have_text(["disk passes", "gpus passes"])
    expect(page.locator("h1 .badge").first).to_have_text("ready")
    expect(output).to_have_count(0)
    site.write_spot_pool()
