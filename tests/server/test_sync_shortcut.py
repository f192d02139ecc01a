"""A sync that goes past FastAPI's routing is answered as one that goes through it."""

import asyncio
import time

import httpx
import msgspec
import pytest

from reconciler.backends.agents.backend import AgentsBackend
from reconciler.control.serving.controller import Controller
from reconciler.model.hardware import Hardware
from reconciler.model.node_reports import NodeReport
from reconciler.server.agent_routes import BODY_LIMITS
from reconciler.server.app import build_app
from reconciler.server.context import ServerContext
from reconciler.server.limits import SMALL
from reconciler.store import access_file
from reconciler.store.access import AccessStore
from reconciler.wire import sync
from reconciler.wire.join import SYNC_PATH
from reconciler.wire.tokens import Token

REQUEST = sync.SyncRequest(sync.VERSION, "s", 1, NodeReport(Hardware(1000, 1 << 30)))
BODY = msgspec.json.encode(REQUEST)
NEWER = msgspec.json.encode(msgspec.structs.replace(REQUEST, version=sync.VERSION + 1))
LARGEST = BODY_LIMITS[SYNC_PATH].size


class AgentsServer:
    def __init__(self, folder):
        self.access, self.agents, credential = (
            AccessStore(folder),
            AgentsBackend(folder, "lab"),
            Token.generate(),
        )
        self.access.join("gpu-0", credential.id, credential.digest)
        self.tokens = {"node": credential.text, "admin": self.access.create_token("admin")}
        parts = ServerContext(Controller(self.agents, "", print), None, lambda: self.agents, "")
        self.shortcut = build_app(parts, self.access, self.agents)

    def post(self, token, body, *, routed=False):
        async def post():
            app = self.shortcut._app if routed else self.shortcut
            headers = {"Authorization": f"Bearer {self.tokens.get(token, token)}"} if token else {}
            transport = httpx.ASGITransport(app, raise_app_exceptions=False)
            async with httpx.AsyncClient(transport=transport, base_url="http://server") as client:
                return await client.post(SYNC_PATH, content=body, headers=headers)

        return asyncio.run(post())

    def refusal(self, token, body):
        """Its status, which has the same headers and body both ways."""
        short, long = (self.post(token, body, routed=routed) for routed in (False, True))
        assert (short.status_code, short.headers, short.json()) == (
            long.status_code,
            long.headers,
            long.json(),
        )
        return short.status_code


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return AgentsServer(tmp_path_factory.mktemp("state"))


@pytest.mark.parametrize(
    ("token", "body", "size", "status"),
    [
        (None, BODY, 0, 401),
        ("hello", BODY, 0, 401),
        (Token("0" * 12, "0" * 40).text, BODY, 0, 401),
        ("admin", BODY, 0, 403),
        (None, BODY, SMALL + 1, 401),
        ("node", BODY, LARGEST + 1, 413),
        ("node", b"[", 0, 400),
        ("node", NEWER, 0, 400),
    ],
    ids=range(8),
)
def test_a_bad_sync_is_refused(server, token, body, size, status):
    assert server.refusal(token, body.ljust(size)) == status


def test_a_node_may_send_a_large_report(server):
    assert server.post("node", BODY.ljust(LARGEST)).status_code == 200


def test_a_failure_of_the_server_is_not_shown(server, monkeypatch):
    monkeypatch.setattr(server.agents, "sync", None)
    assert server.refusal("node", BODY) == 500


def test_a_stalled_body_is_dropped(server, monkeypatch):
    async def stalled():
        yield BODY[:10]
        await asyncio.Event().wait()

    monkeypatch.setattr(server.shortcut._limited, "_patience", 0.01)
    assert server.post("node", stalled()).status_code == 408


def test_a_recalled_grant_is_still_revoked_by_another_process_and_still_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(access_file, "_COARSEST_CLOCK", 0.05)
    server = AgentsServer(tmp_path)
    brief = server.access.create_token("read", "", 600)
    time.sleep(0.06)
    assert [server.post(each, BODY).status_code for each in ("node", brief)] == [200, 403]
    assert all(server.access.recall(Token.parse(each)) for each in (server.tokens["node"], brief))
    server.access.clock = lambda: time.time() + 601
    assert "has expired" in server.post(brief, BODY).json()["error"]
    AccessStore(tmp_path).revoke("gpu-0")
    assert "was revoked" in server.post("node", BODY).json()["error"]
