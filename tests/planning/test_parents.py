"""`after`: a job waits for its parents."""

from reconciler.planning.jobs import requests
from tests.support.clusters import HOUR, Lab, reasons


def pipeline(gpus=4):
    lab = Lab().pool(gpus=gpus).projects(a=gpus, b=0)
    return lab.job("a/prep").job("a/train", after=["prep"])


def finish(lab, job_id, code=0):
    lab.exit(job_id, code)
    return lab.apply()


def retry(lab, job_id):
    lab.commit(requests.retry(lab.desired.jobs[job_id], lab.records, "ann", failed_only=False))


def test_a_child_starts_once_its_parent_has_succeeded():
    lab = pipeline()
    assert reasons(lab.apply()) == {"a/train": "waits for a/prep to succeed"}
    finish(lab, "a/prep")
    assert list(lab.running()) == ["a/train"]


def test_a_child_of_a_failed_parent_goes_on_after_a_retry():
    lab = pipeline().after(HOUR)
    assert reasons(finish(lab, "a/prep", 1)) == {"a/train": "waits for a/prep, which has failed"}
    assert "retry a/prep" in lab.explain("a/train").suggestions[0]
    retry(lab, "a/prep")
    lab.apply()
    assert list(lab.running()) == ["a/prep"]
    finish(lab, "a/prep")
    assert list(lab.running()) == ["a/train"]


def test_when_ended_takes_any_ending():
    lab = pipeline().job("a/tidy", after=[{"job": "prep", "when": "ended"}]).after(HOUR)
    finish(lab, "a/prep", 1)
    assert list(lab.running()) == ["a/tidy"]


def test_a_child_waits_for_a_whole_matrix():
    lab = pipeline().job("a/prep", matrix={"N": [1, 2]}).after(HOUR)
    assert reasons(finish(lab, "a/prep-n-1")) == {"a/train": "waits for a/prep to succeed"}
    assert "of whose 2 jobs 1 has failed" in reasons(finish(lab, "a/prep-n-2", 1))["a/train"]
    retry(lab, "a/prep-n-2")
    lab.apply()
    finish(lab, "a/prep-n-2")
    assert list(lab.running()) == ["a/train"]


def test_a_waiting_child_is_no_demand_and_holds_nothing():
    lab = pipeline().job("a/train", gpus=4, after="prep").jobs("b", 4)
    shares = {each.name: each.fair_share for each in lab.apply().projects}
    assert shares == {"a": 1, "b": 3}
    assert lab.counts() == {"a": 1, "b": 3}
    assert lab.records.jobs["a/train"].hold is None


def test_a_run_that_has_begun_is_not_held_up_by_its_parent():
    lab = pipeline().after(HOUR)
    finish(lab, "a/prep")
    retry(lab, "a/prep")
    lab.put("Job", "a/train", suspend=True).apply()
    lab.put("Job", "a/train", suspend=None).apply()
    assert list(lab.running()) == ["a/prep", "a/train"]


def test_a_pipeline_that_is_edited_as_a_whole_runs_in_order_again():
    lab = pipeline().after(HOUR)
    finish(lab, "a/prep")
    lab.put("Job", "a/prep", run=2).put("Job", "a/train", run=2).apply()
    assert list(lab.running()) == ["a/prep"]


def test_a_parent_may_be_in_another_project():
    lab = pipeline().job("b/use", after="a/prep").after(HOUR)
    finish(lab, "a/prep")
    assert list(lab.running()) == ["a/train", "b/use"]


def test_a_run_is_not_held_up_by_a_parent_that_it_was_given_later():
    lab = pipeline().job("a/train").after(HOUR).job("a/train", after="prep").after(HOUR)
    lab.put("Job", "a/train", suspend=True).apply()
    lab.put("Job", "a/train", suspend=None).apply()
    assert list(lab.running()) == ["a/prep", "a/train"]
