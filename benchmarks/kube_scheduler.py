"""The planner's time for each of many separate jobs, beside kube-scheduler's own figure for the same Pods."""

import random
import ssl
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.bench import Bench, CheckFailed, check, expect
from benchmarks.clusters import CORES, GPU_TYPES, GPUS_A_NODE, MEMORY_GIB, idle_cluster, job, teams
from benchmarks.control_plane import PACKAGES, control_plane, create, missing_programs
from benchmarks.plans import Planning, PlanOutput
from benchmarks.repos import GeneratedDocument, Spec
from benchmarks.rows import Cost, Row, as_fast, without_peer
from tests.support import kube

ALGORITHM = "scheduler_scheduling_algorithm_duration_seconds"
ATTEMPTS = "scheduler_schedule_attempts_total"
_PATIENCE = 120  # seconds in which no Pod is tried


def run(bench: Bench) -> Iterator[Row]:
    nodes = 2 * bench.sized(2500, least=5)
    quotas = teams(bench.sized(100), nodes)
    jobs = separate_jobs(2 * nodes, list(quotas))
    repo = idle_cluster(bench, "kube-scheduler", nodes, quotas)
    repo.write_jobs(jobs)
    repo.commit()

    def all_start(plan: PlanOutput) -> None:
        expect("jobs that start", len(set(plan.started())), len(jobs))
        taken = Counter(node.partition("-")[0] for node, _ in plan.whole_gpus_taken())
        wanted = Counter(_gpu_type(each) for each in jobs for _ in range(each.spec["resources"]["gpus"]))
        expect("GPUs given out, by type", taken, wanted)

    planning = Planning(repo, all_start)
    (whole,) = bench.medians(planning.planner)
    ours = Cost(whole.wall / len(jobs), (whole.processor or 0) / len(jobs))
    work = f"the planner alone, for each of {len(jobs):,} separate jobs on {nodes:,} nodes"
    if missing := missing_programs("kube-scheduler"):
        yield without_peer(work, ours, missing, PACKAGES, planning.digest)
        return
    with control_plane(bench.folder("kube-scheduler/plane")) as plane:
        create(plane, kube.NODES, map(_node, range(nodes)))
        create(plane, f"{kube.THEIRS}/pods", map(_pod, jobs))
        peer = Cost(algorithm_time(plane, len(jobs)))
    version = bench.run(kube.program("kube-scheduler"), "--version").output.split()[-1].decode()
    yield as_fast(work, ours, f"kube-scheduler {version}, its algorithm", peer, 50, 200, planning.digest)


def separate_jobs(count: int, projects: Sequence[str]) -> list[GeneratedDocument]:
    """Of 36 kinds, and small: kube-scheduler spreads Pods, which would leave no whole node for a large one."""
    chance, jobs = random.Random(1), []
    for number in range(count):
        gpus, cpu, memory = (chance.choice(each) for each in ((1, 1, 2), (4, 8, 12), (16, 32, 64)))
        resources = {"gpus": gpus, "cpu": cpu, "memory": f"{memory}Gi"}
        constraints = [f"gpu={chance.choice(GPU_TYPES)}"]
        jobs.append(job(chance.choice(projects), f"j{number}", resources, constraints=constraints))
    return jobs


def algorithm_time(plane: kube.ControlPlane, pods: int) -> float:
    """The mean over all Pods, with its default settings.

    Those allow it 50 requests a second. Its algorithm doesn't wait for bindings, so it runs far ahead of them,
    and hardly shares the cores with the API server.
    """
    (port,) = kube.free_ports(1)
    certificates, log = plane.folder / "scheduler-certs", plane.folder / "kube-scheduler.log"
    command = [
        kube.program("kube-scheduler"),
        f"--kubeconfig={plane.admin_config}",
        "--leader-elect=false",
        f"--bind-address={kube.ADDRESS}",
        f"--secure-port={port}",
        f"--cert-dir={certificates}",
        "--authorization-always-allow-paths=/metrics",
    ]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        tried, deadline = 0, time.monotonic() + _PATIENCE
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(5)
            with suppress(OSError, httpx.TransportError):
                trust = ssl.create_default_context(cafile=certificates / "kube-scheduler.crt")
                page = httpx.get(f"https://{kube.ADDRESS}:{port}/metrics", verify=trust, trust_env=False)
                found = _metrics(page.raise_for_status().text)
                check(not found["failures"], "kube-scheduler found no room for a Pod")
                if found[f"{ALGORITHM}_count"] >= pods:
                    expect("Pods that kube-scheduler tried", found[f"{ALGORITHM}_count"], pods)
                    return found[f"{ALGORITHM}_sum"] / pods
                if found[f"{ALGORITHM}_count"] > tried:
                    tried, deadline = found[f"{ALGORITHM}_count"], time.monotonic() + _PATIENCE
        raise CheckFailed(f"kube-scheduler stopped after {tried:.0f} Pods: {log.read_text()[-500:]}")
    finally:
        process.kill()
        process.wait()


def _metrics(page: str) -> Counter[str]:
    """Summed over their labels. Parsing the whole page would take processor time from what is measured."""
    wanted = (line for line in page.splitlines(keepends=True) if line.startswith((ALGORITHM, ATTEMPTS)))
    found: Counter[str] = Counter()
    for family in text_string_to_metric_families("".join(wanted)):
        for name, labels, value, *_ in family.samples:
            failed = name == ATTEMPTS and labels["result"] != "scheduled"
            found["failures" if failed else name] += value
    return found


def _gpu_type(each: GeneratedDocument) -> str:
    return each.spec["constraints"][0].removeprefix("gpu=")


def _node(number: int) -> Spec:
    resources = {"cpu": str(CORES), "memory": f"{MEMORY_GIB}Gi", "nvidia.com/gpu": str(GPUS_A_NODE)}
    gpu_type = GPU_TYPES[number % len(GPU_TYPES)]
    return kube.node(f"{gpu_type}-{number // len(GPU_TYPES)}", resources, {"gpu": gpu_type}, gpus=GPUS_A_NODE)


def _pod(each: GeneratedDocument) -> Spec:
    asked = each.spec["resources"]
    limits = {"cpu": str(asked["cpu"]), "memory": asked["memory"], "nvidia.com/gpu": str(asked["gpus"])}
    pod = kube.guest(each.name, None, limits)
    pod["spec"]["nodeSelector"] = {"gpu": _gpu_type(each)}
    return pod
