import pytest

from reconciler.repo.change import check_change
from tests.repo.helpers import doc, job, pool

MIG = doc("GpuPolicy", "p", "schedule: mig", "migProfiles: [7g.80gb]")
OTHER_LAYOUT = MIG.replace("7g.80gb", "4g.40gb")


def sliced(nodes, name="sliced"):
    return doc("NodePool", name, f"nodes: {nodes}", "gpuPolicy: p")


def plain(nodes):
    return doc("NodePool", "plain", f"nodes: {nodes}")


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (pool(), pool("gpuPolicy: p"), [("mig-change", 6)]),
        (pool("gpuPolicy: p"), pool(), [("mig-change", 5)]),
        (sliced("[a, b]"), plain("[b]") + sliced("[a]"), [("mig-move", 6)]),
        (sliced("['a*']"), plain("['a*']") + sliced("[]"), [("mig-move", 6)]),
        (sliced("[a, b]"), plain("[b]") + sliced("[a]", name="new"), []),
        (sliced("[a, b]"), sliced("[a]") + sliced("[b]", name="new"), []),
        (sliced("[a, b]"), sliced("[a]"), []),
        (sliced("[a]") + plain("[b]"), sliced("[a, b]"), []),
    ],
)
def test_mig_pools(repo, before, after, expected):
    problems = check_change(repo(p=MIG, pool=before).require(), repo(p=MIG, pool=after))
    assert [(each.code, each.line) for each in problems] == expected


def test_an_edited_policy_is_reported_at_its_schedule(repo):
    base = repo(p=MIG, pool=sliced("[a]")).require()
    assert check_change(base, repo(p=OTHER_LAYOUT, pool=sliced("[a]"))) == []
    (problem,) = check_change(base, repo(p=doc("GpuPolicy", "p", "schedule: share"), pool=sliced("[a]")))
    assert (problem.severity, problem.file, problem.line) == ("error", "p.yaml", 6)
    assert "Delete the pool and declare another" in problem.hint


def test_renaming_the_cluster(repo):
    (problem,) = check_change(repo().require(), repo(cluster=doc("Cluster", "new")))
    assert (problem.severity, problem.code, problem.line) == ("error", "cluster-renamed", 4)


def test_a_label_rename_strands_only_the_jobs_that_could_run(repo):
    jobs = job("constraints: tier=a", "matrix: {A: [1, 2]}") + job("constraints: tier=b", name="stuck")
    base = repo(pool=pool("labels: {tier: a}"), jobs=jobs).require()
    (problem,) = check_change(base, repo(pool=pool("labels: {class: a}"), jobs=jobs))
    assert (problem.severity, problem.code, problem.file, problem.line) == (
        "warning",
        "stranded",
        "jobs.yaml",
        6,
    )
    handed_over = doc("LabelSchema", "s", "keys: {tier: {source: agent}}")
    assert check_change(base, repo(s=handed_over, jobs=jobs)) == []
