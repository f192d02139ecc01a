"""The machines, projects and jobs that several benchmarks share."""

import random
from collections.abc import Mapping, Sequence

from benchmarks.bench import Bench
from benchmarks.repos import GeneratedDocument, GeneratedRepo, Spec

GPUS_A_NODE = 8
CORES, MEMORY_GIB = 128, 1024
GPU_TYPES = ("h100", "a100")


def job(project: str, name: str, resources: Spec, **more: object) -> GeneratedDocument:
    command = ["python", "train.py", f"--name={name}"]
    return GeneratedDocument(
        "Job", name, {"project": project, "command": command, "resources": resources, **more}
    )


def teams(count: int, nodes: int) -> dict[str, int]:
    """Equal quotas, which add up to the cluster."""
    return {f"team-{n}": nodes * GPUS_A_NODE // count for n in range(count)}


def mixed_jobs(count: int, owners: Sequence[str]) -> list[GeneratedDocument]:
    chance, jobs = random.Random(1), []
    for number in range(count):
        gpus = chance.choice((1, 1, 1, 2, 4, 8))
        resources = {"gpus": gpus, "cpu": gpus * chance.choice((4, 8)), "memory": f"{gpus * 64}Gi"}
        jobs.append(job(chance.choice(owners), f"j{number}", resources, priority=chance.randrange(3)))
    return jobs


def cluster(
    bench: Bench, name: str, nodes: int, quotas: Mapping[str, int], pools: Mapping[str, Spec]
) -> GeneratedRepo:
    """Nodes of eight GPUs, named after their pool, and spread evenly over the pools."""
    repo = GeneratedRepo(bench, name)
    machine = {"gpus": GPUS_A_NODE, "cpu": CORES, "memory": f"{MEMORY_GIB}Gi"}
    counts = {pool: len(range(at, nodes, len(pools))) for at, pool in enumerate(pools)}
    repo.write(
        "machines",
        (GeneratedDocument("SimulatedNode", p, {"count": n, **machine}) for p, n in counts.items()),
    )
    repo.write("pools", (pool(name, **spec) for name, spec in pools.items()))
    repo.write("projects", projects(quotas))
    return repo


def projects(quotas: Mapping[str, int]) -> list[GeneratedDocument]:
    return [GeneratedDocument("Project", name, {"quota": gpus}) for name, gpus in quotas.items()]


def pool(name: str, **spec: object) -> GeneratedDocument:
    return GeneratedDocument("NodePool", name, {"nodes": [f"{name}-*"], **spec})


def idle_cluster(bench: Bench, name: str, nodes: int, quotas: Mapping[str, int]) -> GeneratedRepo:
    """Already applied. Half of its nodes have each of the two values of the label `gpu`."""
    repo = cluster(bench, name, nodes, quotas, {each: {"labels": {"gpu": each}} for each in GPU_TYPES})
    repo.settle()
    repo.forget_machines()
    return repo


def policy_change(
    bench: Bench, name: str, nodes: int, quotas: Mapping[str, int], jobs: Sequence[GeneratedDocument]
) -> GeneratedRepo:
    """The jobs are applied, and a commit takes their pool from cgpu to share, a node at a time."""
    repo = cluster(bench, name, nodes, quotas, {"gpu": {"gpuPolicy": "old"}})
    policies = {"old": "cgpu", "new": "share"}
    repo.write(
        "policies",
        (GeneratedDocument("GpuPolicy", name, {"schedule": each}) for name, each in policies.items()),
    )
    repo.write_jobs(jobs)
    repo.settle()
    repo.forget_machines()
    repo.write("pools", [pool("gpu", gpuPolicy="new", rollout={"maxUnavailable": 1})])
    repo.commit()
    return repo


def gang_arrival(bench: Bench, name: str, nodes: int, replicas: int, owed_nodes: int) -> GeneratedRepo:
    """One-GPU jobs fill the cluster, and a commit adds a gang of whole nodes to a project that is owed some."""
    gpus, owed = nodes * GPUS_A_NODE, owed_nodes * GPUS_A_NODE
    repo = cluster(bench, name, nodes, {"small": gpus - owed, "large": owed}, {"gpu": {}})
    repo.write_jobs([job("small", f"j{n}", {"gpus": 1}) for n in range(gpus)])
    repo.settle()
    repo.forget_machines()
    repo.write("gang", [job("large", "gang", {"gpus": GPUS_A_NODE}, replicas=replicas)])
    repo.commit()
    return repo
