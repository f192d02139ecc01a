"""`cron`: a job runs at its times. The lab's clock begins at 00:16:40 UTC."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from reconciler.calendars import CALENDAR
from reconciler.planning.jobs import requests
from tests.support.clusters import DAY, HOUR, Lab


def nightly():
    lab = Lab().pool(gpus=2).projects(a=2).job("a/nightly", cron="0 2 * * *")
    lab.settle()
    return lab


def at(lab, now):
    lab.now = now
    lab.settle()
    return list(lab.running())


def end(lab, now, code=0, job_id="a/nightly"):
    lab.now = now
    lab.exit(job_id, code)
    lab.settle()
    return lab.records.jobs[job_id]


def test_it_runs_at_its_time_and_not_before():
    lab = nightly()
    assert lab.step().wake_at == 2 * HOUR
    assert lab.explain("a/nightly").job.reason == "its next run is due Thu 1970-01-01 02:00 UTC"
    assert at(lab, 2 * HOUR - 1) == []
    assert at(lab, 2 * HOUR) == ["a/nightly"]
    record = end(lab, 3 * HOUR, 1)
    assert (record.outcome, record.next_run) == ("failed", DAY + 2 * HOUR)
    assert at(lab, DAY + 2 * HOUR) == ["a/nightly"]
    record = end(lab, DAY + 3 * HOUR)
    assert (record.outcome, record.attempts) == ("succeeded", 2)


def test_a_time_that_passes_during_a_run_is_skipped():
    lab = nightly()
    at(lab, 2 * HOUR)
    at(lab, DAY + 2 * HOUR)
    record = end(lab, DAY + 5 * HOUR)
    assert (record.attempts, record.next_run) == (1, 2 * DAY + 2 * HOUR)


def test_an_edit_that_comes_with_the_end_of_a_run_waits_for_the_next():
    lab = nightly()
    at(lab, 2 * HOUR)
    lab.job("a/nightly", cron="0 2 * * *", run=2)
    record = end(lab, DAY + 3 * HOUR)
    assert (record.attempts, record.next_run) == (1, 2 * DAY + 2 * HOUR)


def test_an_outage_makes_up_one_run():
    lab = nightly()
    assert at(lab, 5 * DAY) == ["a/nightly"]
    record = end(lab, 5 * DAY + HOUR)
    assert (record.attempts, record.next_run) == (1, 5 * DAY + 2 * HOUR)


def test_a_clock_that_is_set_back_repeats_no_run():
    lab = nightly()
    at(lab, 2 * HOUR)
    assert end(lab, 1.5 * HOUR).next_run == DAY + 2 * HOUR


def test_a_clock_that_was_far_ahead_does_not_silence_it():
    lab = nightly()
    at(lab, 900 * DAY)
    end(lab, 900 * DAY + 60)
    at(lab, DAY)
    assert lab.records.jobs["a/nightly"].next_run == DAY + 2 * HOUR


def test_an_edit_waits_for_the_next_time():
    lab = nightly()
    at(lab, 2 * HOUR)
    end(lab, 3 * HOUR)
    plan = lab.put("Job", "a/nightly", env={"V": "2"}).apply()
    assert (plan.actions, plan.reruns) == ((), ())
    assert at(lab, DAY + 2 * HOUR) == ["a/nightly"]


def test_a_suspended_job_makes_up_no_run():
    lab = nightly().put("Job", "a/nightly", suspend=True)
    assert at(lab, HOUR) == at(lab, 5 * HOUR) == []
    assert at(lab.put("Job", "a/nightly", suspend=None), 6 * HOUR) == []
    assert at(lab, DAY + 2 * HOUR) == ["a/nightly"]


def test_cancel_ends_the_schedule_and_retry_runs_it_now():
    lab = nightly()
    job = lab.desired.jobs["a/nightly"]
    at(lab, 2 * HOUR)
    end(lab, 3 * HOUR)
    lab.commit(requests.cancel(job, lab.records, "ann"))
    assert at(lab, 3 * DAY) == []
    lab.commit(requests.retry(job, lab.records, "ann", failed_only=False))
    assert at(lab, 3 * DAY) == ["a/nightly"]
    assert end(lab, 3 * DAY + 60).next_run == 3 * DAY + 2 * HOUR


def test_adding_cron_to_a_running_job_stops_nothing():
    lab = Lab().pool().projects(a=1).job("a/nightly").after(60)
    assert lab.put("Job", "a/nightly", cron="@daily").apply().actions == ()
    assert end(lab, 2 * HOUR).next_run == DAY


def test_a_nightly_pipeline_keeps_its_order_every_night():
    lab = nightly().job("a/report", cron="0 2 * * *", after="nightly")
    lab.settle()
    for night in (2 * HOUR, DAY + 2 * HOUR):
        assert at(lab, night) == ["a/nightly"]
        end(lab, night + 60)
        assert list(lab.running()) == ["a/report"]
        end(lab, night + 120, job_id="a/report")


def test_a_new_time_zone_moves_the_next_run():
    lab = nightly().put("Cluster", "lab", timeZone="America/New_York")
    lab.settle()
    assert lab.records.jobs["a/nightly"].next_run == 7 * HOUR


def runs_on(cron, zone, day):
    tz, found = ZoneInfo(zone), []
    now = datetime.fromisoformat(day).replace(tzinfo=tz).timestamp() - 1
    while (
        time := datetime.fromtimestamp(now := CALENDAR.next_time(cron, zone, now), tz)
    ).isoformat() < f"{day}U":
        found.append(f"{time:%H:%M}")
    return found


@pytest.mark.parametrize(
    ("cron", "day", "times"),
    [
        ("30 2 * * *", "2027-03-28", ["03:00"]),
        ("30 2 * * *", "2027-10-31", ["02:30"]),
        ("*/45 2 * * *", "2027-03-28", ["03:00"]),
        ("*/45 2 * * *", "2027-10-31", ["02:00", "02:45"]),
        ("0 */2 * * *", "2027-03-28", ["00:00", "03:00", *(f"{hour:02}:00" for hour in range(4, 24, 2))]),
        ("0 */2 * * *", "2027-10-31", [f"{hour:02}:00" for hour in range(0, 24, 2)]),
    ],
)
def test_daylight_saving_neither_skips_nor_doubles_a_run(cron, day, times):
    assert runs_on(cron, "Europe/Berlin", day) == times


def test_an_hourly_job_goes_by_elapsed_time():
    assert [len(runs_on("0 * * * *", "Europe/Berlin", day)) for day in ("2027-03-28", "2027-10-31")] == [
        23,
        25,
    ]


def test_a_run_that_ends_in_the_repeated_hour_is_not_repeated():
    second_time = datetime.fromisoformat("2027-10-31T02:10+01:00").timestamp()
    assert (
        CALENDAR.describe(CALENDAR.next_time("30 2 * * *", "Europe/Berlin", second_time), "UTC")
        == "Mon 2027-11-01 01:30 UTC"
    )
