"""The list of nodes, and its filter."""

from playwright.sync_api import expect

from tests.support.pages.site import GPUS, LONG_NODE


def a_selector_filters_as_it_is_typed(site, page):
    names, box = page.locator("tbody .name"), page.get_by_label("Name or selector")
    page.goto("/nodes")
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


def nodes_are_found_by_name_and_label_and_after_back(site, page):
    names, box = page.locator("tbody .name"), page.get_by_label("Name or selector")
    page.goto("/nodes")
    expect(page.locator("tr:has(.suspect) .name")).to_have_text(["spot-0"])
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
