import socket

import httpx
import pytest

from reconciler.server.limits import SMALL
from reconciler.wire.join import JOIN_PATH
from reconciler.wire.tokens import Token
from tests.support.guarded import UPLOAD_LIMIT, guarded_app, serving


class Door:
    def __init__(self, url, access, client):
        self.url, self.access, self.client = url, access, client
        self.tokens = {role: access.create_token(role) for role in ("read", "admin", "agent")}
        credential = Token.generate()
        access.join("gpu-0", credential.id, credential.digest)
        self.tokens["node"] = credential.text

    def post(self, path, token=None, **options):
        headers = {"Authorization": f"Bearer {self.tokens.get(token, token)}"} if token else {}
        return self.client.post(path, headers=headers, **options)

    def unfinished(self, head):
        """The status of a request whose body never comes."""
        with socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=30) as connection:
            connection.sendall(f"POST /upload HTTP/1.1\r\nHost: x\r\n{head}\r\n\r\n".encode())
            return int(connection.recv(4096).split()[1])


@pytest.fixture(scope="module")
def door(tmp_path_factory):
    app = guarded_app(tmp_path_factory.mktemp("state"))
    with serving(app) as url, httpx.Client(base_url=url, trust_env=False) as client:
        yield Door(url, app.state.access, client)


def test_each_role_opens_only_its_own_routes(door):
    statuses = {
        (have, need): door.post(f"/{need}", have).status_code for have in door.tokens for need in door.tokens
    }
    allowed = {(role, role) for role in door.tokens} | {("admin", "read")}
    assert statuses == {pair: 200 if pair in allowed else 403 for pair in statuses}


@pytest.mark.parametrize("token", [None, "hello", "rcn1.abc", "rcn2.abc", Token("0" * 12, "0" * 40).text])
def test_a_missing_or_wrong_token_is_told_why(door, token):
    answer = door.post("/read", token)
    assert (answer.status_code, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert set(answer.json()) == {"error", "hint"}


def test_revocation_and_expiry_take_effect_at_once(door):
    token = door.access.create_token("read", "brief")
    assert door.post("/read", token).status_code == 200
    door.access.revoke("brief")
    assert "was revoked" in door.post("/read", token).json()["error"]
    assert "has expired" in door.post("/read", door.access.create_token("read", "", 1e-6)).json()["error"]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("path", "token", "size", "status"),
    [
        ("/read", "read", SMALL, 200),
        ("/read", "admin", SMALL + 1, 413),
        ("/uploads", "admin", SMALL + 1, 413),
        ("/upload", "admin", UPLOAD_LIMIT, 200),
        ("/upload", "admin", UPLOAD_LIMIT + 1, 413),
        ("/upload", "read", SMALL + 1, 403),
        ("/upload", None, SMALL + 1, 401),
    ],
)
def test_bodies_are_limited(door, path, token, size, status, chunked):
    body = b"x" * size
    answer = door.post(path, token, content=iter([body[:1000], body[1000:]]) if chunked else body)
    assert answer.status_code == status
    assert answer.json() == size if status == 200 else answer.json()["error"]


def test_a_large_body_is_refused_unread_and_a_stalled_one_is_dropped(door):
    assert door.unfinished(f"Content-Length: {UPLOAD_LIMIT}") == 401
    assert door.unfinished("Content-Length: 10") == 408


@pytest.mark.parametrize(
    ("change", "status"),
    [({}, 204), ({"node": "gpu-0"}, 409), ({"node": "../x"}, 400), ({"id": "x"}, 400), ({"version": 2}, 400)],
)
def test_joining(door, change, status):
    credential = Token.generate()
    body = {"version": 1, "node": f"n{credential.id}", "id": credential.id, "digest": credential.digest}
    assert door.post(JOIN_PATH, "agent", json=body | change).status_code == status
    assert door.post("/node", credential.text).status_code == (200 if status == 204 else 401)


@pytest.mark.parametrize("body", [b"", b"[", b"\xff", b'{"x":' + b"[" * 50_000], ids=range(4))
def test_a_damaged_body_is_a_clear_error(door, body):
    answer = door.post(JOIN_PATH, "agent", content=body)
    assert (answer.status_code, answer.json()["error"][:22]) == (400, "can't read the request")
