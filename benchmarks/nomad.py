"""`plan --observed` of one wide job, beside `nomad job plan` of the same job on the same nodes."""

import shutil
from collections.abc import Iterator

from benchmarks.bench import Bench, check, expect
from benchmarks.clusters import GPU_TYPES, GPUS_A_NODE, idle_cluster, job
from benchmarks.nomad_server import nomad_server
from benchmarks.plans import Planning, PlanOutput
from benchmarks.rows import Cost, Row, as_fast, without_peer


def run(bench: Bench) -> Iterator[Row]:
    half = bench.sized(2500)
    yield wide_job(bench, "nomad-wide", 2 * half, 4 * half, must=1.5, aim=4)
    half = bench.sized(500)
    yield wide_job(bench, "nomad-full", 2 * half, GPUS_A_NODE * half, must=3, aim=6)


def wide_job(bench: Bench, name: str, nodes: int, replicas: int, must: float, aim: float) -> Row:
    repo = idle_cluster(bench, name, nodes, {"team": nodes * GPUS_A_NODE})
    resources, wanted = {"gpus": 1, "cpu": 1, "memory": "1Gi"}, GPU_TYPES[0]
    repo.write("job", [job("team", "wide", resources, replicas=replicas, constraints=[f"gpu={wanted}"])])
    repo.commit()

    def all_are_placed(plan: PlanOutput) -> None:
        expect("actions", len(plan.actions), 1)
        taken = plan.whole_gpus_taken()
        expect("replicas placed", len(taken), replicas)
        check(all(node.startswith(wanted) for node, _ in taken), "a replica is on a node that doesn't match")

    def plan_as_text() -> Cost:
        """Text, as Nomad's is. It leaves out most placements, so those are checked in the JSON."""
        ran = bench.run(*repo.plan_command())
        check(b"1 job to start" in ran.output, f"plan printed {ran.output[-200:]!r}")
        return ran.cost

    checked = Planning(repo, all_are_placed)
    checked.command()
    work = (
        f"`plan --observed`: one job of {replicas:,} one-GPU replicas on {nodes:,} nodes, half of which match"
    )
    if not shutil.which("nomad"):
        return without_peer(work, *bench.medians(plan_as_text), ["nomad"], "nomad", checked.digest)
    with nomad_server(bench, bench.folder(f"{name}/nomad"), nodes) as server:
        ours, peer = bench.medians(plan_as_text, lambda: server.plan(replicas, wanted))
        return as_fast(work, ours, server.version(), peer, must, aim, checked.digest)
