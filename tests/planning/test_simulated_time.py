"""`simulate` and `history` with parents, schedules, windows and reservations."""

import pytest

from reconciler.calendars import CALENDAR
from reconciler.model.diagnostics import InvalidInput
from tests.planning.test_history import START, Diary
from tests.support.clusters import DAY, HOUR, Lab
from tests.support.workloads import by_job, line, play, read

MONDAY = 1_799_020_800  # 2027-01-04 00:00 UTC
SATURDAY_NIGHT = 5 * DAY + 22 * HOUR
UPGRADE = {"id": "driver", "run": ["upgrade"]}


def cluster(**pool):
    return Lab().pool(**pool).projects(a=0, b=1)


def runs(played, job_id):
    return [(each.arrival, each.start, each.state) for each in played.jobs if each.job == job_id]


@pytest.mark.parametrize("queue", [True, False])
def test_a_child_waits_from_when_its_parent_has_ended_even_if_that_arrives_later(queue):
    lines = line("a/train", 0, 50, after=["prep"]), line("a/prep", 100, 20), line("b/urgent", 120, 5)
    played = play(cluster(), *lines[: 3 if queue else 2], queue=queue)
    assert by_job(played, "eligible", "start")["a/train"] == (120, 125 if queue else 120)
    assert played.projects[0].max_wait == (5 if queue else 0)


def test_a_failed_parent_leaves_its_child_waiting_and_a_service_ends_for_its_child():
    played = play(
        cluster(gpus=4),
        line("a/prep", 0, 100, timeout="10s"),
        line("a/train", 0, 1, after=["prep"]),
        line("a/server", 0, 500, restart="always"),
        line("a/report", 0, 1, after=[{"job": "server", "when": "ended"}]),
    )
    assert by_job(played, "reason")["a/train"] == "waits for a/prep, which has failed"
    assert by_job(played, "state", "end")["a/server"] == ("succeeded", 500)
    assert by_job(played, "start")["a/report"] == 500


@pytest.mark.parametrize(("parent", "code"), [("nobody", "dangling-reference"), ("two", "cycle")])
def test_a_bad_parent_is_an_error_at_its_line(parent, code):
    with pytest.raises(InvalidInput) as raised:
        read(cluster(), [line("a/free"), line("a/one", after=[parent]), line("a/two", after=["one"])])
    assert [(each.line, each.code) for each in raised.value.diagnostics] == [(2, code)]


def test_each_cron_run_counts_as_a_job_for_as_long_as_the_others_last():
    lab = cluster().put("Cluster", "lab", timeZone="Europe/Berlin")
    lines = (
        line("a/nightly", 0, 600, cron="0 2 * * *"),
        line("b/day", DAY, DAY - HOUR),
        line("b/last", 3 * DAY, 1),
    )
    played = play(lab, *lines, start=MONDAY)
    assert runs(played, "a/nightly") == [
        (HOUR, HOUR, "succeeded"),
        (DAY + HOUR, 2 * DAY - HOUR, "succeeded"),
        (2 * DAY + HOUR, 2 * DAY + HOUR, "succeeded"),
    ]
    assert [(each.run, each.attempts) for each in played.jobs[:3]] == [(1, 1), (2, 1), (3, 1)]
    assert (played.projects[0].jobs, played.projects[0].max_wait) == (3, 22 * HOUR)
    assert (played.start, played.end) == (MONDAY, 3 * DAY + 1)
    dropping = play(lab, *lines, start=MONDAY, queue=False)
    assert [state for *_, state in runs(dropping, "a/nightly")] == ["succeeded", "dropped", "succeeded"]
    assert len(play(lab, lines[0], start=MONDAY).jobs) == 7
    assert len(play(lab, lines[0], start=MONDAY, cron_until=0).jobs) == 1


def test_a_nightly_pipeline_keeps_its_order():
    nightly = {"cron": "0 2 * * *"}
    lines = line("a/train", 0, 50, after=["prep"], **nightly), line("a/prep", 0, 100, **nightly)
    played = play(cluster(gpus=2), *lines, start=MONDAY, cron_until=2 * DAY)
    assert [start for _, start, _ in runs(played, "a/train")] == [2 * HOUR + 100, DAY + 2 * HOUR + 100]
    assert played.projects[0].max_wait == 0


def test_a_reservation_begins_at_its_date():
    lab = cluster().put(
        "Reservation", "r", project="a", gpus=1, start="2027-01-05 00:00", end="2027-03-01 00:00"
    )
    lines = line("b/long", 0, 9 * DAY), line("a/paper", 10, 60), line("a/huge", gpus=9)
    played = play(lab, *lines, start=MONDAY)
    assert by_job(played, "start")["a/paper"] == DAY
    assert played.end == 10 * DAY + 60
    assert by_job(play(lab, *lines, start=MONDAY - 30 * DAY), "start")["a/paper"] == 9 * DAY


def test_a_transition_that_waits_for_its_window_shows_its_cost_and_a_held_one_ends_the_run():
    lab = cluster(count=2, rollout={"window": {"cron": "0 22 * * 6", "duration": "6h"}, "maxUnavailable": 1})
    base = lab.desired
    lab.put("NodePool", "gpu", maintenance=UPGRADE)
    endless = line("a/one"), line("a/two")
    played = play(lab, *endless, start=MONDAY, set_up_by=base)
    assert played.projects[0].lost_gpu_hours == 2 * SATURDAY_NIGHT / HOUR
    assert play(lab, *endless, start=MONDAY).projects[0].displaced == 0
    [warning] = play(lab, line("a/one", 0, 60), start=MONDAY, set_up_by=base).warnings
    assert "gpu-0, gpu-1 still waited for its window" in warning

    lab.projects(b=2)
    firm = [line(f"b/firm{number}", preemptible=False) for number in range(3)]
    held = play(lab, *firm, start=MONDAY, set_up_by=base)
    assert [each.state for each in held.jobs] == ["running", "running", "pending"]
    assert "was still in transition" in held.warnings[0]


def test_history_has_each_cron_run_from_when_it_was_due():
    lab = Diary().job("a/tick", cron="0 * * * *").at(0)
    first = CALENDAR.next_time("0 * * * *", "UTC", START) - START
    assert lab.history().arrivals == []
    lab.at(first).at(first + 10, "a/tick").job("a/tick", cron="0 * * * *", run=2).at(first + 20)
    lab.at(first + HOUR).at(first + HOUR + 30, "a/tick")
    assert lab.replayable() == {"a/tick": (0, 10), "a/tick.2": (HOUR, 30)}
    assert {each.origin for each in read(lab, lab.lines())} == {START + first}
    assert lab.history().withdrawn == 0


def test_in_history_a_child_arrives_when_its_parent_has_ended():
    lab = Diary().job("a/prep").job("a/child", after=["prep"]).at(0)
    assert (list(lab.replayable()), lab.history().awaiting_parents) == (["a/prep"], 1)
    lab.at(100, "a/prep").at(130, "a/child")
    assert lab.replayable() == {"a/prep": (0, 100), "a/child": (100, 30)}
