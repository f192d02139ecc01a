"""The requests with which a job's page changes the job."""

from contextlib import closing

import pytest

from tests.support.cli import doc, job
from tests.support.dashboard import client_of
from tests.support.fleet import LiveFleet, project


@pytest.fixture
def fleet(tmp_path):
    with closing(LiveFleet(tmp_path)) as fleet:
        fleet.write("machines", doc("SimulatedNode", "gpu", count=2, gpus=2))
        fleet.serve(fleet.repo, "--local")
        yield fleet


def test_only_the_jobs_own_page_can_cancel_it(fleet):
    fleet.write("projects", project("team-a", members=["ana"]), project("team-b"))
    fleet.write("kept", job("kept", resources={}))
    fleet.until_states(kept="running")
    serial = str(fleet.get("snapshot")["records"]["jobs"]["team-a/kept"]["serial"])
    with client_of(fleet) as browser:
        browser.post("/sign-in", data={"token": fleet.token("user", "ana")})
        url, own = "/jobs/team-a/kept/cancel", {"Job-Serial": serial}
        assert browser.post(url, data=own).status_code == 403  # a form can add no header
        assert browser.post(url, headers=own | {"Sec-Fetch-Site": "same-site"}).status_code == 403
        assert browser.get(url, headers=own).status_code == 405
        preflight = {"Origin": "http://127.0.0.1:1", "Access-Control-Request-Method": "POST"}
        assert "access-control-allow-origin" not in browser.options(url, headers=preflight).headers
        assert "no longer the job" in browser.post(url, headers={"Job-Serial": "1"}).json()["error"]
        assert fleet.views("jobs")["kept"]["state"] == "running"
        assert browser.post(url, headers=own).json()["changed"] == ["team-a/kept"]
