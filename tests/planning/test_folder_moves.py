"""A job's working folder follows it, and where it can't, the plan and the events say so."""

import pytest
from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.model import events as e
from reconciler.model.folders import TOO_LARGE
from reconciler.model.plan import Start, Stop
from reconciler.reports.event_text import event_views
from reconciler.reports.forecast import forecast
from tests.support.clusters import HOUR, Lab, reasons, stops
from tests.support.workloads import by_job, line, play

SAVES = {"checkpointEvery": "30m"}
OLD_AGENT = {"working_folders": "stay", "agent_version": "0.1.0"}


def lab_with(working_folders="move"):
    lab = Lab()
    lab.working_folders = working_folders
    return lab.pool("x", labels={"zone": "x"}).projects(a=0, b=1)


def running_on_x(**spec):
    """a/j has run on x-0 for ten hours, and y-0 stands idle."""
    lab = lab_with().job("a/j", **spec).after(10 * HOUR)
    lab.pool("y").apply()
    return lab


def displace(lab):
    return lab.job("b/new", constraints="zone=x")


def drain(lab, node="x-0"):
    return lab.put("Node", node, state="drained")


def start_of(plan):
    return next(each for each in plan.actions if isinstance(each, Start) and each.job == "a/j")


def in_mid_move(**spec):
    lab = drain(running_on_x(**spec))
    lab.step()
    lab.exit("a/j", None, interrupted=True)
    lab.step()
    assert lab.records.jobs["a/j"].attempt.folder_from == ("x-0",)
    return lab


def told(lab):
    logged = (e.LoggedEvent(0, 0, event) for event in lab.log)
    return [each.message for each in event_views(logged) if each.job == "a/j"]


@pytest.mark.parametrize("cause", [displace, drain])
def test_a_checkpoint_that_can_follow_counts_and_the_job_does_not_wait(cause):
    lab = cause(running_on_x(**SAVES))
    plan = lab.apply()
    [stop] = (each for each in plan.actions if isinstance(each, Stop))
    assert (stop.gpu_hours, stop.checkpointed, start_of(plan).folder_from) == (0.5, True, ("x-0",))
    record = lab.records.jobs["a/j"]
    assert (record.folder_on, list(record.old_copies), plan.warnings) == (("y-0",), ["x-0"], ())


def test_a_job_still_prefers_the_node_that_has_its_folder():
    lab = drain(running_on_x())
    lab.apply()
    lab.put("Node", "x-0", state=None).put("Job", "a/j", suspend=True).apply()
    start = start_of(lab.put("Job", "a/j", suspend=None).plan())
    assert (start.placements[0].node, start.folder_from) == ("y-0", ())


def test_nodes_that_share_their_folders_move_nothing_and_lose_nothing():
    lab = lab_with("shared").job("a/j", **SAVES).after(HOUR).pool("y")
    plan = displace(lab).plan()
    assert (start_of(plan).placements[0].node, start_of(plan).folder_from, plan.warnings) == ("y-0", (), ())


def test_a_folder_that_is_too_large_keeps_a_job_with_a_checkpoint_waiting_until_it_shrinks():
    lab = running_on_x(**SAVES)
    lab.tell("a/j", folder_stays=TOO_LARGE)
    assert reasons(displace(lab).plan())["a/j"].startswith("waits for room on x-0, where its checkpoint is")
    lab.tell("a/j", folder_stays="")
    assert start_of(lab.plan()).folder_from == ("x-0",)


@pytest.mark.parametrize(
    ("accident", "cause"),
    [
        (lambda lab: lab.tell("a/j", folder_stays=TOO_LARGE), "it is larger than 20 GiB, so it stays on x-0"),
        (lambda lab: lab.report("x-0", **OLD_AGENT), "the agent of x-0 is too old to send it"),
    ],
)
def test_a_drain_that_leaves_a_folder_behind_says_so_and_counts_all_the_work(accident, cause):
    lab = running_on_x(**SAVES)
    accident(lab)
    plan = drain(lab).plan()
    assert [each.gpu_hours for each in plan.actions if isinstance(each, Stop)] == [10]
    assert f"a/j starts without its working folder: {cause}" in plan.warnings
    lab.settle()
    assert told(lab)[-1] == f"attempt 2 started on y-0[0], without its working folder: {cause}"


@pytest.mark.parametrize("end", [{"interrupted": True}, {"state": "refused"}, {"state": "vanished"}])
def test_a_move_that_is_cut_short_leaves_the_folder_and_its_checkpoint_where_they_were(end):
    lab = in_mid_move(**SAVES)
    lab.put("Job", "a/j", suspend=True).step()
    lab.exit("a/j", None, **end)
    lab.step()
    record = lab.records.jobs["a/j"]
    assert (record.attempt, record.folder_on, record.longest_run) == (None, ("x-0",), 10 * HOUR)


def test_the_timeout_does_not_count_the_move():
    lab = in_mid_move(timeout="11h")
    lab.now += 12 * HOUR
    assert not stops(lab.step())


def test_a_move_waits_for_a_silent_node_and_is_given_up_once_that_is_lost():
    lab = in_mid_move(**SAVES)
    lab.report("x-0", ready=False, silent_since=lab.now)
    assert not stops(lab.step())
    lab.now += HOUR
    assert stops(lab.step()) == [("a/j", "folder")]
    lab.settle()
    assert told(lab)[-1] == "attempt 3 started on y-0[0], without its working folder: x-0 is lost"
    assert lab.records.jobs["a/j"].retries == 0


def test_a_job_with_a_checkpoint_takes_no_other_node_while_its_own_reboots():
    lab = running_on_x(**SAVES)
    lab.put("Job", "a/j", suspend=True).apply()
    lab.report("x-0", ready=False, silent_since=lab.now)
    assert "x-0, where its checkpoint is" in reasons(lab.put("Job", "a/j", suspend=None).plan())["a/j"]


def test_a_folder_that_the_last_checkpoint_made_too_large_sends_the_job_back_to_wait():
    lab = displace(running_on_x(**SAVES))
    lab.step()
    lab.exit("a/j", None, interrupted=True)
    lab.step()
    lab.tell("a/j", starting=True, folder_stays=TOO_LARGE)
    assert stops(lab.step()) == [("a/j", "folder")]
    lab.settle()
    assert "x-0, where its checkpoint is" in reasons(lab.plan())["a/j"]


def test_a_gang_keeps_its_ranks_on_the_nodes_that_it_stays_on_and_begins_once_all_have_their_folders():
    lab = lab_with().pool("x", 3).job("a/j", replicas=3).after(HOUR).pool("y", 2)
    first, second, third = lab.running()["a/j"]
    drain(lab, first).put("Node", third, state="drained").put("NodePool", "x", rollout={"maxUnavailable": 3})
    lab.step()
    lab.exit("a/j", None, interrupted=True)
    while "a/j" not in lab.running():
        for name in lab.records.nodes:
            lab.answer(name)
        lab.step()
    assert (lab.running()["a/j"][1], lab.records.jobs["a/j"].attempt.folder_from) == (
        second,
        (first, "", third),
    )
    lab.tell("a/j", 0, starting=True, folder_arrived=True)
    assert not lab.step().events
    lab.tell("a/j", 2, starting=True, folder_arrived=True)
    assert lab.step().events == [e.FolderMoved("a/j", (first, third))]


def test_maintenance_says_that_it_waits_for_a_folder_to_leave():
    lab = running_on_x().put("NodePool", "x", maintenance={"id": "m", "run": ["reboot"]})
    lab.step()
    lab.exit("a/j", None, interrupted=True)
    for _ in range(3):
        lab.answer("x-0", hooks=False)
        waits = lab.step().waits
    assert waits[0].reason.endswith("waits until it has sent the working folder of a/j")


def test_a_checkpoint_is_not_left_behind_for_an_old_agent():
    lab = running_on_x(**SAVES)
    lab.report("y-0", **OLD_AGENT)
    plan = forecast(drain(lab).desired, lab.observed, lab.now, CALENDAR).plan
    assert "1 with an agent too old to fetch its folder (upgrade the agent)" in reasons(plan)["a/j"]


def test_a_job_with_an_upload_stays_off_old_agents():
    lab = lab_with().job("a/j")
    lab.report("x-0", **OLD_AGENT)

    def plan():
        job = lab.desired.jobs["a/j"]
        desired = replace(lab.desired, jobs={"a/j": replace(job, launch=replace(job.launch, upload="d"))})
        return forecast(desired, lab.observed, lab.now, CALENDAR).plan

    assert reasons(plan())["a/j"] == (
        "no node can take it: 1 with an agent too old to fetch its folder (upgrade the agent)"
    )
    lab.pool("y")
    assert start_of(plan()).placements[0].node == "y-0"


def test_in_a_simulation_a_job_resumes_on_another_node():
    lab = lab_with().pool("y", labels={"zone": "y"})
    jobs = line("b/first", 0, HOUR, constraints="zone=y"), line("a/j", 0, 10 * HOUR, **SAVES)
    played = play(lab, *jobs, line("b/new", 3.25 * HOUR, 20 * HOUR, constraints="zone=x"))
    assert by_job(played, "lost_gpu_hours", "end")["a/j"] == (0.25, 10.25 * HOUR)
