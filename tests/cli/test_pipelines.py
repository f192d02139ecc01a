"""`--after` and `--cron`, and what `prune` and `delete` do with chains, with no server."""

import time
from contextlib import closing

import pytest
import yaml

from reconciler import Client, ReconcilerError, StillRunning
from reconciler.backends.local.backend import LocalBackend
from reconciler.control.authoring import edit_jobs
from reconciler.control.backend_choice import Location
from reconciler.control.local_service import LocalService
from reconciler.model.diagnostics import InvalidInput
from reconciler.repo.writing.job_flags import JobFlags
from tests.support.cli import Workspace, job

YEARLY = "0 0 29 2 *"


def quick(name, command="true", **spec):
    return job(name, command=[command], resources={}, **spec)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with closing(Workspace(tmp_path_factory.mktemp("pipelines"))) as lab:
        chain = quick("one", matrix={"N": [1, 2]}), quick("two", after="one"), quick("broken", "false")
        waiting = quick("three", after=["two", "broken"]), quick("yearly", cron=YEARLY)
        service = quick("service", restart="always", suspend=True)
        lab.write("jobs", *chain, *waiting, service, quick("lone"), quick("for-run"))
        lab.commit()
        lab.applied = lab.apply("--wait", status=1)
        yield lab


@pytest.fixture
def client(lab):
    return Client.local(lab.repo, state_dir=lab.state)


def run(client, name, command="true", **options):
    return client.run(command, **{"folder": None, "project": "team-a", "name": name, **options})


def test_apply_waits_neither_for_a_next_run_nor_for_the_child_of_a_failed_job(lab):
    reasons = {each["job"]: each["reason"] for each in lab.applied["pending"]}
    assert reasons["team-a/three"] == "waits for team-a/broken, which has failed"
    assert reasons["team-a/yearly"].startswith("its next run is due")
    assert lab.applied["failedJobs"] == ["team-a/broken"]


def test_the_flags_write_the_fields(lab):
    flags = "--after", "one", "--after-ended", "team-a/broken", "--after", "two", "--cron", "0 2 * * *"
    spec = yaml.safe_load(lab.run("run", "-p", "team-a", "--dry-run", *flags, "true").stdout)["spec"]
    assert spec["after"] == ["one", "two", {"job": "team-a/broken", "when": "ended"}]
    assert spec["cron"] == "0 2 * * *"
    with pytest.raises(ReconcilerError, match="--after: there is no job 'team-a/tow'"):
        edit_jobs.submit(lab.repo, JobFlags("new", "team-a", command=["true"], after=["tow"]))


@pytest.mark.parametrize(
    ("options", "message", "hint"),
    [
        ({"after": "brokn"}, "--after: there is no job 'team-a/brokn'", "team-a/broken"),
        ({"after": "service"}, "--after: team-a/service is a service", "port"),
        ({"after": "new"}, "--after: after goes in a circle: team-a/new → team-a/new", "Remove"),
        ({"after": "one", "after_ended": "one"}, "--after: team-a/one is listed twice", "Remove"),
        ({"after_ended": "a b"}, "--after: 'a b'", ""),
        ({"cron": "daily"}, "--cron: ", ""),
        ({"cron": "@daily", "restart": "always"}, "--cron: a service never finishes", "--restart always"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(client, options, message, hint):
    with pytest.raises(ReconcilerError) as refusal:
        run(client, "new", dry_run=True, **options)
    assert refusal.value.message.startswith(message) and hint in refusal.value.hint


def test_a_files_unknown_parent_is_an_error_at_its_line(client, tmp_path):
    (file := tmp_path / "job.yaml").write_text(
        "apiVersion: reconciler/v1\nkind: Job\nspec:\n  after: [no-such]\n"
    )
    with pytest.raises(InvalidInput) as refusal:
        run(client, "new", file=file)
    assert [(each.line, each.code) for each in refusal.value.diagnostics] == [(4, "dangling-reference")]


def test_a_child_says_why_it_waits_and_goes_on_when_its_parent_is_replaced(client):
    run(client, "prep", "false")
    run(client, "train", "echo trained", after=["prep", "one"])
    assert client.wait("prep")[0].state == "failed"
    notices = []

    def note(_, text):
        notices.append(text)
        if len(notices) % 2 == 0:
            raise StillRunning("enough")

    with pytest.raises(StillRunning):
        client.wait("train", on_notice=note, timeout=60)
    with pytest.raises(StillRunning):
        list(client.logs("train", follow=True, on_notice=note))
    assert notices == 2 * [
        "waiting: waits for team-a/prep, which has failed",
        "expected start: not until team-a/prep has run again and succeeded",
    ]
    with pytest.raises(ReconcilerError, match="circle: team-a/prep → team-a/train → team-a/prep"):
        run(client, "prep", after="train", replace=True)
    run(client, "prep", replace=True)
    output = []
    assert client.wait("train", on_output=output.append, timeout=60)[0].state == "succeeded"
    assert b"".join(output) == b"trained\n"


def test_a_submitted_job_with_cron_keeps_its_folder_and_lists_its_runs(lab, client, tmp_path):
    (tmp_path / "go.sh").write_text("test -e ran || { touch ran; exit 3; }")
    run(client, "nightly", "sh go.sh", cron=YEARLY, folder=tmp_path)
    for state in ("failed", "succeeded"):
        client.retry("nightly")
        (ended,) = client.wait("nightly", timeout=60)
        assert ended.state == state and ended.next_run > time.time()
    backend = LocalBackend(lab.state, "lab")
    records = backend.observe().records
    for days in (10, 20):
        backend.uploads.collect(records, time.time() + days * 86400)
    assert backend.uploads.has("team-a", records.submissions["team-a/nightly"].job.launch.upload)
    runs = lab.run("explain", "nightly").stdout.partition("Recent runs\n")[2].splitlines()
    assert "attempt 1" in runs[0] and runs[0].endswith("failed with exit code 3")
    assert "attempt 2" in runs[1] and runs[1].endswith("succeeded")
    assert "until `reconciler cancel nightly`" in lab.run("wait", "nightly").stderr
    with pytest.raises(ReconcilerError, match="more runs to come"):
        run(client, "nightly", replace=True)
    client.cancel("nightly")
    run(client, "nightly", cron=YEARLY, replace=True)
    assert "runs" not in lab.json("explain", "nightly")


def test_prune_and_delete_break_no_chain(lab, client):
    service = LocalService(Location(lab.repo, lab.state))
    client.retry("yearly")
    assert client.wait("yearly", timeout=60)[0].state == "succeeded"
    run(client, "child", after=["for-run", "three"])
    pruned = edit_jobs.prune(service, lab.repo, 0, dry_run=True)
    assert pruned.jobs == ("team-a/lone",)
    assert "team-a/broken (for team-a/three), team-a/for-run (for team-a/child)" in pruned.warnings[0]
    with pytest.raises(
        ReconcilerError, match=r"team-a/one is in the `after` of team-a/two \(jobs.yaml:\d+\)"
    ):
        edit_jobs.delete(service, lab.repo, ["one"], edit_jobs.Consent())
    deleted = lab.json("delete", "one", "two", "three", "--commit")
    assert deleted["warnings"] == [
        "team-a/child, from `run`, waits for a job that this deletes, and won't start"
    ]
