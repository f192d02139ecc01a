import json

import pytest
from msgspec.structs import replace

from reconciler.control.inspecting.snapshots import shareable_state
from reconciler.model.desired import AppliedRevision, Revision
from reconciler.model.events import LoggedEvent, StopOrdered
from reconciler.render.workload import workload_line
from reconciler.reports.history import history
from tests.support.clusters import Lab
from tests.support.workloads import by_job, play, read

START = 1_000_000


class Diary(Lab):
    """Logs each event with its time, as a back end does."""

    def __init__(self, gpus=1):
        super().__init__()
        self.logged = []
        self.pool(gpus=gpus).projects(a=0, b=1)

    def step(self, **options):
        taken = super().step(**options)
        for event in taken.events:
            self.logged.append(LoggedEvent(len(self.logged) + 1, self.now, event))
        return taken

    def at(self, seconds, *exits, **how):
        """Settles the repo as it is now, with these jobs exiting."""
        self.now = START + seconds
        for job_id in exits:
            self.exit(job_id, **how)
        self.settle()
        return self

    def history(self, since=0):
        return history(self.logged, self.desired, since and START + since)

    def lines(self, since=0):
        return [workload_line(each) for each in self.history(since).arrivals]

    def replayable(self, since=0):
        return {each.job.id: (each.at, each.duration) for each in read(self, self.lines(since))}


def test_a_replay_on_the_same_repo_gives_the_same_times():
    lab = Diary().job("a/long").at(0).job("b/short").at(100).job("a/next").at(110)
    lab.at(150, "b/short").at(450, "a/long").at(460, "a/next", code=1)
    assert lab.replayable() == {"a/long": (0, 300), "b/short": (100, 50), "a/next": (110, 10)}
    assert by_job(play(lab, *lab.lines()), "start", "end", "displaced") == {
        "a/long": (0, 450, 1),
        "b/short": (100, 150, 0),
        "a/next": (450, 460, 0),
    }


def test_jobs_that_still_run_or_wait_have_no_duration():
    assert Diary().jobs("a", 2).at(0).replayable() == {"a/a1": (0, None), "a/a2": (0, None)}


def test_each_rerun_gets_a_name_that_no_other_job_has():
    lab = Diary(2).job("a/j").job("a/j.2").at(0).at(10, "a/j", "a/j.2")
    lab.job("a/j", run=2).at(20).job("a/j", run=3).at(25).delete("Job", "a/j")
    lab.at(45).job("a/j").at(50)
    assert lab.replayable() == {
        "a/j": (0, 10),
        "a/j.2": (0, 10),
        "a/j.3": (20, 5),
        "a/j.4": (25, 20),
        "a/j.5": (50, None),
    }


def test_a_rerun_of_the_longest_name_still_loads():
    name, matrix = "a/" + "n" * 100, {"K": ["v" * 60]}
    lab = Diary().job(name, matrix=matrix).at(0).job(name, matrix=matrix, run=2).at(5)
    assert [len(job_id) for job_id in lab.replayable()] == [130, 130]


def test_jobs_given_up_before_they_ran_are_left_out_and_counted():
    lab = Diary().job("a/a-runs").job("a/removed").job("a/paused", suspend=True).at(0)
    lab.delete("Job", "a/removed")
    assert lab.at(5).replayable() == {"a/a-runs": (0, None)}
    assert lab.history().withdrawn == 2


def test_a_job_removed_after_a_displacement_keeps_its_longest_go():
    lab = Diary().job("a/j").at(0).job("b/j").at(100).at(110, "b/j")
    lab.delete("Job", "a/j")
    assert lab.at(130).replayable()["a/j"] == (0, 100)


def test_a_job_that_is_still_stopping_ran_until_it_was_removed():
    lab = Diary().job("a/j").at(0)
    lab.delete("Job", "a/j")
    lab.now += 40
    lab.step()
    assert lab.stopping() == ["a/j"]
    assert lab.replayable() == {"a/j": (0, 40)}


def test_a_suspended_job_is_two_runs():
    lab = Diary().job("a/j").at(0).job("a/j", suspend=True).at(30).job("a/j").at(500).at(520, "a/j")
    assert lab.replayable() == {"a/j": (0, 30), "a/j.2": (500, 20)}


def test_retries_are_one_duration_that_no_timeout_cuts_short():
    lab = Diary().job("a/j", restart="on-failure", timeout="100s").at(0).at(90, "a/j", code=1).at(170, "a/j")
    assert by_job(play(lab, *lab.lines()), "state", "end") == {"a/j": ("succeeded", 170)}


def test_a_job_that_timed_out_keeps_its_timeout():
    lab = Diary().job("a/j", timeout="100s").at(0).at(101)
    assert by_job(play(lab, *lab.lines()), "state", "end") == {"a/j": ("failed", 100)}


def test_a_refused_start_is_no_running_time():
    lab = Diary().job("a/j").at(0).at(20, "a/j", code=None, state="refused").at(30).at(35, "a/j")
    assert lab.replayable() == {"a/j": (0, 5)}


def test_since_keeps_what_was_left_of_the_runs_under_way():
    lab = Diary(3).job("a/over").job("a/across").job("a/service", restart="always").at(0)
    lab.at(50, "a/over").at(130, "a/across").job("a/new").at(140)
    assert lab.replayable(since=100) == {"a/across": (0, 30), "a/service": (0, None), "a/new": (40, None)}
    assert json.loads(lab.lines(since=100)[1])["spec"]["restart"] == "always"


def test_jobs_of_a_project_that_is_gone_are_left_out_and_counted():
    lab = Diary(2).job("a/j").job("b/j").at(0)
    lab.delete("Job", "a/j")
    lab.delete("Project", "a")
    assert lab.at(5).replayable() == {"b/j": (0, None)}
    assert lab.history().orphaned == {"a": 1}


@pytest.mark.parametrize(
    "spec",
    [
        {"gpus": 0},
        {
            "gpus": 2,
            "resources": {"gpuMemory": "12.3456%", "gpuCompute": "30%", "cpu": "1m", "memory": "1.5G"},
        },
        {"resources": {"gpuMemory": "1234567891", "memory": "77B"}},
        {"resources": {"migProfile": "1g.10gb"}},
        {"replicas": 3, "sameLabel": "rack", "priority": -2, "preemptible": False, "timeout": "1h0.5s"},
        {"checkpointEvery": "30m"},
        {"constraints": ["a in (x,y)", "!b", "c", "d!=", "mem-gb gt 3", "cuda-version>=12.10"]},
        {"tolerations": ["a", "b=", "c=d:NoExecute", {"operator": "Exists"}]},
        {"tolerations": [{"operator": "Exists", "effect": "NoSchedule"}]},
    ],
)
def test_terms_load_back_the_same_and_the_launch_does_not(spec):
    lab = Diary().job("a/j", env={"TOKEN": "hush"}, workdir="/hush", **spec).at(0)
    (arrival,) = read(lab, lab.lines())
    assert arrival.job.terms == lab.desired.jobs["a/j"].terms
    assert arrival.job.launch.command == ("true",)
    assert "hush" not in lab.lines()[0]


def test_the_grace_period_is_kept():
    lab = Diary().job("a/j", gracePeriod=0).at(0)
    assert read(lab, lab.lines())[0].job.grace_period == 0


def with_stops_saved(lab, *saved):
    """Says of each stop in the log, in order, whether the job's checkpoints counted."""
    stops = [at for at, each in enumerate(lab.logged) if isinstance(each.event, StopOrdered)]
    for at, value in zip(stops, saved, strict=True):
        event = replace(lab.logged[at].event, checkpoint_every=30 if value else None)
        lab.logged[at] = replace(lab.logged[at], event=event)
    return lab


@pytest.mark.parametrize(
    ("saved", "duration"), [((True, True), 90 + 60 + 5), ((False, True), 60 + 5), ((True, False), 5)]
)
def test_a_duration_counts_the_work_that_checkpoints_kept(saved, duration):
    lab = Diary().job("a/j", checkpointEvery="30s", workdir="/shared").at(0)
    lab.job("b/first").at(100).at(110, "b/first").job("b/second").at(180).at(190, "b/second").at(195, "a/j")
    assert with_stops_saved(lab, *saved).replayable()["a/j"] == (0, duration)


def test_a_removed_job_ran_for_what_it_kept_and_all_of_its_last_attempt():
    lab = Diary().job("a/j", checkpointEvery="30s").at(0).job("b/j").at(100).at(110, "b/j")
    lab.delete("Job", "a/j")
    assert with_stops_saved(lab.at(130), True, True).replayable()["a/j"] == (0, 90 + 20)


@pytest.mark.parametrize(
    ("spec", "outside"),
    [
        ({"workdir": "hush"}, False),
        ({"workdir": "/hush"}, True),
        ({"image": "hush", "workdir": "/hush"}, False),
        ({"image": "hush", "mounts": [{"source": "/hush", "target": "/hush"}]}, True),
    ],
)
def test_outside_storage_is_kept_without_its_path_also_through_a_server(spec, outside):
    lab = Diary().job("a/j", checkpointEvery="30m", **spec).at(0)
    assert read(lab, lab.lines())[0].job.launch.has_outside_storage == outside
    assert "hush" not in lab.lines()[0]
    served = shareable_state(AppliedRevision(lab.desired, Revision("/repo"), 0)).desired
    assert history(lab.logged, served) == history(lab.logged, lab.desired)
