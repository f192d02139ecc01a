"""A simulated load, from the node through the recorder to the commands, the metrics and the pages."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from reconciler.server.dashboard.sessions import sign_in_link
from tests.dashboard.test_http import promtool
from tests.support.cli import doc, eventually, job
from tests.support.dashboard import chromium, client_of
from tests.support.fleet import LiveFleet

LOAD = [
    {"jobs": "train", "utilisation": "90%", "gpuMemory": "8Gi"},
    {"jobs": "notebook", "utilisation": "0%"},
]
LEVELS = {"team-a/train": 0.9, "team-b/notebook": 0, "team-b/unseen": None}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with closing(LiveFleet(tmp_path_factory.mktemp("served"))) as fleet:
        fleet.write("machines", doc("SimulatedNode", "gpu", count=1, gpus=4, load=LOAD))
        fleet.write("jobs", job("train"), job("notebook", "team-b"), job("unseen", "team-b"))
        fleet.serve(fleet.repo, "--local")
        fleet.until_states(train="running", notebook="running", unseen="running")
        eventually(lambda: all(each["measuredHours"] for each in fleet.get("usage")["projects"]))
        yield fleet


def test_top_and_usage_agree_with_the_load_for_a_user_and_with_no_server(fleet):
    for where in (["--token", fleet.token("user", "ann")], ["--server", ""]):
        jobs = fleet.json("top", *where)["jobs"]
        assert {each["job"]: each["utilisation"] for each in jobs} == LEVELS
        assert all(each["simulated"] and each["memory"] for each in jobs)
        busy, idle = fleet.json("usage", *where)["projects"]
        assert busy["busyHours"] == pytest.approx(0.9 * busy["simulatedHours"], rel=1e-3)
        assert idle["busyHours"] == 0 < idle["measuredHours"] <= idle["gpuHours"] / 2
    assert re.search(r"Attempt 1 \(simulated\)\n.*\n  █+  90% busy", fleet.run("top", "train").stdout)
    assert "there is no job" in fleet.run("top", "trian", status=1).stderr


def test_the_metrics_are_by_node_and_project(fleet):
    with client_of(fleet, fleet.token("read")) as client:
        text = eventually(lambda: "node_busy" in (text := client.get("/metrics").text) and text)
    promtool("check", "metrics", input=text)
    found = {
        (each.name.removeprefix("reconciler_"), each.labels.get("node") or each.labels["project"]): each.value
        for family in text_string_to_metric_families(text)
        for each in family.samples
        if each.labels.get("simulated") == "true"
    }
    assert (found["node_busy_gpus", "gpu-0"], found["node_measured_gpus", "gpu-0"]) == (0.9, 3)
    assert (found["project_busy_gpus", "team-a"], found["project_measured_gpus", "team-b"]) == (0.9, 1)
    assert (
        found["project_busy_gpu_seconds_total", "team-a"]
        > found["project_busy_gpu_seconds_total", "team-b"]
        == 0
    )
    assert "train" not in text


def test_the_map_is_coloured_by_use_and_leads_to_the_jobs_chart(fleet):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(sign_in_link(fleet.access, fleet.url, with_token=True))
        page.get_by_role("link", name="Real use").click()
        expect(page.locator("#use-legend")).to_contain_text(re.compile("unknown.*simulated", re.S))
        for colour, text, name in (
            ("use-3", "90", "train"),
            ("use-0", "0", "notebook"),
            ("use-unknown", "?", "unseen"),
        ):
            expect(page.locator(f"#node-gpu-0 a[href$={name}]:has(.{colour}) text")).to_have_text(text)
        page.locator("#node-gpu-0 a:has(.use-3)").click()
        expect(page.locator("#use h2")).to_have_text("Real use simulated")
        expect(page.locator("#use-gpu-utilisation figcaption")).to_contain_text("mean 90%")
        expect(page.locator("#use-gpu-utilisation path")).to_have_attribute("d", "M0 0V90H200V0")
        page.goto(f"{fleet.url}/jobs/team-b/unseen")
        expect(page.locator("#use-now")).to_contain_text("unknown")
        expect(page.locator("#use-gpu-utilisation")).to_have_count(0)
