"""The fields that bring time into a repo: `after`, `cron`, `timeZone`, windows and reservations."""

from datetime import datetime

import pytest

from reconciler.model.jobs import Dependency
from tests.repo.helpers import doc, found, job, only, pool

BERLIN = doc("Cluster", "lab", "timeZone: Europe/Berlin")
SWEEP = job("matrix: {A: [1, 2]}", name="sweep")
MACHINES = doc("SimulatedNode", "main", "count: 2", "gpus: 4")


def reservation(*more, name="r", gpus=1, start="2027-01-04", end="2028-01-01"):
    spec = f"gpus: {gpus}", f"start: {start}", f"end: {end}", "project: team"
    return doc("Reservation", name, *spec, *more)


def test_a_parent_is_a_job_a_matrix_or_one_of_its_jobs(repo):
    child = job("after: [sweep, team/sweep-a-1, {job: other/j, when: ended}]")
    other = doc("Project", "other") + doc("Job", "j", "project: other", "command: x", "after: team/sweep")
    jobs = repo(x=child + SWEEP + other).require().jobs
    assert jobs["other/j"].after == (Dependency("team/sweep"),)
    assert list(map(str, jobs["team/j"].after)) == ["team/sweep", "team/sweep-a-1", "other/j (when ended)"]


def test_neither_after_nor_cron_runs_a_job_again(repo):
    plain, timed = (
        repo(x=job(*spec) + SWEEP).require() for spec in ([], ["after: sweep", "cron: 0 2 * * *"])
    )
    assert plain.jobs["team/j"].run_hash == timed.jobs["team/j"].run_hash
    assert plain.content_hash != timed.content_hash
    same = repo(x=job("after: []", "cron:") + SWEEP, cluster=doc("Cluster", "lab", "timeZone: UTC"))
    assert same.require().content_hash == plain.content_hash


MISTAKES = [
    (job("after:", "- sweep", "- swep") + SWEEP, "dangling-reference", 8, "Did you mean 'team/sweep'?"),
    (job("after: sweep-a-3") + SWEEP, "dangling-reference", 6, "no job 'team/sweep-a-3'"),
    (job("after:", "- sweep", "- team/sweep") + SWEEP, "conflict", 8, "listed twice"),
    (job("after: web") + job("restart: always", name="web"), "conflict", 6, "never succeeds"),
    (job("after: {job: sweep, when: failed}") + SWEEP, "bad-value", 6, "ended, succeeded"),
    (job("after: j"), "cycle", 6, "team/j → team/j"),
    (
        job("after:", "- sweep", "- k") + job("after: l", name="k") + job("after: j", name="l") + SWEEP,
        "cycle",
        8,
        "team/j → team/k → team/l → team/j",
    ),
    (job("after: m-a-1") + job("matrix: {A: [1]}", "after: j", name="m"), "cycle", 6, "team/j → team/m →"),
    (job(f"after: [{'a, ' * 1001}]"), "bad-value", 6, "1,000"),
    (job("cron: */5 1,13 * * *  # often"), "needs-quotes", 6, 'Quote it: "*/5 1,13 * * *".'),
    (job("cron: @daily"), "needs-quotes", 6, '"@daily"'),
    (job("cron: 0 0 2 * * *"), "bad-value", 6, "five fields"),
    (job("cron: 60 * * * *"), "bad-value", 6, "bad minute"),
    (job("cron: 0 0 30 2 *"), "bad-value", 6, "bad day-of-month"),
    (job("cron: 0 0 */31 2 1#5"), "bad-value", 6, "no time that ever comes"),
    (job("restart: always", "cron: 0 2 * * *"), "conflict", 7, "a service never finishes"),
    (pool("rollout: {window: {cron: 0 2 * * *}}", name="b"), "missing-field", 6, "window.duration"),
    (pool("rollout: {window: {duration: 6h}}", name="b"), "missing-field", 6, "window.cron"),
    (pool("rollout: {window: {cron: 0 2 * * *, duration: 0}}", name="b"), "bad-value", 6, "never be open"),
    (pool("rollout: {window: {cron: * 2 * * *, duration: 1h}}", name="b"), "needs-quotes", 6, '"* 2 * * *"'),
    (reservation(start="04.01.2027"), "bad-value", 7, "like 2027-01-04 09:00"),
    (reservation(start="2027-01-04+01:00"), "bad-value", 7, "not a date and time"),
    (reservation(start="2027-01-04 09:00 CST"), "bad-value", 7, "with an offset"),
    (reservation(start="2027-03-28 02:30"), "bad-value", 7, "doesn't exist in Europe/Berlin"),
    (reservation(end="2027-10-31 02:30"), "bad-value", 8, "like 2027-10-31T02:30+02:00"),
    (reservation(end="9999-01-01"), "bad-value", 8, "out of range"),
    (reservation(end="2027-01-04"), "conflict", 8, "end after its start"),
    (reservation().replace("team", "teem"), "dangling-reference", 9, "Did you mean 'team'?"),
    (reservation(gpus=9) + MACHINES, "over-reserved", 6, "9 GPUs, but the pools' nodes have 8"),
    (reservation("constraints: gpu-count=8") + MACHINES, "over-reserved", 6, "that match have 0"),
    (
        reservation(gpus=5) + reservation(name="s", gpus=4, start="2027-12-31") + MACHINES,
        "over-reserved",
        15,
        "with 'r' at the same time makes 9",
    ),
]


@pytest.mark.parametrize(("text", "code", "line", "words"), MISTAKES, ids=[each[3] for each in MISTAKES])
def test_a_mistake_is_one_error_at_its_line(repo, text, code, line, words):
    error = only(repo(cluster=BERLIN, x=text))
    assert (error.severity, error.file, error.code, error.line) == ("error", "x.yaml", code, line)
    assert words in f"{error.message} {error.hint}"


@pytest.mark.parametrize(
    "parent",
    [
        job("matrix: {A: []}", name="sweep"),
        job("matrix: {A: [1", name="sweep"),
        SWEEP.replace("team", "teem"),
        SWEEP.replace("project: team", ""),
        SWEEP.replace("Job", "Jbo"),
    ],
)
def test_a_broken_parent_is_the_only_error(repo, parent):
    assert only(repo(child=job("after: [sweep, sweep-a-1]"), parent=parent)).file == "parent.yaml"


@pytest.mark.parametrize(
    ("zone", "hint"),
    [("europe/berlin", "'Europe/Berlin'"), ("UTC+1", "a name like"), ("localtime", "a name")],
)
def test_an_unknown_time_zone(repo, zone, hint):
    error = only(repo(cluster=doc("Cluster", "lab", f"timeZone: {zone}"), x=reservation()))
    assert (error.code, error.line) == ("bad-value", 6) and hint in error.hint


@pytest.mark.parametrize(
    ("typed", "utc"),
    [
        ("2027-01-04", "2027-01-03 23:00"),
        ("2027-7-4 9:00", "2027-07-04 07:00"),
        ("'2027-01-04T09:00:30'", "2027-01-04 08:00:30"),
        ("2027-01-04t09:00:00.000z", "2027-01-04 09:00"),
        ("2027-01-04 09:00 UTC", "2027-01-04 09:00"),
        ("2027-01-04 09:00:00 -0500", "2027-01-04 14:00"),
        ("2027-10-31T02:30+01:00", "2027-10-31 01:30"),
    ],
)
def test_a_time_as_people_type_it(repo, typed, utc):
    start = repo(cluster=BERLIN, x=reservation(start=typed)).require().reservations["r"].start
    assert start == datetime.fromisoformat(f"{utc}+00:00").timestamp()


def test_reservations_may_follow_each_other_and_are_limited_in_number(repo):
    later = reservation(name="s", gpus=8, start="2028-01-01", end="2029-01-01")
    assert found(repo(x=reservation(gpus=8) + later + MACHINES)) == []
    assert only(repo(x="".join(reservation(name=f"r{at}") for at in range(201)))).code == "limit"
