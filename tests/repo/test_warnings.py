"""Warnings are right when given, and not given where real agents could prove them wrong."""

import pytest

from tests.repo.helpers import doc, found, job, only, pool

MACHINES = doc("SimulatedNode", "main", "count: 2", "gpus: 4", "cpu: 8")
SCHEMA = doc("LabelSchema", "s", "unknownKeys: allow", "keys: {tier: {}, env: {source: agent}}")
SPOT = pool("taints: [spot=true:NoSchedule]")
SHARED = pool("gpuPolicy: p") + doc("GpuPolicy", "p", "schedule: share")
MIG = pool("gpuPolicy: p") + doc("GpuPolicy", "p", "schedule: mig", "migProfiles: [3g.40gb, 3g.40gb]")
RACKS = doc("Node", "main-0", "labels: {rack: a}") + doc("Node", "main-1", "labels: {rack: b}")

CASES = [
    (["constraints: [a=1, a=2]"], {}, "contradict"),
    (["constraints: [a, '!a']"], {}, "contradict"),
    (["constraints: [a gt 4, a lt 5]"], {}, "contradict"),
    (["constraints: [a >= 4, a <= 4]"], {}, None),
    (["constraints: [cuda-version gt 12.1, cuda-version lt 12.2]"], {}, None),
    (
        ["constraints: a=1"],
        {"cluster": doc("Cluster", "lab", "jobDefaults: {constraints: a=2}")},
        "contradict",
    ),
    (["constraints: [gpu-model=h100, anything=1, env=2]"], {"s": SCHEMA}, None),
    (["constraints: tier=gold"], {"s": SCHEMA}, "matches tier=gold"),
    (["constraints: tier=gold"], {"s": SCHEMA, "n": doc("Node", "main-1", "labels: {tier: gold}")}, None),
    (["constraints: tier=gold"], {"s": SCHEMA, "b": doc("NodePool", "b", "selector: tier")}, None),
    (["constraints: a=2"], {"pool": pool("labels: {a: 1}")}, "matches a=2"),
    (["constraints: a=2"], {"pool": doc("NodePool", "b", "selector: a=1")}, "matches a=2"),
    (["constraints: '!a'"], {"pool": doc("NodePool", "b", "selector: a=1")}, "matches !a"),
    (
        ["constraints: a=1,b=1"],
        {"pool": pool("labels: {a: 1, b: 2}") + pool("labels: {a: 2, b: 1}", name="b")},
        "all of",
    ),
    (["constraints: gpu-model=h100"], {"m": MACHINES}, "matches gpu-model=h100"),
    (["constraints: gpu-model=h100"], {"m": MACHINES, "b": pool(name="real")}, None),
    (
        ["constraints: gpu-model=h100"],
        {"m": MACHINES, "cluster": doc("Cluster", "lab", "backend: agents")},
        None,
    ),
    (["constraints: [env=2, cuda-version gt 12]"], {"m": MACHINES, "s": SCHEMA}, None),
    (["constraints: rack!=a"], {"m": MACHINES + RACKS}, None),
    (["constraints: rack notin (a,b)"], {"m": MACHINES + RACKS}, "matches rack notin"),
    (["constraints: '!rack'"], {"m": MACHINES + RACKS}, "matches !rack"),
    (["constraints: gpu-count gt 4"], {"m": MACHINES}, "matches gpu-count gt 4"),
    (["constraints: anything=1"], {"m": MACHINES}, "matches anything=1"),
    ([], {"pool": SPOT}, "spot=true:NoSchedule"),
    (["tolerations: [spot]"], {"pool": SPOT}, None),
    ([], {"pool": SPOT, "cluster": doc("Cluster", "lab", "jobDefaults: {tolerations: spot}")}, None),
    ([], {"pool": pool("taints: [spot:PreferNoSchedule]")}, None),
    ([], {"pool": doc("NodePool", "template")}, "no pool has nodes"),
    ([], {"pool": SHARED}, None),
    (["resources: {gpus: 1}"], {"pool": SHARED}, "default or topology"),
    (["resources: {gpuMemory: 1Gi}"], {}, "share or cgpu"),
    (["resources: {gpuMemory: 81Gi}"], {"pool": SHARED, "m": MACHINES}, "more than any"),
    (["resources: {gpuMemory: 50%}", "replicas: 16"], {"pool": SHARED, "m": MACHINES}, None),
    (["resources: {gpuMemory: 50%}", "replicas: 17"], {"pool": SHARED, "m": MACHINES}, "at most 16"),
    (["resources: {migProfile: 1g.10gb}"], {"pool": MIG}, "1g.10gb instance"),
    (["resources: {migProfile: 3g.40gb}", "replicas: 16"], {"pool": MIG, "m": MACHINES}, None),
    (["resources: {gpus: 64}"], {}, None),
    (["resources: {gpus: 5}"], {"m": MACHINES}, "more than any"),
    (["resources: {cpu: 9}"], {"m": MACHINES}, "more than any"),
    (["resources: {gpus: 4}", "replicas: 2"], {"m": MACHINES}, None),
    (
        ["resources: {gpus: 4}", "replicas: 2"],
        {"m": MACHINES + doc("Node", "main-0", "disabledGpus: [0]")},
        "at most 1",
    ),
    (["resources: {gpus: 4}", "replicas: 2", "sameLabel: rack"], {"m": MACHINES + RACKS}, "at most 1"),
    (["resources: {gpus: 2}", "replicas: 2", "sameLabel: rack"], {"m": MACHINES + RACKS}, None),
    (["matrix: {A: [1, 2, 3]}", "resources: {gpus: 5}"], {"m": MACHINES}, "take team/j:"),
]


@pytest.mark.parametrize(("spec", "files", "reason"), CASES, ids=range(len(CASES)))
def test_jobs_that_no_pool_could_take(repo, spec, files, reason):
    loaded = repo(job=job(*spec), **files)
    assert loaded.desired is not None
    if reason is None:
        assert loaded.diagnostics == ()
    else:
        assert (only(loaded).code, only(loaded).file) == ("unschedulable", "job.yaml")
        assert reason in only(loaded).message


FIRM = "preemptible: false"
TWO_GROUPS = pool("labels: {a: 1}") + pool("quotaGroup: big", "labels: {a: 2}", name="b")
CHILD = doc("Project", "child", "parent: team", "quota: 2")


@pytest.mark.parametrize(
    ("spec", "project", "files", "expected"),
    [
        ([FIRM, "resources: {gpus: 1}"], [], {}, ("over-quota", "1 GPU, and the quota of 'team'")),
        ([FIRM, "resources: {gpus: 1}"], ["quota: 1"], {}, None),
        ([FIRM, "resources: {cpu: 1}"], ["limit: 0"], {}, None),
        ([FIRM, "resources: {gpus: 2}", "replicas: 2"], ["quota: 3"], {}, ("over-quota", "4 GPUs")),
        ([FIRM, "resources: {gpus: 2}"], ["quota: 3"], {"c": CHILD}, ("over-quota", "children's, is 1")),
        ([FIRM, "resources: {gpus: 1}"], ["quota: {big: 1}"], {"pool": TWO_GROUPS}, None),
        (
            [FIRM, "resources: {gpus: 1}", "constraints: a=1"],
            ["quota: {big: 1}"],
            {"pool": TWO_GROUPS},
            ("over-quota", "group 'default' is 0"),
        ),
        ([FIRM, "resources: {gpuMemory: 50%}"], ["quota: 0.5"], {"pool": SHARED}, None),
        ([FIRM, "resources: {gpuMemory: 51%}"], ["quota: 0.5"], {"pool": SHARED}, ("over-quota", "0.51")),
        ([FIRM, "resources: {gpuMemory: 70Gi}"], ["quota: 0.01"], {"pool": SHARED}, None),
        ([FIRM, "resources: {gpuMemory: 1Gi}"], [], {"pool": SHARED}, ("over-quota", "a share")),
        (["resources: {gpus: 2}", "replicas: 2"], ["limit: 4"], {}, None),
        (["replicas: 3", "resources: {gpus: 2}"], ["limit: 4"], {}, ("over-limit", "6 GPUs")),
        (["resources: {gpus: 2}", "matrix: {A: [1, 2, 3]}"], ["limit: 2"], {}, None),
        (["resources: {gpus: 2}", "matrix: {A: [1, 2]}"], ["limit: 1"], {}, ("over-limit", "team/j can")),
        (["resources: {gpus: 2}"], ["limit: {default: 1}"], {"pool": TWO_GROUPS}, None),
        (["resources: {gpus: 2}"], ["limit: {default: 1}"], {}, ("over-limit", "group 'default' is 1")),
        (
            ["resources: {gpus: 2}"],
            ["parent: top"],
            {"t": doc("Project", "top", "limit: 1")},
            ("over-limit", "limit of 'top' is 1"),
        ),
        (["replicas: 7", "resources: {migProfile: 3g.40gb}"], ["limit: 3"], {"pool": MIG}, None),
        (
            ["replicas: 8", "resources: {migProfile: 3g.40gb}"],
            ["limit: 3"],
            {"pool": MIG},
            ("over-limit", "3.4"),
        ),
    ],
)
def test_jobs_that_their_project_could_never_start(repo, spec, project, files, expected):
    loaded = repo(job=job(*spec), project=doc("Project", "team", *project), **files)
    assert found(loaded) == ([(expected[0], 6)] if expected else [])
    assert expected is None or expected[1] in only(loaded).message


def test_a_broken_pool_strands_no_job(repo):
    loaded = repo(pool=pool("gpuPolicy: gone"), job=job("resources: {gpuMemory: 1Gi}"))
    assert only(loaded).code == "dangling-reference"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"m": MACHINES, "p": doc("Project", "p", "quota: 8.5")}, [("over-capacity", 6)]),
        ({"m": MACHINES, "p": doc("Project", "p", "quota: 8", "parent: team")}, []),
        ({"m": MACHINES, "p": doc("Project", "p", "quota: 9"), "b": pool(name="real")}, []),
        ({"p": doc("Project", "p", "quota: 9")}, []),
        (
            {"p": doc("Project", "p", "quota: 1") + doc("Project", "c", "quota: 2", "parent: p")},
            [("quota-below-children", 6)],
        ),
        ({"n": doc("Node", "mian-1")}, [("no-pool", 4)]),
        ({"m": MACHINES, "n": doc("Node", "main-1", "disabledGpus: [4]")}, [("no-such-gpu", 6)]),
        ({"pool": pool("extends: t"), "t": doc("NodePool", "t", "quotaGroup: big")}, [("not-inherited", 6)]),
    ],
)
def test_other_warnings(repo, files, expected):
    loaded = repo(**files)
    assert found(loaded) == expected
    assert loaded.desired is not None
