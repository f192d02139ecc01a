"""One declaration gives a read its route, its description and its client. The server runs in this process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from reconciler.backends.local import LocalBackend
from reconciler.client.connection import Refused
from reconciler.client.service import RemoteService
from reconciler.control.backend_choice import Location
from reconciler.control.inspecting import reads
from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.control.serving.controller import Controller
from reconciler.model.value import Value
from reconciler.server import view_cache
from reconciler.server.app import build_app
from reconciler.server.context import ServerContext
from reconciler.store.access import AccessStore
from tests.support.cli import job
from tests.support.guarded import serving


class IdleNode(Value, frozen=True):
    name: str
    free_gpus: float


def idle_nodes(view: ClusterView, at_least: reads.Count = 1) -> list[IdleNode]:
    """The nodes with so many free GPUs."""
    found = [IdleNode(each.name, each.gpus - each.gpus_used) for each in view.read(reads.nodes)]
    return [each for each in found if each.free_gpus >= at_least]


@pytest.fixture
def applied(lab):
    """One of the two GPUs of gpu-0 is in use. The test may add `idle_nodes` to the table."""
    lab.write("jobs", job("a1"))
    lab.apply()
    yield lab
    reads.READS.pop("idle-nodes", None)


@contextmanager
def clients(lab):
    """Plain HTTP, and our client. Both have a read token."""

    def backend():
        return LocalBackend(lab.state, "lab")

    access = AccessStore(lab.state)
    token = access.create_token("read")
    app = build_app(ServerContext(Controller(backend(), "", print), None, backend, ""), access, None)
    headers = {"Authorization": f"Bearer {token}"}
    with serving(app) as url, httpx.Client(base_url=url, headers=headers, trust_env=False) as http:
        yield http, RemoteService(url, token)


def test_a_read_that_is_declared_once_is_answered_locally_over_http_and_by_the_client(applied):
    added = reads.read(idle_nodes)
    assert ClusterView(Location(applied.repo, applied.state)).read(added, 2) == [IdleNode("gpu-1", 2)]
    with clients(applied) as (http, client):
        assert http.get("/api/v1/idle-nodes?at_least=2").json() == [{"name": "gpu-1", "freeGpus": 2}]
        assert client.read(added) == [IdleNode("gpu-0", 1), IdleNode("gpu-1", 2)]
        assert client.read(added, 2) == client.read(added, at_least=2) == [IdleNode("gpu-1", 2)]
        with pytest.raises(Refused, match="at_least: Input should be greater than or equal to 0"):
            client.read(added, -1)
        assert http.get("/api/v1/idle-nodes", headers={"Authorization": ""}).status_code == 401
        document = http.get("/openapi.json").json()
    route = document["paths"]["/api/v1/idle-nodes"]["get"]
    assert route["description"] == "The nodes with so many free GPUs."
    assert [(x["name"], x["schema"]["default"], x["schema"]["minimum"]) for x in route["parameters"]] == [
        ("at_least", 1, 0)
    ]
    result = route["responses"]["200"]["content"]["application/json"]["schema"]
    assert result["items"] == {"$ref": "#/components/schemas/IdleNode"}
    assert document["components"]["schemas"]["IdleNode"]["required"] == ["name", "freeGpus"]


@pytest.mark.parametrize(("declare", "idle_later"), [(reads.read, []), (reads.cached_read, ["gpu-1"])])
def test_only_a_cached_read_may_be_out_of_date(applied, monkeypatch, declare, idle_later):
    monkeypatch.setattr(view_cache, "_SHORTEST_LIFE", 3600)
    added = declare(idle_nodes)
    with clients(applied) as (_, client):
        assert [each.name for each in client.read(added, 2)] == ["gpu-1"]
        applied.write("more", job("b1", "team-b", resources={"gpus": 2}))
        applied.apply()
        assert [each.name for each in client.read(added, 2)] == idle_later


def test_no_page_waits_for_the_usage_of_a_long_period(applied, monkeypatch):
    reading, may_end, real = threading.Event(), threading.Event(), LocalBackend.events_since

    def events_since(backend, at):
        if at < backend.now() - 365 * 86400:
            reading.set()
            may_end.wait()
        return real(backend, at)

    monkeypatch.setattr(LocalBackend, "events_since", events_since)
    with clients(applied) as (http, _), ThreadPoolExecutor(1) as threads:
        long = threads.submit(http.get, "/usage?since=9999d", timeout=120)
        try:
            assert reading.wait(60)
            assert all("team-a" in http.get(each, timeout=30).text for each in ("/", "/usage", "/metrics"))
        finally:
            may_end.set()
        assert "team-a" in long.result().text


def test_the_routes_and_parameters_that_clients_rely_on_are_there(applied):
    with clients(applied) as (http, _):
        paths = http.get("/openapi.json").json()["paths"]
    released = {
        "events": ["job", "node", "limit"],
        "explain": ["name"],
        "logs": ["job", "attempt", "replica", "offset", "follow"],
        "nodes": ["selector"],
        "status": ["fetch"],
        "usage": ["seconds"],
        "top": ["job"],
        "jobs": ["project", "mine", "state"],
    } | {name: [] for name in ("applied", "job-events", "labels", "overview", "pools", "snapshot")}
    routes = {name: paths[f"/api/v1/{name}"]["get"] for name in released}
    assert {
        name: [x["name"] for x in each.get("parameters", ())] for name, each in routes.items()
    } == released
