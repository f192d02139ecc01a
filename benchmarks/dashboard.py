"""The dashboard over HTTP, on a large cluster that the real planner has filled.

The server runs in this process. The cluster is held in memory, as a server holds its agents' reports, and every
reading finds it changed.
"""

import socket
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import uvicorn
from msgspec.structs import replace

from benchmarks.bench import Bench, check
from benchmarks.clusters import cluster, mixed_jobs
from benchmarks.repos import GeneratedDocument
from benchmarks.rows import Row, duration
from reconciler.calendars import CALENDAR
from reconciler.control.backend_choice import empty_cluster
from reconciler.control.serving.controller import Controller
from reconciler.model.desired import AppliedRevision
from reconciler.model.events import LoggedEvent
from reconciler.model.log_summary import LogWindow
from reconciler.model.observed import Observed
from reconciler.model.samples import NodeSample
from reconciler.planning.options import StepOptions
from reconciler.planning.predict import predict
from reconciler.planning.step import advance
from reconciler.planning.world import World
from reconciler.repo.load import LoadedRepo, load
from reconciler.server.app import build_app
from reconciler.server.context import ServerContext
from reconciler.store.access import AccessStore

PAGES = {  # and what each has to show
    "/": "team-11",
    "/jobs": "team-0/",
    "/nodes?selector=site%3Dlab": "research-1",
    "/nodes/research-1": "team-",
    "/usage": "team-11",
    "/metrics": "team-11",
}


class Filled:
    """The reading half of a back end."""

    def __init__(self, loaded: LoadedRepo) -> None:
        desired, began = loaded.require(), time.time() - 3600
        world = World(desired, empty_cluster(desired), began, CALENDAR)
        self.log: list[LoggedEvent] = []
        while events := advance(world, StepOptions())[0]:
            self.log += (LoggedEvent(at, began, each) for at, each in enumerate(events, len(self.log) + 1))
            predict(world, events)
        self.state, self.target = world.observed(), world.target
        for name in list(self.state.nodes)[420::977]:
            self.state.nodes[name] = replace(self.state.nodes[name], ready=False)
        self._accepted = AppliedRevision(desired, loaded.revision, began)

    def accepted(self) -> AppliedRevision:
        return self._accepted

    def samples(self) -> dict[str, NodeSample]:
        return {}

    def attempted(self) -> None:
        return None

    def observe(self) -> Observed:
        records = self.state.records
        records.counters = replace(records.counters, serial=records.counters.serial + 1)
        return replace(self.state, at=time.time(), records=records.copy())

    def events(
        self, job: str = "", node: str = "", after: int = 0, limit: int | None = None, before: int = 0
    ) -> list[LoggedEvent]:
        found = [
            each
            for each in self.log[after : before - 1 if before else None]
            if job in ("", getattr(each.event, "job", "")) and node in ("", getattr(each.event, "node", ""))
        ]
        return found[-limit:] if limit else found

    def events_since(self, at: float) -> LogWindow:
        return LogWindow(self.log, truncated=False)


def run(bench: Bench) -> Iterator[Row]:
    is_this_one = bench.reconciler.parent.samefile(Path(sys.executable).parent)
    check(is_this_one, "its server runs in this process, so leave out --reconciler")
    nodes, jobs = bench.sized(5000, least=20), bench.sized(13_000, least=52)
    quotas = {f"team-{n}": bench.sized(1500 + 350 * n) for n in range(12)}
    repo = cluster(
        bench, "dashboard", nodes, quotas, {"research": {"labels": {"site": "lab"}}, "production": {}}
    )
    repo.write(
        "nodes",
        (
            GeneratedDocument("Node", f"research-{n}", {"state": "cordoned"})
            for n in range(2, nodes // 2, 311)
        ),
    )
    repo.write_jobs(mixed_jobs(jobs, list(quotas)))
    repo.commit()
    backend, access = Filled(load(repo.folder)), AccessStore(bench.folder("dashboard/state"))
    app = build_app(ServerContext(Controller(backend, "", print), None, lambda: backend, ""), access, None)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        serving = threading.Thread(target=server.run, args=([listener],), daemon=True)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        headers = {"Authorization": f"Bearer {access.create_token('read')}"}
        serving.start()
        try:
            with httpx.Client(base_url=address, headers=headers, timeout=120, trust_env=False) as client:
                yield from visit(bench, client, f"the dashboard, {nodes:,} nodes and {jobs:,} jobs")
        finally:
            server.should_exit = True
            serving.join()


def visit(bench: Bench, client: httpx.Client, subject: str) -> Iterator[Row]:
    def timed(path: str) -> tuple[float, int]:
        began = time.perf_counter()
        response = client.get(path)
        seconds = time.perf_counter() - began
        check(response.is_success and PAGES[path] in response.text, f"{path} doesn't show {PAGES[path]}")
        return seconds, response.num_bytes_downloaded

    def keep_open(_: int) -> list[float]:
        times = []
        for _ in range(bench.sized(12)):
            time.sleep(1.5 * min(1, bench.scale))
            times.append(timed("/")[0])
        return times

    for path in PAGES:
        (first, size), (again, _) = timed(path), timed(path)
        yield Row(
            f"{subject}: `{path}`", f"first {duration(first)}, again {duration(again)}; {size / 1000:.0f} kB"
        )
    readers = bench.sized(50, least=2)
    with ThreadPoolExecutor(readers) as pool:
        times = [each for page in pool.map(keep_open, range(readers)) for each in page]
    figures = f"median {duration(statistics.median(times))}, slowest {duration(max(times))}"
    yield Row(f"{subject}: {readers} open overviews", figures)
