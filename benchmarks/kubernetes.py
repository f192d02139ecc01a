"""`plan --kubernetes` on a real control plane, beside `kubectl get nodes,pods -A -o json`.

Half of the Pods are other people's, and half are jobs that it applies first. No scheduler or kubelet runs.
"""

import json
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

from benchmarks.bench import Bench, expect
from benchmarks.clusters import GPUS_A_NODE, job, pool, projects
from benchmarks.control_plane import PACKAGES, control_plane, create, missing_programs
from benchmarks.plans import PlanOutput
from benchmarks.repos import GeneratedRepo, Spec
from benchmarks.rows import Cost, Row, as_long, without_peer
from tests.support import kube

OUR_LISTING = (
    "from reconciler.control.backend_choice import KubernetesTarget;"
    " from reconciler.backends.kubernetes import api, objects;"
    " found, _ = KubernetesTarget().api().list(api.NODES, objects.KubeNode, {})"
)
OTHER_LISTINGS = {
    "kubernetes": "from kubernetes import client, config; config.load_kube_config();"
    " found = client.CoreV1Api().list_node().items",
    "lightkube": "import os, lightkube; from lightkube.resources.core_v1 import Node;"
    " config = lightkube.KubeConfig.from_file(os.environ['KUBECONFIG']);"
    " found = list(lightkube.Client(config, trust_env=False).list(Node, chunk_size=1000))",
}


def full_node(number: int) -> Spec:
    """With as many labels, conditions and images as a kubelet and NVIDIA's discovery give a node."""
    labels = {f"feature.example.org/cpu-flag-{at}": "true" for at in range(30)}
    node = kube.node(f"gpu-{number}", labels=labels, gpus=GPUS_A_NODE)
    calm = ("MemoryPressure", "DiskPressure", "PIDPressure")
    node["status"]["conditions"] += (
        {"type": each, "status": "False", "reason": f"No{each}"} for each in calm
    )
    node["status"]["images"] = [
        {"names": [f"example.org/app-{at}@sha256:{at:064}", f"example.org/app-{at}:1"], "sizeBytes": 1 << 30}
        for at in range(10)
    ]
    return node


def guest(number: int) -> Spec:
    resources = {"cpu": str(1 + number % 4), "memory": "8Gi", "nvidia.com/gpu": str(number % 3)}
    return kube.guest(f"app-{number}", f"gpu-{number}", resources)


def one_job_a_node(bench: Bench, nodes: int) -> GeneratedRepo:
    repo = GeneratedRepo(bench, "kubernetes")
    repo.write("pools", [pool("gpu")])
    repo.write("projects", projects({f"team-{at}": nodes // 10 for at in range(20)}))
    sizes = ({"gpus": 1 << number // 20 % 3, "cpu": 4} for number in range(nodes))
    repo.write_jobs([job(f"team-{at % 20}", f"j{at}", size, image="job") for at, size in enumerate(sizes)])
    repo.commit()
    return repo


def run(bench: Bench) -> Iterator[Row]:
    nodes = bench.sized(5000, least=20)
    work = f"`plan --kubernetes -o json`: {nodes:,} Nodes and {2 * nodes:,} Pods"
    if missing := missing_programs():
        yield without_peer(work, "", missing, PACKAGES)
        return
    repo = one_job_a_node(bench, nodes)
    with control_plane(bench.folder("kubernetes/plane")) as plane:
        create(plane, kube.NODES, map(full_node, range(nodes)))
        create(plane, f"{kube.THEIRS}/pods", map(guest, range(nodes)))

        def env() -> dict[str, str]:
            return bench.environment() | {"KUBECONFIG": str(plane.config)}

        def plan() -> Cost:
            ran = bench.run(*repo.plan_command("--kubernetes", "-o", "json"), env=env())
            planned = PlanOutput(ran.output)
            expect("actions and waiting jobs, once applied", (planned.actions, planned.pending), ([], []))
            return ran.cost

        def kubectl() -> Cost:
            ran = bench.run(*plane.kubectl_command("get", "nodes,pods", "-A", "-o", "json"))
            expect("Nodes and Pods", len(json.loads(ran.output)["items"]), 3 * nodes)
            return ran.cost

        def listing(python: object, script: str) -> Cost:
            ran = bench.run(python, "-I", "-c", f"{script}; print(len(found))", env=env())
            expect("Nodes listed", int(ran.output), nodes)
            return ran.cost

        applied = bench.run(bench.reconciler, "apply", repo.folder, "--kubernetes", "--yes", env=env())
        ours, peer = bench.medians(plan, kubectl)
        yield as_long(work, ours, "`kubectl get nodes,pods -A -o json`", peer)
        first = f"the first `apply --kubernetes`: {nodes:,} Nodes labelled, {nodes:,} Pods created; one run"
        yield Row(first, str(applied.cost))
        for library, script in OTHER_LISTINGS.items():
            work = f"listing {nodes:,} Nodes, start-up included"
            if find_spec(library):
                sides = partial(listing, bench.python, OUR_LISTING), partial(listing, sys.executable, script)
                ours, peer = bench.medians(*sides)
                yield as_long(work, ours, f"the models of `{library}`", peer)
            else:
                yield Row(work, "", problem=f"NO PEER: run `pip install {library}`")
