"""A job with a large working folder is drained from one real agent to another, through a server that speaks TLS."""

import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from benchmarks.bench import Bench, expect
from benchmarks.clusters import pool
from benchmarks.daemons import daemon, until
from benchmarks.repos import GeneratedDocument, GeneratedRepo
from benchmarks.rows import Row, Threshold, duration
from reconciler.server.tls import fingerprint
from reconciler.store.access import AccessStore
from reconciler.wire.sync import HEARTBEAT
from tests.support.kube import ADDRESS

NODES = ("gpu-0", "gpu-1")
FILES = 8
TRAIN = """
if [ -e shard-1 ]; then
    touch resumed
    cksum shard-* > found
    cmp saved found && touch same
    touch checked
else
    for n in $(seq $FILES); do head -c $BYTES /dev/urandom > shard-$n; done
    cksum shard-* > saved
    sync
    touch ready
    sleep 3600
fi
"""
NOTING_HEARTBEATS = """
import os, sys, time
from reconciler.backends.agents.backend import AgentsBackend
from reconciler.cli.main import main

log, sync = open(sys.argv.pop(1), "w", buffering=1), AgentsBackend.sync
print(os.getpid(), file=log)

def noted(backend, node, *others, **options):
    print(node, time.time(), file=log)
    return sync(backend, node, *others, **options)

AgentsBackend.sync = noted
main()
"""
_MOST_GROWTH = 50e6


def run(bench: Bench) -> Iterator[Row]:
    size = bench.sized(2e9 / FILES) * FILES
    repo, folder, env = GeneratedRepo(bench, "move"), bench.folder("move"), bench.environment()
    variables = {"FILES": str(FILES), "BYTES": str(size // FILES)}
    job = {"project": "team", "command": TRAIN, "resources": {"gpus": 1}, "env": variables}
    repo.write("teams", [pool("gpu"), GeneratedDocument("Project", "team", {})])
    repo.write("nodes", [GeneratedDocument("Node", NODES[1], {"state": "drained"})])
    repo.write("jobs", [GeneratedDocument("Job", "train", job)])
    (hardware := folder / "hardware.yaml").write_text(
        GeneratedDocument("SimulatedNode", "gpu", {"gpus": 1}).text()
    )
    state, log, heartbeats = folder / "state", folder / "server.log", folder / "heartbeats"
    with ExitStack() as stack:
        agents = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-agents-")))
        agents.chmod(0o711)  # under root, the job runs as the agents' default user
        serve = "serve", repo.folder, "--state-dir", state, "--listen", f"{ADDRESS}:0", "--tls"
        stack.enter_context(daemon(log, env, bench.python, "-c", NOTING_HEARTBEATS, heartbeats, *serve))
        url = until(lambda: re.search(r"listening on (\S+)\n", log.read_text()), "the server")[1]
        joining = env | {
            "RECONCILER_TOKEN": AccessStore(state).create_token("agent", "", pin=fingerprint(state))
        }
        for name in NODES:
            flags = "--server", url, "--name", name, "--state-dir", agents / name, "--simulate", hardware
            stack.enter_context(
                daemon(folder / f"{name}.log", joining, bench.reconciler, "agent", "run", *flags)
            )

        def file_on(node: str, name: str) -> Callable[[], Path | None]:
            return lambda: next((agents / node).glob(f"work/team/train.*/{name}"), None)

        until(file_on(NODES[0], "ready"), "the job to write its folder")
        server = int(heartbeats.read_text().split()[0])
        before = _memory(server, "VmRSS")
        Path(f"/proc/{server}/clear_refs").write_text("5")  # its peak starts afresh
        repo.write("nodes", [GeneratedDocument("Node", NODES[0], {"state": "drained"})])
        until(lambda: "with its working folder from" in log.read_text(), "the move to begin")
        began = time.time()
        until(file_on(NODES[1], "resumed"), "the job to resume")
        ended, peak = time.time(), _memory(server, "VmHWM")
        until(file_on(NODES[1], "checked"), "the job to check its files")
        expect("the files arrived unchanged", bool(file_on(NODES[1], "same")()), True)
        time.sleep(2 * HEARTBEAT * min(bench.scale, 1))  # for the heartbeats that end the last gaps
        gap = _longest_gap(heartbeats, began, ended)

    took = ended - began
    yield Row(
        f"Move a working folder of {size / 1e9:g} GB, until the job runs again",
        f"{duration(took)}, {size / took / 1e6:,.0f} MB a second",
    )
    yield Row(
        "The server's memory meanwhile",
        f"{before / 1e6:,.0f} MB before, {peak / 1e6:,.0f} MB at the peak",
        must=(Threshold(f"grows by at most {_MOST_GROWTH / 1e6:g} MB", peak - before <= _MOST_GROWTH),),
    )
    yield Row(
        "The longest gap between two heartbeats of a node meanwhile",
        duration(gap),
        f"at rest: {HEARTBEAT:g} s",
        must=(Threshold(f"at most {1.25 * HEARTBEAT:g} s", gap <= 1.25 * HEARTBEAT),),
    )


def _memory(pid: int, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def _longest_gap(log: Path, began: float, ended: float) -> float:
    """As the server heard them, of those that overlap this time."""
    heard = defaultdict(list)
    for line in log.read_text().split("\n")[1:-1]:
        node, at = line.split()
        heard[node].append(float(at))
    gaps = (each for times in heard.values() for each in pairwise([*times, max(times[-1], ended)]))
    return max(end - start for start, end in gaps if end >= began and start <= ended)
