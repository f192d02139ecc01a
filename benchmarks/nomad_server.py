"""A real Nomad server on loopback. It has no client, so nothing probes the host: nodes are registered over RPC."""

import socket
import subprocess
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import msgpack
import psutil

from benchmarks.bench import Bench, CheckFailed, check
from benchmarks.clusters import CORES, GPU_TYPES, GPUS_A_NODE, MEMORY_GIB
from benchmarks.rows import Cost
from tests.support.kube import ADDRESS, free_ports

CONFIG = """
data_dir = "{folder}/data"
bind_addr = "{address}"
log_level = "ERROR"
disable_update_check = true
disable_anonymous_signature = true
ports {{ http = {http} rpc = {rpc} serf = {serf} }}
advertise {{ http = "{address}" rpc = "{address}" serf = "{address}" }}
server {{ enabled = true bootstrap_expect = 1 min_heartbeat_ttl = "1h" }}
client {{ enabled = false }}
consul {{ auto_advertise = false server_auto_join = false client_auto_join = false }}
"""
# A batch job is Nomad's fastest kind: it scores only two nodes for each allocation.
JOB = """
job "wide" {{
  type = "batch"
  constraint {{
    attribute = "${{meta.gpu}}"
    value     = "{gpu_type}"
  }}
  group "replicas" {{
    count = {replicas}
    task "train" {{
      driver = "exec"
      config {{ command = "/bin/true" }}
      resources {{
        cpu    = 1000
        memory = 1024
        device "nvidia/gpu" {{ count = 1 }}
      }}
    }}
  }}
}}
"""
_RPC_STREAM = b"\x01"
_WOULD_PLACE = 1  # the exit status of a plan that creates allocations


class NomadServer:
    def __init__(self, bench: Bench, folder: Path) -> None:
        self._bench, self._folder = bench, folder
        http, self._rpc, serf = free_ports(3)
        self._url = f"http://{ADDRESS}:{http}"
        self._env = bench.environment() | {"NOMAD_ADDR": self._url, "CHECKPOINT_DISABLE": "1"}
        config = folder / "server.hcl"
        config.write_text(CONFIG.format(folder=folder, address=ADDRESS, http=http, rpc=self._rpc, serf=serf))
        with (folder / "server.log").open("w") as log:
            self.process = psutil.Popen(
                ["nomad", "agent", "-config", config],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def version(self) -> str:
        return self._bench.run("nomad", "version", env=self._env).output.decode().splitlines()[0]

    def await_leader(self) -> None:
        """A new leader takes no node until it has made its first signing key."""
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                keys = httpx.get(f"{self._url}/.well-known/jwks.json", trust_env=False).raise_for_status()
                if keys.json()["keys"]:
                    return
            time.sleep(0.1)
        raise CheckFailed(f"Nomad didn't start: {(self._folder / 'server.log').read_text()[-500:]}")

    def register(self, nodes: int) -> None:
        version = self.version().split()[1].removeprefix("v")
        with socket.create_connection((ADDRESS, self._rpc), timeout=60) as link:
            link.sendall(_RPC_STREAM)
            replies = msgpack.Unpacker(link.makefile("rb", 0), raw=True)
            for number in range(nodes):
                request = {"Region": "global", "Node": _node(number, version)}
                link.sendall(
                    msgpack.packb({"ServiceMethod": "Node.Register", "Seq": number}) + msgpack.packb(request)
                )
                header, _ = next(replies), next(replies)
                check(not header[b"Error"], f"Nomad refused a node: {header}")

    def plan(self, replicas: int, gpu_type: str) -> Cost:
        """The processor time is the command's and the server's together."""
        path = self._folder / "job.hcl"
        path.write_text(JOB.format(replicas=replicas, gpu_type=gpu_type))
        before = self._processor_time()
        ran = self._bench.run("nomad", "job", "plan", "-no-color", path, env=self._env, status=_WOULD_PLACE)
        for claim in (f"({replicas} create)", "All tasks successfully allocated"):
            check(claim.encode() in ran.output, f"Nomad's plan lacks {claim!r}: {ran.output[-500:]!r}")
        return Cost(ran.cost.wall, (ran.cost.processor or 0) + self._processor_time() - before)

    def _processor_time(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system


@contextmanager
def nomad_server(bench: Bench, folder: Path, nodes: int) -> Iterator[NomadServer]:
    server = NomadServer(bench, folder)
    try:
        server.await_leader()
        server.register(nodes)
        yield server
    finally:
        server.process.kill()
        server.process.wait()


def _node(number: int, version: str) -> dict[str, object]:
    gpus = [{"ID": f"g{index}", "Healthy": True} for index in range(GPUS_A_NODE)]
    network = {"Mode": "host", "Device": "lo", "IP": ADDRESS, "CIDR": f"{ADDRESS}/32", "MBits": 1000}
    return {
        "ID": str(uuid.uuid4()),
        "SecretID": str(uuid.uuid4()),
        "Name": f"n{number}",
        "Datacenter": "dc1",
        "NodePool": "default",
        "Status": "ready",
        "SchedulingEligibility": "eligible",
        "Meta": {"gpu": GPU_TYPES[number % len(GPU_TYPES)]},
        "Attributes": {"kernel.name": "linux", "nomad.version": version, "driver.exec": "1"},
        "Drivers": {"exec": {"Detected": True, "Healthy": True}},
        "ReservedResources": {},
        "NodeResources": {
            "Cpu": {"CpuShares": CORES * 1000, "TotalCpuCores": 8, "ReservableCpuCores": list(range(8))},
            "Memory": {"MemoryMB": MEMORY_GIB * 1024},
            "Disk": {"DiskMB": 1 << 20},
            "Networks": [network],
            "Devices": [{"Vendor": "nvidia", "Type": "gpu", "Name": "gpu", "Instances": gpus}],
        },
    }
