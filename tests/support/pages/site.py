"""The cluster that the checks share, and a browser's page on it.

Pool    Nodes           What runs there
main    gpu-0, gpu-1    team-a's a1 to a4, and every job that has no GPU; `next` waits for LONG_JOB
spot    spot-0          vision's busy and notebook, whose use is known; three projects' jobs have failed there
        LONG_NODE       sweeps/old
spare   spare-0         vision/steady, which isn't preemptible
"""

import sys
from contextlib import closing, contextmanager

from reconciler.client.connection import connect
from tests.support import cli
from tests.support.cli import doc
from tests.support.dashboard import watched_page
from tests.support.fleet import LiveFleet, project

OTHER_LOOPBACK = "127.0.0.77"
LONG_NODE, LONG_JOB = "spot-" + "x" * 55, "y" * 60
LONG_PROJECT, LONG_PERSON = "a-project-with" + "-a-long-name" * 3, "ann.with.a.long.name@example.org"
GPUS = {"gpu-0": 2, "gpu-1": 2, "spare-0": 1, "spot-0": 2, LONG_NODE: 4}
LOAD = {"busy": 90, "notebook": 0}  # in percent; any other job's is unknown
SECRET = "a-secret-value"  # team-a's `key`

_SERVICE = """
import os, socket, sys
listener = socket.create_server((sys.argv[1], int(os.environ["PORT_HTTP"])))
print("listening", flush=True)
while True:
    with listener.accept()[0] as peer:
        peer.recv(65536)
        peer.sendall(b"HTTP/1.0 200 OK\\r\\nContent-Type: text/plain\\r\\n\\r\\nserved")
"""
_GANG = r"""
[ $NODE_RANK = 0 ] && exec sleep 600
sleep 1; printf 'bar 10%%\rbar 99%%\n\033]0;title\007\033[31mout of memory\033[0m\n'; exit 3
"""
_SLOW_TO_STOP = "trap 'until [ -e {} ]; do sleep 0.1; done; exit' TERM; sleep 600 & wait"
_HURRIED_TIMERS = "{ const set = setTimeout; window.setTimeout = (call, delay = 0) => set(call, delay / 5); }"
_HIDE = "() => { Object.defineProperty(document, 'hidden', { value: true }); }"
# A check would spend much of its time waiting for the folder to be quiet, and for the pages' view to expire.
_HURRIED_SERVER = """
from reconciler.cli.main import main
from reconciler.control.serving import repo_follower
from reconciler.server import view_cache
repo_follower._QUIET_SECONDS /= 5
view_cache._SHORTEST_LIFE /= 5
main()
"""


def on_rack(rack):
    return {"constraints": [f"rack={rack}"], "tolerations": ["aside"]}


class Site:
    """A subclass starts a back end with the nodes of `GPUS`."""

    host = OTHER_LOOPBACK  # where jobs' ports are
    is_simulated = offers_a_token = True
    odd_label = "12:30"  # a value that no selector can hold
    job_spec = {}
    project = staticmethod(project)

    def __init__(self, fleet):
        self.fleet, self.page = fleet, None
        self.may_stop = fleet.top / "may-stop"  # a1 to a4 take until this file exists to stop

    def job(self, name, *arguments, **spec):
        return cli.job(name, *arguments, **self.job_spec, **spec)

    def serve(self, flag, first=""):
        """`first` is Python for the server to run as it starts."""
        self.fleet.serve(self.fleet.repo, flag, command=[sys.executable, "-c", first + _HURRIED_SERVER])

    def sign_in(self, role, name=""):
        self.page.request.get(f"/sign-in?token={self.fleet.token(role, name)}", max_redirects=0)

    def download(self):
        with self.page.expect_download() as download:
            self.page.get_by_role("link", name="Download").click()
        return download.value.path().read_bytes()

    def write_spare_pool(self, *others, **spec):
        aside = {"taints": ["aside:NoSchedule"], "quotaGroup": "spare", "labels": {"rack": "spare"}}
        self.fleet.write("spare", doc("NodePool", "spare", nodes=["spare-*"], **aside, **spec), *others)

    def write_spot_pool(self, *others, **spec):
        aside = {"taints": ["aside:NoSchedule"], "quotaGroup": "spot", "labels": {"zone": "far"}}
        self.fleet.write("spot", doc("NodePool", "spot", nodes=["spot-*"], **aside, **spec), *others)

    def write_projects(self, **spec):
        self.fleet.write(
            "projects",
            self.project("team-a", quota=1, members=["ana"], **spec),
            self.project("team-b", quota=3, **spec),
            self.project("sweeps", quota={"spot": 4}, **spec),
            self.project(LONG_PROJECT, quota=0, members=[LONG_PERSON]),
            doc("Reservation", LONG_JOB, project=LONG_PROJECT, gpus=1, start="2100-01-01", end="2100-01-02"),
        )

    def write_vision(self, *others, **spec):
        self.fleet.write("vision", self.project("vision", quota={"spot": 2, "spare": 1}, **spec), *others)

    def write_repo(self):
        fleet, window = self.fleet, {"window": {"cron": "0 22 * * 6", "duration": "6h"}}
        fleet.write(
            "nodes",
            doc("NodePool", LONG_JOB, nodes=["none-*"], rollout=window),
            doc("Node", "spot-0", labels={"rack": "r1", "backup": self.odd_label}),
            doc("Node", LONG_NODE, labels={"rack": "r2"}),
        )
        self.write_projects()
        self.write_spot_pool()
        self.write_spare_pool()
        self.write_vision()

    def start_jobs(self):
        job, slow = self.job, _SLOW_TO_STOP.format(self.may_stop)
        fails = {"command": "echo private words; sleep 1; exit 1", "resources": {}, **on_rack("r1")}
        running = [
            *(job(f"a{n}", command=slow, gracePeriod="10m") for n in range(1, 5)),
            job("web", command=[sys.executable, "-Sc", _SERVICE, self.host], resources={}, ports=["http"]),
            job(LONG_JOB, LONG_PROJECT, resources={}, timeout="72h"),
            *(job(name, "vision", **on_rack("r1")) for name in LOAD),
            job("old", "sweeps", **on_rack("r2")),
            job("steady", "vision", preemptible=False, **on_rack("spare")),
        ]
        failing = [
            job("gang", command=_GANG, resources={}, replicas=2),
            *(job(f"broken-{n}", name, **fails) for n, name in enumerate(("team-b", "vision", "sweeps"))),
        ]
        self.fleet.write("steady", running[-1])
        self.fleet.write(
            "jobs", *running[:-1], *failing, job("next", LONG_PROJECT, resources={}, after=[LONG_JOB])
        )
        self.fleet.until_states(
            **{each["metadata"]["name"]: "running" for each in running},
            **{each["metadata"]["name"]: "failed" for each in failing},
        )

    def set_secret(self):
        with connect(self.fleet.url, self.fleet.token("admin")) as admin:
            admin.put("/api/v1/secrets/team-a/key", json={"version": 1, "value": SECRET}).raise_for_status()

    def check(self, check):
        self.page.set_viewport_size({"width": 1280, "height": 720})
        self.sign_in("read")
        self._faults.clear()
        try:
            check(self, self.page)
        finally:
            self.page.evaluate(_HIDE)  # or it would go on asking; to leave it takes longer
        assert not self._faults

    @classmethod
    @contextmanager
    def running(cls, browser, top, *arguments):
        """The arguments are for `start`. The page's timers run at five times their speed."""
        with closing(LiveFleet(top)) as fleet:
            site = cls(fleet)
            site.write_repo()
            site.start(*arguments)
            site.set_secret()
            site.start_jobs()
            with watched_page(browser, fleet) as (site.page, site._faults):
                site.page.add_init_script(_HURRIED_TIMERS)
                yield site


_SIMULATED_LOAD = [{"jobs": name, "utilisation": f"{percent}%"} for name, percent in LOAD.items()]


class LocalSite(Site):
    host = "127.0.0.1"

    def start(self):
        nodes = (doc("SimulatedNode", name, gpus=gpus, load=_SIMULATED_LOAD) for name, gpus in GPUS.items())
        self.fleet.write("machines", *nodes)
        self.serve("--local")


class TlsSite(Site):
    def start(self):
        self.serve("--tls")
        for name, gpus in GPUS.items():
            self.fleet.agent(name, "--address", self.host, gpus=gpus, load=_SIMULATED_LOAD, wait=False)
        self.fleet.until("nodes", "ready", dict.fromkeys(GPUS, True))
