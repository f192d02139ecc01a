"""A real server and real agents with simulated GPUs, over TLS on loopback, and users with tokens of their own."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import httpx

from benchmarks.bench import Bench
from benchmarks.clusters import CORES, GPUS_A_NODE, pool
from benchmarks.daemons import daemon, until
from benchmarks.repos import GeneratedDocument, GeneratedRepo
from reconciler.client.connection import call, connect
from reconciler.server.tls import fingerprint
from reconciler.store.access import AccessStore
from tests.support.kube import ADDRESS

PROJECT = "team"


class LiveCluster:
    def __init__(self, client: httpx.Client, environments: dict[str, dict[str, str]]) -> None:
        self._client = client
        self.environments = environments  # by user

    def get(self, path: str, **parameters: str) -> Any:
        return call(self._client, "GET", f"/api/v1/{path}", params=parameters).json()

    def is_idle(self) -> bool:
        return not self.get("jobs", state="pending,running,stopping")


@contextmanager
def live_cluster(bench: Bench, nodes: int, users: Sequence[str]) -> Iterator[LiveCluster]:
    repo, folder, env = GeneratedRepo(bench, "slurm"), bench.folder("slurm"), bench.environment()
    project = GeneratedDocument("Project", PROJECT, {"quota": nodes * GPUS_A_NODE, "members": list(users)})
    repo.write("teams", [pool("gpu"), project])
    repo.commit()
    machine = GeneratedDocument("SimulatedNode", "gpu", {"gpus": GPUS_A_NODE, "cpu": CORES})
    (hardware := folder / "hardware.yaml").write_text(machine.text())
    state, log = folder / "state", folder / "server.log"
    with ExitStack() as stack:
        serve = "serve", repo.folder, "--state-dir", state, "--listen", f"{ADDRESS}:0", "--tls"
        stack.enter_context(daemon(log, env, bench.reconciler, *serve))
        url = until(lambda: re.search(r"listening on (\S+)\n", log.read_text()), "the server")[1]
        access, pin = AccessStore(state), fingerprint(state)
        joining = env | {"RECONCILER_TOKEN": access.create_token("agent", "", pin=pin)}
        for name in (f"gpu-{number}" for number in range(nodes)):
            flags = "--server", url, "--name", name, "--state-dir", folder / name, "--simulate", hardware
            stack.enter_context(
                daemon(folder / f"{name}.log", joining, bench.reconciler, "agent", "run", *flags)
            )
        tokens = {user: access.create_token("user", user, pin=pin) for user in users}
        cluster = LiveCluster(
            stack.enter_context(connect(url, access.create_token("read", "", pin=pin))),
            {user: env | {"RECONCILER_SERVER": url, "RECONCILER_TOKEN": tokens[user]} for user in users},
        )
        until(lambda: "is applied" in log.read_text(), "the repo to be applied")
        until(
            lambda: sum(each["ready"] and bool(each["pool"]) for each in cluster.get("nodes")) == nodes,
            "the agents",
        )
        yield cluster
