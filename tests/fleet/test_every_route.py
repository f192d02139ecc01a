"""Every route of a real server, tried by every kind of caller. A route with no row in `ROUTES` fails the test."""

import base64
import json
from contextlib import closing
from typing import NamedTuple

import httpx
import msgspec
import pytest
from fastapi.routing import iter_route_contexts
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from reconciler.control.inspecting import reads
from reconciler.model.jobs import Launch, Request, run_hash
from reconciler.server.app import build_app
from reconciler.server.context import ServerContext
from reconciler.wire import relay
from reconciler.wire.streams import Connect, Exec, ReadFolder, StreamRequest
from reconciler.wire.tokens import Token
from tests.support.cli import doc, eventually, job
from tests.support.fleet import LiveFleet, project

pytestmark = pytest.mark.xdist_group("every-route")

PRIVATE = "hush"  # in every command, variable, output and faulty line below
API = "/api/v1"

# owner and mate are members of team-a, and outsider of team-b.
ADMIN = {"admin"}
OWNER = ADMIN | {"owner"}
MEMBERS = OWNER | {"mate"}
READERS = ADMIN | {"read"}
INSIDERS = MEMBERS | READERS
PEOPLE = INSIDERS | {"outsider"}
PLANNERS = PEOPLE | {"plan"}
ANYONE = PLANNERS | {"agent", "node", "nobody", "revoked"}


class Try(NamedTuple):
    """Those who are `allowed` get this status. All others get 401 or 403."""

    allowed: set[str]
    status: int = 200
    url: str = ""  # by default, the route's path
    body: object = None


def new_job(name, **flags):
    return {"uid": name, "flags": {"project": "team-a", "name": name, "command": ["true"], **flags}}


def opening(operation, name):
    return relay.Opening(f"team-a/{name}", 0, operation)


_MOUNTS = job("new", image="python", mounts=[{"source": "/etc", "target": "/host"}])
MOUNTING = base64.b64encode(json.dumps(_MOUNTS).encode()).decode()  # not among the project's `allowedMounts`

# A request that would change the cluster names something that isn't there, and so gets 400 once it is let in.
ROUTES = {
    "GET /healthz": [Try(ANYONE)],
    "HEAD /healthz": [Try(ANYONE)],
    "GET /openapi.json": [Try(PEOPLE)],
    "GET /metrics": [Try(READERS)],
    "GET /api/process/cluster/list": [Try(READERS)],
    "POST /api/v1/webhook": [Try(set())],  # it takes a signature, and no token
    **{f"GET {API}/{name}": [Try(PLANNERS)] for name in ("whoami", "snapshot", "applied", "history")},
    **{
        f"GET {API}/{name}": [Try(PEOPLE)]
        for name in (
            "status",
            "overview",
            "nodes",
            "pools",
            "labels",
            "jobs",
            "events",
            "job-events",
            "top",
            "usage",
        )
    },
    "GET /api/v1/explain": [
        Try(PEOPLE, url=f"{API}/explain?name={name}")
        for name in ("mine", "repo", "refused", "missing", "edited", "no-secret", "team-c/held", "gpu-1")
    ]
    + [Try(PEOPLE, 400, f"{API}/explain?name=team-c/not-applied")],
    "GET /api/v1/logs": [Try(INSIDERS, url=f"{API}/logs?job={name}") for name in ("mine", "team-a/repo")],
    "GET /api/v1/ending": [Try(INSIDERS, url=f"{API}/ending?job=missing&attempt=1")],
    "GET /api/v1/waiting": [Try(PEOPLE, url=f"{API}/waiting?job=team-a/refused")],
    "GET /api/v1/job-progress": [Try(PEOPLE, url=f"{API}/job-progress?name=team-a/missing")],
    "POST /api/v1/uploads/{project}": [Try(MEMBERS, url=f"{API}/uploads/team-a", body={})],
    "POST /api/v1/run/check": [
        Try(MEMBERS, body=new_job("new")),
        Try(ADMIN, body=new_job("new") | {"fileName": "job.yaml", "file": MOUNTING}),
    ],
    "POST /api/v1/run": [Try(MEMBERS, 400, body=new_job("repo"))],
    "POST /api/v1/cancel": [
        Try(OWNER, body={"names": ["team-a/finished"]}),
        Try(MEMBERS, body={"names": ["team-a/missing"]}),
    ],
    "POST /api/v1/retry": [
        Try(OWNER, body={"names": ["team-a/mine"]}),
        Try(MEMBERS, body={"names": ["team-a/repo"]}),
    ],
    "WS /api/v1/streams": [
        Try(OWNER, body=opening(Exec(("true",)), "mine")),
        Try(MEMBERS, body=opening(Exec(("true",)), "repo")),
        Try(OWNER, 400, body=opening(Connect("none"), "mine")),
        Try(MEMBERS, 400, body=opening(Connect("none"), "repo")),
        Try(MEMBERS, body=opening(ReadFolder("."), "mine")),
    ],
    "POST /api/v1/apply": [Try(ADMIN, 400, body={})],
    "GET /api/v1/progress": [Try(ADMIN)],
    "PUT /api/v1/cordons/{node}": [Try(ADMIN, 400, f"{API}/cordons/none")],
    "DELETE /api/v1/cordons/{node}": [Try(ADMIN, 400, f"{API}/cordons/none")],
    "DELETE /api/v1/nodes/{node}/faults": [Try(ADMIN, 400, f"{API}/nodes/none/faults")],
    "DELETE /api/v1/nodes/{node}": [Try(ADMIN, 400, f"{API}/nodes/none")],
    "GET /api/v1/old-folders": [Try(ADMIN)],
    "POST /api/v1/old-folders/remove": [Try(ADMIN, body={"folders": []})],
    "POST /api/v1/tokens": [Try(ADMIN, body={"version": 1, "role": "admin"})],
    "GET /api/v1/tokens": [Try(ADMIN)],
    "DELETE /api/v1/tokens/{which}": [Try(ADMIN, 400, f"{API}/tokens/none")],
    "GET /api/v1/secrets": [Try(ADMIN)],
    "PUT /api/v1/secrets/{project}/{name}": [
        Try(ADMIN, 204, f"{API}/secrets/team-a/key", {"version": 1, "value": "a value"})
    ],
    "DELETE /api/v1/secrets/{project}/{name}": [Try(ADMIN, 400, f"{API}/secrets/team-a/none")],
    "POST /api/v1/agent/join": [Try({"agent"}, 400, body={})],
    "POST /api/v1/agent/sync": [Try({"node"}, 400, body={})],
    "POST /api/v1/agent/{action}": [],  # only on a server that takes no agents, where it answers 404 to all
    # The caller `node` has none of the jobs, so it may fetch nothing of theirs.
    "GET /api/v1/agent/uploads/{project}/{digest}": [
        Try(set(), url=f"{API}/agent/uploads/team-a/{'0' * 64}")
    ],
    "WS /api/v1/agent/streams": [
        Try(set(), body=StreamRequest("gpu-0", "team-a/mine", 1, 1, 0, ReadFolder(".")))
    ],
    "WS /api/v1/agent/streams/{id}": [Try({"node"}, 404, f"{API}/agent/streams/none")],
    "GET /sign-in": [Try(set())],  # the form, which is sent with 401
    "POST /sign-in": [Try(set())],  # it reads the form's token alone; see the test of signing in
    "POST /sign-out": [Try(ANYONE, 303)],
    "GET /static/{name}": [Try(ANYONE, url="/static/base.css")],
    **{f"GET {page}": [Try(PEOPLE)] for page in ("/", "/jobs", "/nodes", "/usage", "/calendar")},
    "GET /events": [Try(PEOPLE, url=f"/events?kind={kind}") for kind in ("", "failed", "all")],
    "GET /nodes/{name}": [Try(PEOPLE, url="/nodes/gpu-1")],
    "GET /jobs/{project}/{name}": [
        Try(PEOPLE, url=f"/jobs/team-a/{name}")
        for name in ("mine", "refused", "missing", "no-secret", "removed")
    ],
    "GET /jobs/{project}/{name}/output": [Try(INSIDERS, url="/jobs/team-a/mine/output")],
    "GET /jobs/{project}/{name}/download": [Try(INSIDERS, url="/jobs/team-a/mine/download")],
    **{  # `ask` gives a serial that no job has
        f"POST /jobs/{{project}}/{{name}}/{action}": [
            Try(OWNER, 400, f"/jobs/team-a/mine/{action}"),
            Try(MEMBERS, 400, f"/jobs/team-a/repo/{action}"),
        ]
        for action in ("cancel", "retry")
    },
}
TRIES = [(route, each) for route, tries in ROUTES.items() for each in tries]
MINE = ["sh", "-c", "echo hush-output; sleep 600"]


def write_projects(fleet, members):
    ours = project("team-a", quota=8, members=members, allowedMounts=[])
    others = project("team-b", members=["outsider"]), project("team-c", paths=["team-c"])
    fleet.write("projects", ours, *others)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Jobs that run, failed, were refused, edited and removed; a hook that failed; a project that is held back."""
    with closing(LiveFleet(tmp_path_factory.mktemp("fleet"))) as fleet, httpx.Client(trust_env=False) as http:
        fleet.http, fleet.tokens = http, tokens_of(fleet)
        write_projects(fleet, ["owner", "mate"])
        hooks = {"setup": ["sh", "-c", "echo hush-output; exit 3"], "reset": ["true"]}
        broken = doc("GpuPolicy", "broken", schedule="share", hooks=hooks)
        other = doc("NodePool", "other", nodes=["gpu-1"], gpuPolicy="broken")
        fleet.write("pools", doc("NodePool", "main", nodes=["gpu-0"]), broken, other)
        source = {"repo": f"{fleet.top}/hush-repo"}  # it is missing, and git's message is stored
        fleet.write(
            "jobs",
            job("repo", command=MINE, env={"KEY": "hush"}),
            job("refused", source=source),
            job("missing", command=["hush-program"]),
            job("no-secret", secrets={"KEY": "hush-name"}),
        )
        fleet.write(
            "edited", job("edited", command=["hush-program"]), job("removed", command=["hush-program"])
        )
        fleet.write("team-c/jobs", job("held", "team-c", suspend=True))
        fleet.serve(fleet.repo), fleet.agent("gpu-0", gpus=8), fleet.agent("gpu-1")
        fleet.until_states(edited="failed", removed="failed", missing="failed")
        for body in (new_job("mine", command=MINE, env=["KEY=hush"]), new_job("finished")):
            assert ask(fleet, "owner", "POST", f"{API}/run", body)[0] == 200
        fleet.write("edited", job("edited", suspend=True))
        fleet.write("team-c/jobs", job("held", "team-c", timeout="hush-typo"))
        fleet.until_states(mine="running", repo="running", finished="succeeded", edited="suspended")
        fleet.until("nodes", "phase", {"gpu-1": "failed"})
        for url in ("status", "events?job=refused", "events?job=no-secret", "logs?job=mine"):
            eventually(lambda url=url: PRIVATE in ask(fleet, "admin", "GET", f"{API}/{url}")[1])
        eventually(lambda: PRIVATE in ask(fleet, "admin", "GET", "/")[1])  # the shared view has caught up
        yield fleet


def tokens_of(fleet):
    tokens = {role: fleet.token(role) for role in ("admin", "read", "plan", "agent")}
    tokens |= {name: fleet.token("user", name) for name in ("owner", "mate", "outsider")}
    revoked, node = fleet.token("user", "owner"), Token.generate()
    fleet.access.revoke(Token.parse(revoked).id)
    fleet.access.join("elsewhere", node.id, node.digest)
    return tokens | {"revoked": revoked, "node": node.text, "nobody": ""}


def ask(fleet, caller, method, url, body=None):
    """The status and the text of the answer."""
    headers = {"Authorization": f"Bearer {token}"} if (token := fleet.tokens[caller]) else {}
    if method == "WS":
        return ask_for_stream(fleet.url.replace("http", "ws") + url, headers, body)
    headers["Job-Serial"] = "0"
    response = fleet.http.request(method, fleet.url + url, headers=headers, json=body, timeout=60)
    if url.startswith(f"{API}/logs") and response.is_success:
        return 200, base64.b64decode(response.json()["data"]).decode()
    return response.status_code, response.text


def ask_for_stream(url, headers, first_message):
    """A refusal after the handshake is given the status that it would have over HTTP."""
    try:
        with connect(url, additional_headers=headers, proxy=None) as socket:
            socket.send(msgspec.json.encode(first_message))
            end = json.loads(socket.recv(60)[1:])
    except InvalidStatus as refusal:
        return refusal.response.status_code, ""
    return 403 if end.get("cause") == "forbidden" else 400 if end.get("error") else 200, str(end)


def test_every_route_has_a_row():
    found = set()
    for agents in (object(), None):
        app = build_app(ServerContext(None, None, None, ""), None, agents)
        for route in iter_route_contexts(getattr(app, "_app", app).routes):
            found |= {
                f"{method} {route.path or route.original_route.path}" for method in route.methods or ["WS"]
            }
    assert found ^ ROUTES.keys() == set()


@pytest.mark.parametrize(
    ("route", "tried"), TRIES, ids=[f"{route} {at}" for at, (route, _) in enumerate(TRIES)]
)
def test_who_may_use_a_route(fleet, route, tried):
    method, path = route.split()
    answers = {each: ask(fleet, each, method, tried.url or path, tried.body) for each in sorted(ANYONE)}
    outcomes = {each: "refused" if status in (401, 403) else status for each, (status, _) in answers.items()}
    assert outcomes == {each: tried.status if each in tried.allowed else "refused" for each in ANYONE}, (
        answers
    )
    assert {
        each: text for each, (_, text) in answers.items() if PRIVATE in text and each not in INSIDERS
    } == {}


@pytest.mark.parametrize(
    "url",
    [
        *(
            f"{API}/{read}"
            for read in ("jobs", "events", "job-events", "explain?name=missing", "logs?job=mine")
        ),
        *("/jobs", "/jobs/team-a/missing", "/jobs/team-a/removed", "/jobs/team-a/mine/output"),
        *("/events?kind=failed", "/jobs/team-a/mine/download"),
    ],
)
def test_a_member_sees_what_an_outsider_does_not(fleet, url):
    assert PRIVATE in ask(fleet, "mate", "GET", url)[1]


def test_no_hash_confirms_a_guess_at_a_submitted_command(fleet):
    stored = json.loads(ask(fleet, "outsider", "GET", f"{API}/snapshot")[1])["records"]["submissions"]
    shown = stored["team-a/finished"]["job"]
    request = msgspec.convert(shown["terms"]["request"], Request)
    assert shown["runHash"] not in {run_hash(Launch(("true",)), request, 1, run) for run in (0, 1)}


def test_a_new_read_is_closed_to_users(monkeypatch):
    def later(view) -> str:
        return "anything"

    monkeypatch.setattr(reads, "READS", {})
    assert reads.read(later).roles == reads.cached_read(later).roles == ("read",)


@pytest.mark.parametrize("caller", sorted(ANYONE))
def test_signing_in_gives_a_session_what_its_token_may(fleet, caller):
    with httpx.Client(base_url=fleet.url, trust_env=False) as browser:
        signed_in = browser.post("/sign-in", data={"token": fleet.tokens[caller]}).status_code == 303
        assert signed_in == browser.get("/jobs").is_success == (caller in PEOPLE)
        assert browser.get("/jobs/team-a/mine/output").is_success == (caller in INSIDERS)
        assert browser.get(f"{API}/jobs").status_code == 401


def test_a_member_who_is_removed_loses_access_at_once_and_no_job(fleet):
    def has_access():
        return json.loads(ask(fleet, "owner", "GET", f"{API}/whoami")[1])["projects"] == ["team-a"]

    assert PRIVATE in ask(fleet, "owner", "GET", "/jobs")[1]
    write_projects(fleet, ["mate"])
    try:
        eventually(lambda: not has_access())
        for route, tried in TRIES:
            method, path = route.split()
            status, text = ask(fleet, "owner", method, tried.url or path, tried.body)
            assert (status not in (401, 403), PRIVATE in text) == ("outsider" in tried.allowed, False), route
        mine = fleet.views("jobs")["mine"]
        assert (mine["state"], mine["attempt"], mine["owner"]) == ("running", 1, "owner")
    finally:
        write_projects(fleet, ["owner", "mate"])
        eventually(has_access)
