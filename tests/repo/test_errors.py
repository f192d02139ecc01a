"""One mistake gives one diagnostic, at its line, with the fix."""

import re

import pytest

from reconciler.model.diagnostics import InvalidInput
from tests.repo.helpers import PROJECT_ROOT, doc, found, job, only, pool


def policy(*spec):
    return doc("GpuPolicy", "p", *spec)


def project(*spec):
    return doc("Project", "other", *spec)


MISTAKES = [
    (project("qouta: 1"), "unknown-field", 6, "Did you mean 'quota'?"),
    (project("qouta:"), "unknown-field", 6, "Did you mean 'quota'?"),
    (doc("Job", "j", "projet: team", "command: ls"), "unknown-field", 6, "'project'"),
    (job("gpus: 1"), "unknown-field", 6, "under resources"),
    (job("schedule: '0 2 * * *'"), "unknown-field", 6, "'cron'"),
    (job("dependsOn: [prep]"), "unknown-field", 6, "'after'"),
    (job("needs: [prep]"), "unknown-field", 6, "'after'"),
    (job("resources: {gpu: 1}"), "unknown-field", 6, "'gpus'"),
    (job("resources: {replicas: 2}"), "unknown-field", 6, "directly under spec"),
    (job("tolerations: [{key: a, efect: NoSchedule}]"), "unknown-field", 6, "'effect'"),
    (job("tolerations: [{key: a, tolerationSeconds: 60}]"), "unknown-field", 6, "isn't supported"),
    (job("restrat: on-failure", "maxRetries: 1"), "unknown-field", 6, "'restart'"),
    (job().replace("spec:", "sepc:"), "unknown-field", 5, "'spec'"),
    (doc("LabelSchema", "s", "keys: {taints: {requird: true}}"), "unknown-field", 6, "'required'"),
    (job().replace("kind: Job", "kind: job"), "unknown-kind", 3, "'Job'"),
    (job().replace("metadata: {name: j}", "metadata: {}"), "missing-field", 4, "name"),
    (job(name="../up"), "bad-value", 4, "letters"),
    (doc("Job", "j", "project: team"), "missing-field", 5, "command"),
    (policy(), "missing-field", 5, "schedule"),
    (doc("Job", "j", "project: taem", "command: ls"), "dangling-reference", 6, "'team'"),
    (doc("Job", "j", "project: team", "command: []"), "bad-value", 7, "program"),
    (doc("Job", "j", "project: team", "command: ' '"), "bad-value", 7, "program"),
    (doc("Job", "j", "project: team", 'command: "a\\0"'), "bad-value", 7, "Remove"),
    (doc("Job", "j", "project: team", "command: [echo, a: b]"), "wrong-type", 7, "quote"),
    (doc("Job", "j", "project: team", "image: --privileged"), "bad-value", 7, "registry"),
    (doc("Job", "j", "project: team", "imgae: ubuntu"), "unknown-field", 7, "'image'"),
    (job("secrets: {A: b}", "env: {A: c}"), "conflict", 6, "Remove"),
    (job("secrets: {A: not a name}"), "bad-value", 6, "letters"),
    (job("mounts: [{source: /a, target: /b}]"), "no-effect", 6, "image"),
    (job("mounts: [{source: a, target: /b}]", "image: x"), "bad-value", 6, "Start it"),
    (job("mounts: [{source: /a, target: /b/..}]", "image: x"), "bad-value", 6, "folder"),
    (job("mounts: [{source: /a, target: /b, readonly: true}]", "image: x"), "unknown-field", 6, "'readOnly'"),
    (job("mounts: [{source: /a, target: /b}, {source: /c, target: /b/}]", "image: x"), "conflict", 6, "one"),
    (job("source: {repo: x}"), "bad-value", 6, "URL"),
    (job("source: {repo: 'ext::sh -c id'}"), "bad-value", 6, "URL"),
    (job("source: {repo: /r, ref: 'a:b'}"), "bad-value", 6, "branch"),
    (job("source: {ref: main}"), "missing-field", 6, "repo"),
    (job("workdir: /w", "source: {repo: /r}"), "conflict", 6, "Remove"),
    (project("runAs: 0"), "bad-value", 6, "name"),
    (pool("lostAfter: soon", name="b"), "bad-value", 6, "never"),
    (pool("lostAfter: 0", name="b"), "bad-value", 6, "above zero"),
    (job("env: {A=B: c}"), "bad-value", 6, "NAME: value"),
    (job('env: {A: "\\0"}'), "bad-value", 6, "Remove"),
    (job(f"env: {{A: {'x' * 140_000}}}"), "bad-value", 6, "file"),
    (job("env: [A=b]"), "wrong-type", 6, "map"),
    (job("env: {CUDA_VISIBLE_DEVICES: 0}"), "bad-value", 6, "Remove"),
    (job("env: {RECONCILER_X: 0}"), "bad-value", 6, "Remove"),
    (job("matrix: {NNODES: [1]}"), "bad-value", 6, "Remove"),
    (job("env: {PORT_A_B: 1}", "ports: [a-b]"), "conflict", 7, "Remove"),
    (job("ports: [8080]"), "bad-value", 6, "http"),
    (job("env: {A: 1}", "matrix: {A: [1]}"), "conflict", 7, "Remove"),
    (job("matrix: {A: []}"), "bad-value", 6, "at least one"),
    (job("matrix: {A: [1, 1]}"), "bad-value", 6, "Remove"),
    (job("matrix: {A: [1], maxParallel: 2}"), "bad-value", 6, "beside"),
    (job("maxParallel: 2"), "no-effect", 6, "Remove"),
    (job("maxRetries: 0"), "no-effect", 6, "on-failure"),
    (job("restart: OnFailure", "maxRetries: 1"), "bad-value", 6, "'on-failure'"),
    (job("resources: {gpus: 0.5}"), "bad-value", 6, "gpuMemory"),
    (job("resources: {memory: 16}"), "bad-value", 6, "16Gi"),
    (job("resources: {gpuMemory: 101%}"), "bad-value", 6, "100%"),
    (job("resources: {gpuCompute: 30%}"), "no-effect", 6, "gpuMemory"),
    (job("resources: {gpuMemory: 1Gi, gpus: 0}"), "conflict", 6, "Remove"),
    (job("resources: {migProfile: 1g.10gb, gpus: 2}"), "conflict", 6, "replicas"),
    (job("resources: {migProfile: 1g.10g}"), "bad-value", 6, "'1g.10gb'"),
    (job("replicas: 0"), "bad-value", 6, "from 1"),
    (job("timeout: 30"), "bad-value", 6, "30s"),
    (job("timeout: 0s"), "bad-value", 6, "longer"),
    (job("checkpointEvery: 0"), "bad-value", 6, "longer"),
    (job("checkpointEvery: 30"), "bad-value", 6, "30m"),
    (job("suspend: maybe"), "bad-value", 6, "true or false"),
    (job("constraints:", "  - a=b", "  - a b"), "bad-selector", 8, "key=value"),
    (job("constraints: [zone in (a, b]"), "bad-selector", 6, "key in (a,b)"),
    (job("constraints: [speed gt 1.5]"), "bad-selector", 6, "Give speed a type"),
    (job("constraints: {a: b}"), "bad-value", 6, "a=b"),
    (job("constraints: [gpu.schedule=cgup]"), "bad-label-value", 6, "'cgpu'"),
    (job("tolerations: [{operator: Equal}]"), "bad-value", 6, "Exists"),
    (job() + job(), "duplicate-name", 11, "Rename"),
    (job("matrix: {A: [1]}") + job(name="j-a-1"), "duplicate-name", 12, "Rename"),
    (doc("Cluster", "second"), "duplicate-name", 4, "own folder"),
    (doc("SimulatedNode", "a", "count: 1") + doc("SimulatedNode", "a-0"), "duplicate-name", 10, "Rename"),
    (doc("SimulatedNode", "a", "gpus: 2", "gpuLinks: [{gpus: [1, 2], bandwidth: 9}]"), "bad-value", 7, "0"),
    (doc("SimulatedNode", "a", "gpus: 2", "load: [{utilisation: 0.9}]"), "bad-value", 7, "100%"),
    (policy("schedule: default", "placement: spread"), "no-effect", 7, "share"),
    (policy("schedule: share", "computePolicy: 1"), "no-effect", 7, "cgpu"),
    (policy("schedule: cgpu", "migProfiles: [1g.5gb]"), "no-effect", 7, "mig"),
    (policy("schedule: shared", "placement: spread"), "bad-value", 6, "'share'"),
    (policy("schedule: cgpu", "hooks: {setup: install.sh}"), "wrong-type", 7, "list"),
    (policy("schedule: mig"), "missing-field", 6, "migProfiles"),
    (policy("schedule: mig", "migProfiles: [3g.40gb, 3g.40gb, 1g.10gb]"), "mig-layout", 7, "slices"),
    (policy("schedule: mig", "migProfiles: [1g.5gb, 3g.40gb]"), "mig-layout", 7, "models"),
    (
        pool("gpuPolicy: p", name="b")
        + policy("schedule: mig", "migProfiles: [1g.5gb]")
        + doc("SimulatedNode", "b", "count: 9", "gpus: 1"),
        "mig-layout",
        6,
        "profiles",
    ),
    (pool("gpuPolicy: none", name="b"), "dangling-reference", 6, "Declare"),
    (pool("extends: mian", name="b"), "dangling-reference", 6, "'main'"),
    (pool("extends: c", name="b") + pool("extends: b", name="c"), "cycle", 13, "Remove"),
    (project("parent: other"), "cycle", 6, "Remove"),
    (project("quota: {h100: 1}"), "dangling-reference", 6, "quotaGroup"),
    (project("quota: -1"), "bad-value", 6, "0.5"),
    (pool("selector: a=b", name="b"), "conflict", 6, "Remove"),
    (pool("labels: {gpu.schedule: share}", name="b"), "policy-label", 6, "GpuPolicy"),
    (doc("Node", "main-1", "labels: {gpu.placement: spread}"), "policy-label", 6, "GpuPolicy"),
    (pool("labels: {a b: c}", name="b"), "bad-value", 6, "letters"),
    (pool('labels: {a: "b\\nc"}', name="b"), "bad-value", 6, "line breaks"),
    (pool("taints: [spot=true]", name="b"), "bad-value", 6, "spot=true:NoSchedule"),
    (pool("taints: [{key: a}]", name="b"), "missing-field", 6, "effect"),
    (pool("taints: [a=1:NoExecute, a=2:NoExecute]", name="b"), "conflict", 6, "Remove"),
    (pool("rollout: {maxUnavailable: 0}", name="b"), "bad-value", 6, "1 or more"),
    (doc("NodePool", "b", "nodes: a, b"), "bad-value", 6, "on its own"),
    (doc("NodePool", "b", 'nodes: ["gpu-[01-12]"]'), "bad-value", 6, "gpu-1[0-2]"),
    (doc("NodePool", "z", "nodes: [main-1]"), "two-pools", 6, "one pool"),
    (doc("NodePool", "z", 'nodes: ["main-*"]'), "two-pools", 6, "one pool"),
    (
        doc("NodePool", "z", "selector: gpu-count gt 0")
        + doc("SimulatedNode", "main", "count: 50", "gpus: 1"),
        "two-pools",
        6,
        "one pool",
    ),
]


@pytest.mark.parametrize(("text", "code", "line", "fix"), MISTAKES, ids=range(len(MISTAKES)))
def test_mistake(repo, text, code, line, fix):
    loaded = repo(x=text)
    problem = only(loaded)
    assert (problem.severity, problem.file, problem.code, problem.line) == ("error", "x.yaml", code, line)
    assert fix in problem.hint
    assert loaded.desired is None


BROKEN_PROJECTS = [
    doc("Project", "team", "quota: lots"),
    doc("Project", "team", "quota: [1"),
    doc("Project", "team", "quota: 1", "quota: 2"),
    doc("Projetc", "team"),
    doc("Project", "team").replace("apiVersion", "version"),
    doc("Project", "team") + "<<<<<<< HEAD\n",
]


@pytest.mark.parametrize("text", BROKEN_PROJECTS)
def test_a_broken_project_does_not_fail_its_jobs(repo, text):
    stray = doc("Job", "stray", "project: tea", "command: ls")
    loaded = repo(project=text, jobs=stray + "".join(job(name=f"j{n}") for n in range(100)))
    assert [each.file for each in loaded.diagnostics] == ["jobs.yaml", "project.yaml"]
    assert "'tea'" in loaded.diagnostics[0].message


def test_every_problem_at_once(repo):
    loaded = repo(
        a=doc("Job", "a", "project: nobody", "priority: high", "comand: ls", "constraints: [a b]"),
        b=job("constraints: [a=1, a=2]"),
    )
    expected = [("dangling-reference", 6), ("bad-value", 7), ("unknown-field", 8), ("bad-selector", 9)]
    assert found(loaded) == [*expected, ("unschedulable", 6)]
    with pytest.raises(InvalidInput, match="4 errors") as raised:
        loaded.require()
    assert raised.value.diagnostics == loaded.diagnostics


@pytest.mark.parametrize(
    ("typed", "code", "fix"),
    [
        ("fairShare: {maxWorkLost: -1}", "bad-value", "GPU-hours"),
        ("fairShare: {maxWorkLost: 1 GPU-hour}", "bad-value", "GPU-hours"),
        ("fairShare: {maxWorkLost: [1]}", "wrong-type", "GPU-hours"),
        ("fairShare: {patience: 1}", "bad-value", "1h"),
        ("fairShare: {halfLife: 0}", "bad-value", "remove the field"),
        ("fairShare: {halflife: 7d}", "unknown-field", "halfLife"),
        ("halfLife: 7d", "unknown-field", "under fairShare"),
    ],
)
def test_mistakes_in_fair_share(repo, typed, code, fix):
    problem = only(repo(cluster=doc("Cluster", "lab", typed)))
    assert (problem.code, problem.line) == (code, 6)
    assert fix in problem.hint


def test_a_repo_needs_a_cluster(repo):
    problem = only(repo(cluster=""))
    assert problem.code == "no-cluster" and "`reconciler init DIR`" in problem.hint


@pytest.mark.parametrize(
    ("paths", "file", "allowed"),
    [
        ("jobs/team/", "jobs/team/deep/a.yaml", True),
        ("/jobs/team", "jobs/team/a.yaml", True),
        ("jobs/team", "jobs/team-b/a.yaml", False),
        ("jobs/team/", "x/jobs/team/a.yaml", False),
        ("jobs/*.yaml", "jobs/a.yaml", True),
        ("jobs/*.yaml", "jobs/other/a.yaml", False),
        ("**/team", "a/b/team/a.yaml", True),
    ],
)
def test_project_paths(repo, paths, file, allowed):
    loaded = repo(project=doc("Project", "team", f"paths: ['{paths}']"), **{file: job()})
    assert found(loaded) == ([] if allowed else [("outside-paths", 6)])


def test_every_documented_code_exists():
    page = (PROJECT_ROOT / "docs" / "reference" / "diagnostics.md").read_text()
    documented = set(re.findall(r"^\| `([a-z-]+)` \|", page, re.MULTILINE))
    source = "".join(path.read_text() for path in (PROJECT_ROOT / "reconciler" / "repo").rglob("*.py"))
    assert {code for code in documented if f'"{code}"' not in source} == set()
    assert documented >= {code for _, code, _, _ in MISTAKES}
