"""What the guard counts, beyond the cases of `tests/cli/test_mass_removal.py`."""

import pytest
from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.model.node_reports import ForeignProcess
from reconciler.reports.mass_removal import find_mass_removal, is_small_change
from tests.support.clusters import Lab


def applied(lab):
    lab.apply()
    lab.last = lab.desired
    return lab


def full(nodes=2, **spec):
    return applied(Lab().pool(count=nodes, gpus=8 // nodes).projects(a=8).jobs("a", 8, **spec))


def verdict(lab):
    found = find_mass_removal(lab.desired, lab.last, lab.observed, CALENDAR)
    assert not (found and is_small_change(lab.desired, lab.last, lab.observed))
    return found.message if found else ""


def drain_all(lab):
    return lab.put("Node", "gpu-0", state="drained").put("Node", "gpu-1", state="drained")


def test_stops_for_claims_do_not_count():
    lab = full()
    lab.projects(a=0, b=8).jobs("b", 8)
    assert lab.plan().disruption().stops
    assert not verdict(lab)


def test_jobs_that_move_to_other_nodes_do_not_count():
    assert not verdict(drain_all(full()).pool("spare", gpus=8))


def test_jobs_that_a_drain_evicts_at_its_timeout_count():
    lab = drain_all(full(preemptible=False))
    assert not verdict(lab)
    lab.put("NodePool", "gpu", rollout={"onTimeout": "evict"})
    assert "stops 8 of the 8" in verdict(lab)


def test_a_drain_that_is_held_up_counts_with_the_nodes_that_wait_behind_it():
    lab = full()
    for node in ("gpu-0", "gpu-1"):
        lab.report(node, foreign=(ForeignProcess(0, 7, "python"),))
    lab.put("NodePool", "gpu", maintenance={"id": "m", "run": ["true"]})
    assert not verdict(lab)
    lab.put("GpuPolicy", "share", schedule="share").put("NodePool", "gpu", gpuPolicy="share")
    assert not lab.plan().disruption().stops
    assert "stops 8 of the 8" in verdict(lab)


@pytest.mark.parametrize("silent", [["gpu-0"], ["gpu-0", "gpu-1"]])
def test_a_rollout_that_waits_for_silent_nodes_counts(silent):
    lab = full()
    for node in silent:
        lab.report(node, ready=False, silent_since=lab.now)
    assert not verdict(lab.put("NodePool", "gpu", maintenance={"id": "m", "run": ["true"]}))
    lab.put("GpuPolicy", "share", schedule="share").put("NodePool", "gpu", gpuPolicy="share")
    assert "stops 8 of the 8" in verdict(lab)


def test_a_drain_that_was_allowed_is_not_held_against_later_revisions():
    lab = drain_all(full(preemptible=False)).put("NodePool", "gpu", rollout={"onTimeout": "evict"})
    assert not verdict(applied(lab).projects(b=0).pool("other", gpus=0))


def test_a_timeout_counts_only_where_the_revision_shortens_it():
    lab = full(timeout="2h")
    lab.now += 3600
    lab.jobs("a", 8, timeout="1m")
    assert "stops 8 of the 8" in verdict(lab)
    lab.now += 7200
    assert not verdict(lab.jobs("a", 8, timeout="2h").projects(b=0))


def test_a_simulated_machine_that_shrinks_counts():
    assert "stops 7 of the 8" in verdict(full(nodes=1).put("SimulatedNode", "gpu", gpus=1))


def finished(count=6, code=0, **spec):
    lab = applied(
        Lab().pool(gpus=8).projects(a=8, b=0).job("a/sweep", matrix={"N": list(range(count))}, **spec)
    )
    for job_id in lab.running():
        lab.exit(job_id, code)
    return lab


def rename(lab, job_id, **spec):
    old = lab.documents["Job", "a/sweep"]
    lab.delete("Job", "a/sweep")
    lab.put("Job", job_id, **old | {"project": job_id.partition("/")[0]} | spec)


@pytest.mark.parametrize("is_noticed", [True, False])
@pytest.mark.parametrize(
    ("job_id", "spec"),
    [
        ("a/sweep", {"command": ["other"]}),
        ("a/sweep", {"matrix": {"N": list(range(6)), "LR": ["1e-3"]}}),
        ("a/search", {}),
        ("b/sweep", {}),
        ("b/sweep", {"command": ["other"]}),
    ],
)
def test_finished_jobs_that_would_run_again_count(job_id, spec, is_noticed):
    lab = applied(finished()) if is_noticed else finished()
    rename(lab, job_id, **spec)
    assert "runs 6 finished jobs again" in verdict(lab)


def test_five_finished_jobs_may_run_again():
    lab = applied(finished(5)).put("Job", "a/sweep", run=2)
    assert len(lab.plan().reruns) == 5
    assert not verdict(lab)


def test_failed_jobs_may_be_fixed_but_not_renamed():
    lab = applied(finished(code=1)).put("Job", "a/sweep", command=["fixed"])
    assert len(lab.plan().reruns) == 6
    assert not verdict(lab)
    rename(lab, "b/sweep", command=["work"])
    assert "runs 6 finished jobs again" in verdict(lab)


def test_a_removed_job_runs_again_only_under_another_id():
    lab = applied(finished())
    spec = lab.documents["Job", "a/sweep"]
    lab.delete("Job", "a/sweep")
    assert not verdict(applied(lab).put("Job", "a/sweep", **spec))
    rename(lab, "b/sweep")
    assert "runs 6 finished jobs again" in verdict(lab)


def test_jobs_that_are_submitted_anew_are_meant_to_run():
    lab = applied(finished())
    jobs = {job_id: replace(job, uid="fresh") for job_id, job in lab.desired.jobs.items()}
    assert not find_mass_removal(
        replace(lab.desired, jobs=jobs, content_hash="new"), lab.last, lab.observed, CALENDAR
    )
