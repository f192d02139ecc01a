"""Jobs from `run`, `cancel` and `retry`, as the planner sees them."""

import pytest
from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.control.applying.guards import refuse_unsupported
from reconciler.model import events as e
from reconciler.model.errors import ReconcilerError
from reconciler.model.wanted_jobs import wanted_job
from reconciler.planning.apply_event import record
from reconciler.planning.jobs import requests
from reconciler.repo.importing.snapshot import survey_snapshot
from reconciler.reports.forecast import forecast
from reconciler.reports.mass_removal import find_mass_removal
from reconciler.reports.views import job_state
from tests.support.clusters import DAY, Lab, starts, stops

JOB = "a/j"


class People(Lab):
    def commit(self, events):
        records = self.records.copy()
        for event in events:
            record(records, event, self.now)
        self.observed = replace(self.observed, records=records)
        return self

    def run(self, job_id=JOB, **spec):
        job = self.job(job_id, **spec).desired.jobs[job_id]
        self.delete("Job", job_id)
        return self.commit([e.Received(job_id, "ana", replace(job, owner="ana", uid=f"u{self.now}"))])

    def run_matrix(self, *values):
        jobs = self.job(JOB, matrix={"N": list(values)}).desired.jobs
        self.delete("Job", JOB)
        self.commit([e.Received(key, "ana", replace(job, owner="ana", uid="u")) for key, job in jobs.items()])
        return list(jobs)

    def wanted(self, job_id=JOB):
        return wanted_job(self.desired, self.records, job_id)

    def cancel(self):
        return self.commit(list(requests.cancel(self.wanted(), self.records, "ana")))

    def retry(self, failed_only=False):
        return self.commit(list(requests.retry(self.wanted(), self.records, "ana", failed_only=failed_only)))

    def state(self):
        return job_state(self.wanted(), self.records.jobs.get(JOB))

    def finish(self, code=0):
        self.settle()
        self.exit(JOB, code)
        self.settle()
        return self


@pytest.fixture
def lab():
    return People().pool(gpus=8).projects(a=8, b=0)


def test_commits_leave_a_submitted_job_alone_and_plans_show_what_would_stop_it(lab):
    assert starts(lab.run().settle()) == [JOB]
    assert starts(lab.job("b/other").settle()) == ["b/other"]
    lab.delete("Job", "b/other")
    lab.settle()
    assert list(lab.running()) == [JOB]
    lab.put("Node", "gpu-0", state="drained").put("NodePool", "gpu", rollout={"drainTimeout": "0s"})
    lab.put("NodePool", "gpu", taints=["broken:NoExecute"])
    assert [
        each.job
        for each in forecast(lab.desired, lab.observed, lab.now, CALENDAR).plan.actions
        if hasattr(each, "job")
    ] == [JOB]


def test_deleting_a_project_stops_its_submitted_jobs_as_a_mass_removal_and_a_revert_brings_them_back(lab):
    for number in range(6):
        lab.run(f"a/j{number}")
    lab.settle()
    before, serials = lab.desired, {name: each.serial for name, each in lab.records.jobs.items()}
    lab.delete("Project", "a")
    assert (
        "stops 6 of the 6 running jobs"
        in find_mass_removal(lab.desired, before, lab.observed, CALENDAR).message
    )
    assert len(stops(lab.settle())) == 6
    assert len(starts(lab.projects(a=8).settle())) == 6
    assert {name: each.serial for name, each in lab.records.jobs.items()} == serials
    lab.delete("Project", "a")
    lab.settle()
    lab.now += 31 * DAY
    lab.settle()
    assert not lab.records.submissions


@pytest.mark.parametrize("how", ["finish", "cancel"])
def test_a_submitted_job_expires_a_week_after_its_end(lab, how):
    lab.run().settle()
    lab.now += 40 * DAY
    getattr(lab, how)()
    assert lab.settle().wake_at == lab.now + 7 * DAY
    lab.now += 7 * DAY - 1
    lab.settle()
    assert lab.wanted()
    lab.now += 1
    lab.settle()
    assert not (lab.wanted() or lab.records.jobs)
    assert [each.job for each in lab.records.removed_jobs.values()] == [JOB]  # so its folder is kept


def test_the_jobs_of_a_matrix_expire_together(lab):
    first, second = lab.run_matrix(1, 2)
    lab.settle()
    lab.exit(first, 0)
    lab.settle()
    lab.now += 20 * DAY
    lab.settle()
    assert lab.wanted(first)
    lab.exit(second, 0)
    assert lab.settle().wake_at == lab.now + 7 * DAY
    lab.now += 7 * DAY
    lab.settle()
    assert not lab.records.submissions


@pytest.mark.parametrize("spec", [{}, {"matrix": {"N": [3, 4]}}], ids=["a job", "a matrix"])
def test_the_repo_gets_the_name_of_a_submitted_matrix_only_once_that_has_finished(lab, spec):
    jobs = lab.run_matrix(1, 2)
    lab.settle()
    with pytest.raises(ReconcilerError, match="it keeps its id"):
        refuse_unsupported(lab.job(JOB, **spec).desired, lab.observed)
    lab.delete("Job", JOB)
    for each in jobs:
        lab.exit(each, 0)
    lab.settle()
    refuse_unsupported(lab.job(JOB, **spec).desired, lab.observed)
    assert starts(lab.settle()) == list(lab.desired.jobs) and not lab.records.submissions


def test_an_import_leaves_submitted_jobs_to_the_cluster(lab):
    lab.run(gpus=2).settle()
    survey = survey_snapshot(lab.observed)
    assert not survey.jobs and [each["spec"] for each in survey.projects] == [{"quota": 2}]


def test_the_repo_gets_the_id_of_a_submitted_job_only_once_that_has_finished(lab):
    lab.run().settle()
    lab.job(JOB, gpus=2)
    with pytest.raises(ReconcilerError, match=r"a/j \(ana\): it keeps its id"):
        refuse_unsupported(lab.desired, lab.observed)
    assert not lab.settle().actions  # even if it had got past the guard
    serial = lab.records.jobs[JOB].serial
    lab.finish()
    refuse_unsupported(lab.desired, lab.observed)
    assert (lab.state(), lab.wanted().owner) == ("running", "")
    assert lab.records.jobs[JOB].serial != serial


@pytest.mark.parametrize("restart", ["never", "on-failure", "always"])
@pytest.mark.parametrize("when", ["unseen", "queued", "running", "failed unnoticed"])
def test_a_cancelled_job_stays_so_until_a_retry(lab, restart, when):
    lab.job(JOB, gpus=9 if when == "queued" else 1, restart=restart)
    if when != "unseen":
        lab.settle()
    if when == "failed unnoticed":
        lab.exit(JOB, 3)
    lab.cancel().settle()
    lab.now += DAY
    assert not lab.put("Job", JOB, priority=3).settle().actions
    spec = lab.documents["Job", JOB]
    lab.delete("Job", JOB)
    lab.settle()
    assert not lab.put("Job", JOB, **spec).settle().actions
    assert (lab.state(), lab.records.jobs[JOB].message) == ("cancelled", "cancelled by ana")
    assert lab.retry(failed_only=True).state() == "cancelled"
    lab.retry().settle()
    assert lab.state() == ("pending" if when == "queued" else "running")


@pytest.mark.parametrize("has_stopped", [False, True])
def test_an_edit_runs_a_cancelled_job_again(lab, has_stopped):
    lab.job(JOB).settle()
    lab.cancel()
    if has_stopped:
        lab.settle()
    assert starts(lab.put("Job", JOB, run=2).settle()) == [JOB]


def test_an_edit_that_is_undone_while_a_cancelled_job_stops_leaves_it_cancelled(lab):
    lab.job(JOB).settle()
    lab.cancel().put("Job", JOB, run=2).step()
    lab.put("Job", JOB, run=None).step()
    assert lab.state() == "stopping"
    assert not lab.settle().actions
    assert lab.state() == "cancelled"


def test_a_retry_gives_a_failed_job_its_retries_and_its_folder_back(lab):
    lab.run(restart="on-failure", maxRetries=0).finish(3)
    serial = lab.records.jobs[JOB].serial
    assert lab.cancel().state() == "failed"
    assert starts(lab.retry(failed_only=True).settle()) == [JOB]
    assert (lab.records.jobs[JOB].serial, lab.records.jobs[JOB].attempts) == (serial, 2)
    assert lab.finish().retry(failed_only=True).state() == "succeeded"


def test_a_retry_before_a_cancelled_job_has_stopped_runs_it_again(lab):
    lab.run().settle()
    assert starts(lab.cancel().retry().settle()) == [JOB]
