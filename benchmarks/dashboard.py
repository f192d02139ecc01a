"""Times the dashboard over HTTP, on 5,000 nodes and 40,000 GPUs that the real planner has filled.

The cluster is held in memory, as a server holds its agents' reports, and every reading finds it changed.
Usage: python benchmarks/dashboard.py [--stay]    (--stay prints a link, and serves until Ctrl-C)
"""

import socket
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import uvicorn
from msgspec.structs import replace
from planner import cluster, mixed_jobs

from reconciler.control.serving import Controller
from reconciler.model.desired import Accepted, NodeSettings, Pool, Revision
from reconciler.model.events import LoggedEvent
from reconciler.planning.options import Options
from reconciler.planning.predict import predict
from reconciler.planning.step import advance
from reconciler.planning.world import World
from reconciler.server.app import build_app
from reconciler.server.dashboard.sessions import sign_in_link
from reconciler.server.parts import Parts
from reconciler.store.access import Access

PAGES = ("/", "/jobs", "/nodes?selector=rack%3Dr7", "/nodes/gpu-7", "/usage", "/metrics")


class Filled:
    """The reading half of a back end."""

    def __init__(self) -> None:
        quotas = {f"team-{n}": 1500 + 350 * n for n in range(12)}
        desired, observed = cluster(5000, quotas, mixed_jobs(13_000, range(12)))
        pools = {"research": Pool("research", ("gpu-?", "gpu-??", "gpu-???", "gpu-[12]???"))}
        pools["production"] = Pool("production", ("gpu-[34]???",))
        closed = {f"gpu-{n}": NodeSettings(state="cordoned") for n in range(130, 5000, 611)}
        desired, began = replace(desired, pools=pools, nodes=closed), time.time() - 3600
        world, self.log = World(desired, observed, began), []
        while events := advance(world, Options())[0]:
            self.log += (LoggedEvent(at, began, each) for at, each in enumerate(events, len(self.log) + 1))
            predict(world, events)
        self.state, self.target = world.observed(), world.target
        for name in (f"gpu-{n}" for n in range(420, 5000, 977)):
            self.state.nodes[name] = replace(self.state.nodes[name], ready=False)
        self._accepted = Accepted(desired, Revision("/cluster", "4f2a9c1e"), began)

    def accepted(self):
        return self._accepted

    def attempted(self):
        return None

    def observe(self):
        records = self.state.records
        records.counters = replace(records.counters, serial=records.counters.serial + 1)
        return replace(self.state, at=time.time(), records=records.copy())

    def events(self, job="", node="", after=0, limit=None):
        found = [
            each
            for each in self.log[after:]
            if job in ("", getattr(each.event, "job", "")) and node in ("", getattr(each.event, "node", ""))
        ]
        return found[-limit:] if limit else found


def main() -> None:
    backend = Filled()
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        access, address = Access(Path(folder)), f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = build_app(Parts(Controller(backend, "", print), None, lambda: backend, ""), access, None)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        if "--stay" in sys.argv:
            print(sign_in_link(access, address), flush=True)
            server.run([listener])
            return
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        headers = {"Authorization": f"Bearer {access.create_token('read')}"}
        with httpx.Client(base_url=address, headers=headers, timeout=120, trust_env=False) as client:
            measure(client)


def measure(client: httpx.Client) -> None:
    def timed(path: str) -> tuple[float, int]:
        began = time.perf_counter()
        response = client.get(path).raise_for_status()
        return time.perf_counter() - began, response.num_bytes_downloaded

    def keep_open(_: int) -> list[float]:
        return [time.sleep(1.5) or timed("/")[0] for _ in range(12)]

    for path in PAGES:
        seconds, size = timed(path)
        print(f"{path:28} first {seconds:5.2f} s, again {timed(path)[0]:5.2f} s, {size / 1000:4.0f} kB")
    with ThreadPoolExecutor(50) as pool:
        times = [each for page in pool.map(keep_open, range(50)) for each in page]
    print(f"50 open overviews: median {statistics.median(times):.2f} s, slowest {max(times):.2f} s")


if __name__ == "__main__":
    main()
