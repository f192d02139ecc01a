"""Who may see the pages, and what the polled routes give. One server serves them all."""

import html
import re
import shlex
import shutil
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from reconciler.client.service import RemoteService
from reconciler.control.inspecting import reads
from reconciler.server.dashboard.pages import router
from reconciler.server.dashboard.sessions import sign_in_link
from reconciler.store.access import AccessStore
from reconciler.wire.tokens import Token
from tests.support.cli import PROJECT, eventually, job, need
from tests.support.dashboard import client_of, serving

PAGES = [
    route.path.format(project="team-a", name="a1" if "jobs" in route.path else "gpu-0")
    for route in router.routes
]
RULES = PROJECT / "deploy" / "prometheus"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("served")) as fleet:
        fleet.write("more", job("b1", "team-b"))
        fleet.until_states(b1="running")
        fleet.write("bad", job("x", "nobody"))
        eventually(lambda: fleet.get("status")["attempted"].get("refusal"))
        yield fleet


@pytest.fixture
def reader(fleet):
    with client_of(fleet, fleet.token("read")) as client:
        eventually(
            lambda: 'reconciler_jobs{project="team-b",state="running"} 1' in client.get("/metrics").text
        )
        yield client


@pytest.fixture
def anonymous(fleet):
    with client_of(fleet) as client:
        yield client


def promtool(*arguments, **options):
    need("promtool", shutil.which("promtool"))
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_page_needs_a_read_token_and_forbids_inline_code(fleet, reader, anonymous):
    for path in (*PAGES, "/metrics", "/api/process/cluster/list"):
        refused = anonymous.get(path)
        assert (refused.status_code, "gpu-1" in refused.text) == (401, False), path
        assert (
            anonymous.get(path, headers={"Authorization": f"Bearer {fleet.agent_token}"}).status_code == 403
        )
    for path in PAGES:
        answer = reader.get(path).raise_for_status()
        policy = answer.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy


def test_a_cookie_opens_the_pages_and_nothing_else(fleet, anonymous):
    admin = fleet.token("admin")
    answer = anonymous.post("/sign-in", data={"token": admin})
    header, ((name, value),) = answer.headers["set-cookie"], answer.cookies.items()
    assert "HttpOnly" in header and "SameSite=lax" in header and Token.parse(admin).secret not in header
    assert anonymous.get("/").status_code == 200
    for method, path in (
        ("PUT", "/api/v1/cordons/gpu-0"),
        ("POST", "/api/v1/apply"),
        ("GET", "/api/v1/tokens"),
        ("GET", "/api/v1/status"),
    ):
        assert anonymous.request(method, path).status_code == 401
        assert (
            anonymous.request(method, path, headers={"Authorization": f"Bearer {value}"}).status_code == 401
        )
    anonymous.post("/sign-out")
    assert anonymous.get("/", headers={"Cookie": f"{name}={value}"}).status_code == 401


def test_signing_in_leads_only_to_our_own_pages_and_drops_the_token(fleet, anonymous):
    token = fleet.token("read")
    for then in ("//example.org", "/\\example.org", "https://example.org", "/\t/example.org", "/\r\nX: y"):
        assert anonymous.post("/sign-in", data={"token": token, "then": then}).headers["location"] == "/"
    assert (
        anonymous.get("/sign-in", params={"token": fleet.agent_token}).headers["location"]
        == "/sign-in?failed=1"
    )
    assert anonymous.post("/sign-in", data={"token": fleet.agent_token}).status_code == 403
    elsewhere = anonymous.post("/sign-in", data={"token": token}, headers={"Sec-Fetch-Site": "cross-site"})
    assert (elsewhere.status_code, dict(elsewhere.cookies)) == (403, {})


def test_each_start_replaces_the_token_of_the_link(tmp_path):
    access = AccessStore(tmp_path)
    assert sign_in_link(access, "", with_token=True) != sign_in_link(access, "", with_token=True)
    assert [(each.role, each.state(access.clock())) for each in access.grants()] == [
        ("read", "revoked"),
        ("read", "valid"),
    ]


def test_odd_addresses_get_an_answer_in_words(reader):
    for path in ("/nodes/<i>", "/jobs/team-a/<i>", "/nodes?selector=<i>", "/jobs?name=<i>&state=<i>&page=99"):
        answer = reader.get(path)
        assert answer.status_code == (200 if "?" in path else 404)
        assert "&lt;i&gt;" in answer.text and "<i>" not in answer.text
    assert reader.get("/usage?since=x").status_code == reader.get("/?project=x").status_code == 200
    assert "has no attempt 9" in reader.get("/jobs/team-a/a1/output?attempt=9").json()["error"]
    assert reader.get("/static/..%2Fpages.py").status_code == 404


def test_a_browser_gets_a_page_for_a_mistyped_address_and_a_script_json(reader, anonymous):
    for path, status, says in (
        ("/job", 404, 'href="/jobs">/jobs<'),
        ("/node/gpu-0/", 404, 'href="/nodes/gpu-0"'),
        ("/jobs/team-a", 404, "There is no page"),
        ("/<i>", 404, "&lt;i&gt;"),
        ("/nodes/gpu0", 404, "Did you mean"),
        ("/nodes?page=x", 400, "page: "),
        ("/events?kind=<i>", 404, "no kind of event"),
        ("/events?before=-1", 400, "before: "),
        ("/calendar?days=0", 400, "days: "),
        ("/usage?since=2d&until=1d", 200, "No GPU has been used"),
        ("/jobs/team-a/a1/download?replica=9", 400, "replica 9"),
        ("/static/none.css", 404, "no such file"),
        ("/sign-out", 405, "Not Allowed"),
    ):
        answer = reader.get(path, headers={"Accept": "text/html"})
        assert (answer.status_code, answer.headers["content-type"][:9]) == (status, "text/html"), path
        assert says in answer.text, path
    assert "gpu-0" not in anonymous.get("/gpu", headers={"Accept": "text/html"}).text
    assert reader.get("/job").json()["error"]
    assert reader.get("/api/v1/job", headers={"Accept": "text/html"}).json()["error"]


def test_the_command_on_the_form_makes_a_token_for_this_server(fleet, anonymous, monkeypatch):
    command = html.unescape(re.search('id="command">(.*?)<', anonymous.get("/").text)[1])
    for name in ("RECONCILER_STATE_DIR", "RECONCILER_SERVER", "RECONCILER_TOKEN"):
        monkeypatch.delitem(fleet.env, name)
    token = fleet.run(*shlex.split(command)[1:]).stdout.strip()
    for headers in ({"X-Forwarded-For": "192.0.2.1"}, {"Host": "gpus.example.org"}):
        assert str(fleet.state) not in anonymous.get("/", headers=headers).text
    assert anonymous.post("/sign-in", data={"token": token}).status_code == 303


def test_an_unchanged_page_is_not_sent_again(reader):
    eventually(
        lambda: reader.get("/", headers={"If-None-Match": reader.get("/").headers["etag"]}).status_code == 304
    )


def test_the_pool_listing_usage_and_the_map_through_the_server(fleet, reader):
    cluster = {"name": "lab", "clustertype": "local", "nodepools": fleet.get("pools")}
    assert reader.get("/api/process/cluster/list").json() == {"data": [{"properties": cluster}]}
    remote, local = fleet.json("usage"), fleet.json("usage", "--server", "")
    assert [each["claimant"] for each in remote["displacements"]] == ["team-b/b1"]
    assert (remote["since"], remote["displacements"]) == (local["since"], local["displacements"])
    assert [each["peakGpus"] for each in remote["projects"]] == [4, 1]
    nodes = RemoteService(fleet.url, fleet.token("read")).read(reads.overview).nodes
    assert sorted(piece.job[:6] for each in nodes for (piece,) in each.gpus) == ["team-a"] * 3 + ["team-b"]


def test_the_metrics_tell_what_happened_and_name_no_job_or_node(reader):
    text = reader.get("/metrics").text
    found = {
        (each.name.removeprefix("reconciler_"), *filter(None, each.labels.values())): each.value
        for family in text_string_to_metric_families(text)
        for each in family.samples
    }
    wanted = {
        ("project_used_gpus", "default", "team-a"): 3,
        ("project_quota_gpus", "default", "team-a"): 1,
        ("project_fair_share_gpus", "default", "team-b"): 1,
        ("jobs", "team-a", "pending"): 1,
        ("wait_seconds_count", "team-a"): 4,
        ("oldest_wait_seconds", "team-b"): 0,
        ("displacements_total", "team-a", "reclaim"): 1,
        ("displacements_total", "team-b", "reclaim"): 0,
        ("nodes", "ready", "main"): 2,
        ("pool_used_gpus", "main"): 4,
        ("sync_errors_total", "revision"): 1,
        ("sync_failing", "revision"): 1,
        ("sync_failing", "loop"): 0,
    }
    assert {key: found[key] for key in wanted} == wanted
    assert found["loop_seconds_count",] > 0 and found["oldest_wait_seconds", "team-a"] > 0
    assert "/a1" not in text and "gpu-0" not in text
    documented = (PROJECT / "docs" / "administrators" / "monitoring.md").read_text()
    names = {family.name.removeprefix("reconciler_") for family in text_string_to_metric_families(text)}
    assert [name for name in names if f"`{name}" not in documented] == []


def test_promtool_accepts_the_metrics_and_the_examples(reader):
    promtool("check", "metrics", input=reader.get("/metrics").text)
    promtool("check", "config", "--syntax-only", RULES / "prometheus.yml")
    promtool("check", "rules", RULES / "alerts.yml")


def test_of_the_alerts_only_the_refused_revision_fires_and_each_can(reader, tmp_path):
    lines = [line.rsplit(" ", 1) for line in reader.get("/metrics").text.splitlines() if line[0] != "#"]
    real = {series: f"{float(value):f}x420" for series, value in lines} | {'up{job="reconciler"}': "1x420"}
    team = '{group="default",parent="",project="team-a"}'
    changes = {
        'up{job="reconciler"}': "0x420",
        "reconciler_loop_timestamp_seconds": "0x420",
        'reconciler_nodes{phase="lost",pool="main"}': "1x420",
        'reconciler_nodes{phase="draining",pool="main"}': "1x420",
        f"reconciler_project_used_gpus{team}": "0x420",
        'reconciler_displacements_total{project="team-a",reason="reclaim"}': "0+1x420",
    }
    assert changes.keys() <= real.keys()
    alerts = [
        rule["alert"] for rule in yaml.safe_load((RULES / "alerts.yml").read_text())["groups"][0]["rules"]
    ]

    def case(series, firing):
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "400m", "exp_samples": samples}],
        }

    cases = [case(real, ["ReconcilerRepoNotApplied"]), case(real | changes, alerts)]
    (tmp_path / "cases.yml").write_text(
        yaml.safe_dump({"rule_files": [str(RULES / "alerts.yml")], "tests": cases})
    )
    promtool("test", "rules", tmp_path / "cases.yml")
