"""Each field reaches the desired state with the value that was meant."""

import random

import msgspec
import pytest
import yaml

from reconciler.model.desired import Cluster, DesiredState, FairShare, NodeSettings, Project
from reconciler.model.hardware import GIB, GpuLink
from reconciler.model.jobs import Launch, Request, Terms
from reconciler.model.policy import Maintenance, Policy, Rollout
from reconciler.model.selector_syntax import parse_selector
from reconciler.model.taints import Taint, Toleration
from reconciler.repo.load import load
from tests.repo.helpers import EXAMPLE, doc, job, pool, write


def test_job(repo):
    text = job(
        "env: {B: 2, A: 1}",
        "workdir: /data",
        "ports: [metrics, http]",
        "resources: {gpus: 2, cpu: 500m, memory: 16GB}",
        "replicas: 4",
        "sameLabel: fabric",
        "constraints: [c=3, a=1]",
        "matchLabels: {b: 2}",
        "requiredLabels: [a=1, d=4]",
        "tolerations: [spot=true, {operator: Exists, effect: NoExecute}]",
        "toleratedTaints: [{key: x}, spot=true]",
        "priority: -5",
        "preemptible: no",
        "restart: on-failure",
        "maxRetries: 0",
        "timeout: 1h30m",
        "checkpointEvery: 30m",
        "gracePeriod: 0s",
        "suspend: True",
    )
    loaded = repo(job=text).require().jobs["team/j"]
    tolerations = (Toleration("", None, "NoExecute"), Toleration("spot", "true"), Toleration("x", ""))
    constraints = parse_selector("a=1,b=2,c=3,d=4", {})
    request = Request(gpus=2, cpu=500, memory=16 * 10**9)
    assert loaded.terms == Terms(request, 4, "fabric", constraints, tolerations, -5, False, 5400, 1800)
    assert loaded.launch == Launch(("train",), {"A": "1", "B": "2"}, "/data", ("http", "metrics"))
    assert (loaded.restart, loaded.max_retries, loaded.grace_period, loaded.suspend) == (
        "on-failure",
        0,
        0,
        True,
    )


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("{}", Request()),
        ("{gpuMemory: 8Gi}", Request(1, gpu_memory=8 * GIB)),
        ("{gpuMemory: 46%, gpus: 2}", Request(2, gpu_memory_share=460_000)),
        ("{gpuMemory: 1Gi, gpuCompute: 30}", Request(1, gpu_memory=GIB, gpu_compute=300_000)),
        ("{migProfile: 1g.10gb}", Request(1, mig_profile="1g.10gb")),
    ],
)
def test_resources(repo, typed, meant):
    assert repo(job=job(f"resources: {typed}")).require().jobs["team/j"].terms.request == meant


def test_a_string_command_is_run_by_sh(repo):
    desired = repo(job=doc("Job", "j", "project: team", "command: true")).require()
    assert desired.jobs["team/j"].launch.command == ("sh", "-c", "true")


@pytest.mark.parametrize(
    ("edit", "runs_again"),
    [
        *((edit, True) for edit in ("env: {A: 1}", "workdir: /x", "ports: [a]", "replicas: 2", "run: 2")),
        ("resources: {cpu: 1}", True),
        *((edit, False) for edit in ("priority: 1", "constraints: a", "timeout: 1h", "env: {}", "run: 1")),
        ("checkpointEvery: 30m", False),
    ],
)
def test_what_makes_a_job_run_again(repo, edit, runs_again):
    before, after = (repo(job=text).require().jobs["team/j"] for text in (job(), job(edit)))
    assert (before.run_hash != after.run_hash) == runs_again


def test_matrix(repo):
    small = repo(job=job("matrix: {SEED: [1], LR: [0.10, 1e-3]}", "env: {A: b}", "maxParallel: 2")).require()
    assert list(small.jobs) == ["team/j-lr-0.10-seed-1", "team/j-lr-1e-3-seed-1"]
    first = small.jobs["team/j-lr-0.10-seed-1"]
    assert first.launch.env == {"A": "b", "LR": "0.10", "SEED": "1"}
    assert (first.matrix, first.max_parallel) == ("team/j", 2)
    grown = repo(job=job("matrix: {LR: [5, 1e-3, 0.10], SEED: [2, 1]}", "env: {A: b}", "maxParallel: 2"))
    assert {name: grown.require().jobs[name] for name in small.jobs} == small.jobs
    assert grown.inventory.jobs["team/j-lr-5-seed-2"].document.file.name == "job.yaml"


def test_matrix_names_never_collide(repo):
    values = ["x", "x-b-x", "x/y", "x y", "x-y", "", "é", "-x", "x" * 200, "x" * 201]
    jobs = repo(job=job(f"matrix: {{A: {values}, B: {values}}}")).require().jobs.values()
    assert len(jobs) == 100
    assert all(len(each.name) <= 128 and not set(each.name) & set("/ é") for each in jobs)


def test_stored_names_and_hashes_never_change(repo):
    desired = repo(job=job("matrix: {M: [a/b]}"), node=doc("SimulatedNode", "n", "gpus: 1")).require()
    assert {name: each.run_hash for name, each in desired.jobs.items()} == {
        "team/j-m-a-b--0f27b7e90b5c": "ed9bc7367c20d2f7da97"
    }
    assert desired.machines["n"].hardware.gpus[0].uuid == "GPU-4dc1da48-fd61-0547-d186-d33e4b3b643a"


def test_cluster(repo):
    spec = ("backend: agents", "labels: {r: eu}", "policyLabels: {schedule: mode}")
    text = doc("Cluster", "lab", *spec, "jobDefaults: {constraints: [t=job], tolerations: [t]}")
    desired = repo(cluster=text, job=job()).require()
    defaults = (parse_selector("t=job", {}), (Toleration("t"),))
    assert desired.cluster == Cluster("lab", "agents", {"r": "eu"}, *defaults, schedule_label="mode")
    assert desired.jobs["team/j"].terms == Terms(Request())


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("{maxWorkLost: 0.5}", FairShare(max_work_lost=1800)),
        ("{maxWorkLost: 2}", FairShare(max_work_lost=7200)),
        ("{maxWorkLost: 1h30m}", FairShare(max_work_lost=5400)),
        ("{maxWorkLost: 0, patience: 0}", FairShare(0, 0)),
        ("{patience: 2h, halfLife: 7d}", FairShare(3600, 7200, 7 * 86400)),
    ],
)
def test_fair_share(repo, typed, meant):
    assert repo(cluster=doc("Cluster", "lab", f"fairShare: {typed}")).require().cluster.fair_share == meant


@pytest.mark.parametrize("typed", ["null", "{}", "{maxWorkLost: 1, patience: 1d, halfLife: null}"])
def test_a_repo_with_default_fair_share_keeps_the_hash_that_earlier_releases_stored(repo, typed):
    desired = repo(cluster=doc("Cluster", "lab", f"fairShare: {typed}"), job=job("timeout: 1h")).require()
    assert desired.content_hash == "5c7d0f50117736cb04f5"


def test_policies(repo):
    policies = (
        repo(
            a=doc(
                "GpuPolicy",
                "a",
                "schedule: cgpu",
                "hooks: {setup: [s], reset: [r], verify: [v], timeout: 1m}",
            ),
            b=doc(
                "GpuPolicy",
                "b",
                "schedule: core_mem",
                "placement: spread",
                "computePolicy: 0",
                "migProfiles: []",
            ),
            c=doc("GpuPolicy", "c", "schedule: mig", "migProfiles: [1g.10gb, 3g.40gb, 1g.20gb]"),
        )
        .require()
        .policies
    )
    assert policies == {
        "a": Policy("a", "cgpu", "binpack", 5, (), ("s",), ("r",), ("v",), 60),
        "b": Policy("b", "core_mem", "spread", 0),
        "c": Policy("c", "mig", mig_profiles=("3g.40gb", "1g.20gb", "1g.10gb")),
    }


def test_pools_inherit_labels_and_taints(repo):
    main = (
        repo(
            top=doc("NodePool", "top", "labels: {a: 1, b: 1}", "taints: [t=1:NoSchedule, u:NoExecute]"),
            mid=doc("NodePool", "mid", "extends: top", "labels: {b: 2, c: 2}"),
            pool=pool(
                "extends: mid",
                "labels: {c: 3}",
                "taints: [{key: t, value: true, effect: NoSchedule}]",
                "quotaGroup: big",
                "maintenance: {id: 580, run: [upgrade, 580]}",
                "rollout: {maxUnavailable: 25%, drainTimeout: 2h, onTimeout: evict, ignoreProcesses: [Xorg]}",
            ),
        )
        .require()
        .pools["main"]
    )
    assert (main.labels, main.label_origins) == ({"a": "1", "b": "2", "c": "3"}, {"a": "top", "b": "mid"})
    assert main.taints == (Taint("t", "true", "NoSchedule"), Taint("u", "", "NoExecute"))
    assert (main.quota_group, main.maintenance) == ("big", Maintenance("580", ("upgrade", "580")))
    assert main.rollout == Rollout(1, 250_000, 7200, "evict", ("Xorg",))


def test_nodes_and_machines(repo):
    spec = (
        "count: 2",
        "gpus: 2",
        "labels: {gpu.schedule: cgpu}",
        "gpuLinks: [{gpus: [1, 0], bandwidth: 600}]",
    )
    desired = repo(
        node=doc("Node", "main-0", "disabledGpus: [GPU-ab, 1]", "state: drained"),
        machines=doc("SimulatedNode", "main", *spec) + doc("SimulatedNode", "cpu"),
    ).require()
    assert desired.nodes == {"main-0": NodeSettings(disabled_gpus=(1, "GPU-ab"), state="drained")}
    assert list(desired.machines) == ["cpu", "main-0", "main-1"]
    hardware = desired.machines["main-1"].hardware
    assert (hardware.cpu, hardware.memory, hardware.simulated) == (64_000, 512 * GIB, True)
    assert hardware.links == (GpuLink((0, 1), 600),)
    assert len({gpu.uuid for each in desired.machines.values() for gpu in each.hardware.gpus}) == 4


def test_departments(repo):
    projects = (
        repo(
            big=pool("quotaGroup: big", name="big"),
            top=doc("Project", "top", "minRuntime: 1m", "limit: 8"),
            mid=doc("Project", "mid", "parent: top", "quota: 5", "limit: {big: 3}"),
            a=doc(
                "Project", "a", "parent: mid", "quota: {default: 0.5, big: 2}", "weight: 0", "minRuntime: 0s"
            ),
        )
        .require()
        .projects
    )
    quota = {"big": 2_000_000, "default": 5_000_000}
    assert projects["top"] == Project("top", quota=quota, limit=8_000_000, min_runtime=60)
    assert projects["mid"] == Project("mid", "top", quota, group_limits={"big": 3_000_000}, min_runtime=60)
    assert projects["a"] == Project("a", "mid", {"big": 2_000_000, "default": 500_000}, weight=0)


def test_equal_terms_are_one_object(repo):
    jobs = repo(a=job("constraints: a,b", name="a"), b=job("constraints: [b, a]", name="b")).require().jobs
    assert jobs["team/a"].terms is jobs["team/b"].terms


def test_the_example_is_clean_and_survives_storage():
    loaded = load(EXAMPLE)
    assert loaded.diagnostics == ()
    assert msgspec.json.decode(msgspec.json.encode(loaded.desired), type=DesiredState) == loaded.desired


def test_file_names_and_every_order_mean_nothing(tmp_path):
    def shuffled(value):
        if not isinstance(value, dict):
            return value
        return {key: shuffled(value[key]) for key in chance.sample(list(value), len(value))}

    texts = [path.read_text() for path in sorted(EXAMPLE.rglob("*.yaml"))]
    texts += [doc("NodePool", "t", "labels: {site: a, fabric: b}"), doc("NodePool", "u", "extends: t")]
    documents = [each for text in texts for each in yaml.load_all(text, yaml.BaseLoader)]
    for each in documents:
        each["spec"].pop("paths", None)
    encodings = set()
    for seed in range(4):
        chance = random.Random(seed)
        files = {f"{chance.random()}.yml": yaml.dump(shuffled(each), sort_keys=False) for each in documents}
        desired = load(write(tmp_path / str(seed), files)).require()
        assert desired.jobs == load(EXAMPLE).require().jobs
        encodings.add(msgspec.json.encode(desired))
    assert len(encodings) == 1
