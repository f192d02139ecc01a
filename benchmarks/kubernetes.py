"""Times `plan --kubernetes` beside `kubectl get nodes,pods -A -o json`, on a control plane that it starts.

Run it from the project's top, as `python -m benchmarks.kubernetes`. It needs the programs that the tests need.
Half of the Pods are other people's, and half are jobs that it applies first. No scheduler or kubelet runs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import kube
from tests.support.cli import COMMAND, Lab, doc

CLIENTS = {
    "ours": "from reconciler.control.cluster import Kubernetes;"
    " from reconciler.backends.kubernetes import api, objects;"
    " found, _ = Kubernetes().api().list(api.NODES, objects.Node, {})",
    "kubernetes": "from kubernetes import client, config; config.load_kube_config();"
    " found = client.CoreV1Api().list_node().items",
    "lightkube": "import os, lightkube; from lightkube.resources.core_v1 import Node;"
    " config = lightkube.KubeConfig.from_file(os.environ['KUBECONFIG']);"
    " found = list(lightkube.Client(config, trust_env=False).list(Node, chunk_size=1000))",
}


def full_node(number: int) -> dict:
    """With as many labels, conditions and images as a kubelet and NVIDIA's discovery give a node."""
    labels = {f"feature.example.org/cpu-flag-{at}": "true" for at in range(30)}
    node = kube.node(f"gpu-{number}", labels=labels, gpus=8)
    calm = ("MemoryPressure", "DiskPressure", "PIDPressure")
    node["status"]["conditions"] += (
        {"type": each, "status": "False", "reason": f"No{each}"} for each in calm
    )
    node["status"]["images"] = [
        {"names": [f"example.org/app-{at}@sha256:{at:064}", f"example.org/app-{at}:1"], "sizeBytes": 1 << 30}
        for at in range(10)
    ]
    return node


def measure(command: list[str], lab: Lab) -> tuple[float, float, float] | None:
    """Wall seconds, processor seconds and peak megabytes; None if it fails."""
    began = time.monotonic()
    process = subprocess.Popen(command, cwd=lab.repo, env=lab.env, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    figures = time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    return None if process.returncode else figures


def report(name: str, figures: tuple[float, float, float] | None) -> None:
    shown = "{:6.1f} s wall {:6.1f} s processor {:6.0f} MB".format(*figures) if figures else "failed"
    print(f"{name:40} {shown}", flush=True)


def run(plane: kube.ControlPlane, lab: Lab, nodes: int, pods: int, rounds: int) -> None:
    def add_node(number: int) -> None:
        plane.post(kube.NODES, full_node(number))

    def add_guest(number: int) -> None:
        resources = {"cpu": str(1 + number % 4), "memory": "8Gi", "nvidia.com/gpu": str(number % 3)}
        plane.post(f"{kube.THEIRS}/pods", kube.guest(f"app-{number}", f"gpu-{number % nodes}", resources))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_node, range(nodes)))
        list(pool.map(add_guest, range(pods // 2)))
    lab.env["KUBECONFIG"] = str(plane.config)
    lab.remove("machines")
    lab.write("projects", *(doc("Project", f"team-{at}", quota=nodes // 10) for at in range(20)))
    for team in range(20):
        numbers = range(team, pods - pods // 2, 20)
        sizes = ({"gpus": 1 << number // 20 % 3, "cpu": 4} for number in numbers)
        jobs = (kube.job(f"j{at}", project=f"team-{team}", resources=size) for at, size in enumerate(sizes))
        lab.write(f"jobs/{team}", *jobs)
    report("the first apply --kubernetes", measure([*COMMAND, "apply", "--kubernetes", "--yes"], lab))
    count = plane.get("/api/v1/pods?limit=1")["metadata"]["remainingItemCount"] + 1
    print(f"{nodes:,} Nodes, {count:,} Pods; load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    for _ in range(rounds):
        kubectl = plane.kubectl_command("get", "nodes,pods", "-A", "-o", "json")
        report("kubectl get nodes,pods -A -o json", measure(kubectl, lab))
        report("plan --kubernetes", measure([*COMMAND, "plan", "--kubernetes"], lab))
    for name, script in CLIENTS.items():
        checked = f"{script}; assert len(found) == {nodes}"
        report(f"the Nodes, by the client: {name}", measure([sys.executable, "-c", checked], lab))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--pods", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        plane = kube.ControlPlane(Path(scratch))
        try:
            plane.start(for_tests=False)
            run(plane, Lab(Path(scratch)), options.nodes, options.pods, options.rounds)
        finally:
            plane.stop()


if __name__ == "__main__":
    main()
