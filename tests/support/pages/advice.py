"""What a waiting job's page says would let it run."""

from playwright.sync_api import expect

from tests.support.pages.site import on_rack


def advice_holds_when_it_is_followed(site, page):
    """Of the two nodes in the zone, one is full. The other has three GPUs free, and then one."""

    def sweep(**spec):
        matrix = {"matrix": {"SEED": [1, 2]}, "resources": {"gpus": 2}}
        return site.job("sweep", "sweeps", **matrix, **on_rack("r2"), **spec)

    fleet, advice = site.fleet, page.locator("#why h3:text('What would let it run') + ul")
    fleet.write("sweep", site.job("picky", "sweeps", constraints=["zone=far"]))
    fleet.until_states(picky="pending")
    page.goto("/jobs/sweeps/picky")
    expect(advice).to_contain_text("Tolerate the taint aside: 1 node could take it")

    fleet.write("sweep", sweep())
    page.goto("/jobs/sweeps/sweep-seed-2")
    expect(advice).to_contain_text(
        "For the whole matrix sweeps/sweep, set priority: 1, which displaces sweeps/old"
    )
    fleet.write("sweep", sweep(priority=1))
    expect(page.locator("h1 .badge")).to_have_text("running")
