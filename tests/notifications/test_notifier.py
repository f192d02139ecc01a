"""The notifier, on a real store and a clock of the test's own, with real receivers."""

import logging
from contextlib import closing

import pytest

from reconciler.backends.agents.backend import AgentsBackend
from reconciler.backends.notifier_state import FileSlot
from reconciler.control.notifying.notifier import Notifier, NotifierSources
from reconciler.control.notifying.outbox import GAP, RETRY_AFTER
from reconciler.model import events as e
from reconciler.model.desired import AppliedRevision
from reconciler.model.records import Placement
from reconciler.repo.load import load
from reconciler.store.access import AccessStore
from tests.support.cli import Workspace, doc, eventually, job
from tests.support.receivers import MailServer, Webhook

HOUR = 3600


class Cluster(Workspace):
    """The test commits the events that a server's steps would."""

    def __init__(self, top):
        super().__init__(top)
        self.remove("machines")
        self.now, self.hook = 1e9, Webhook()
        self.access, self.backend = AccessStore(self.state), AgentsBackend(self.state, "lab")

    def declare(self, *jobs, **project):
        self.write("projects", doc("Project", "team-a", **project), doc("Project", "team-b"))
        self.write("jobs", *jobs)
        loaded = load(self.repo)
        self.desired = loaded.require()
        self.backend.accept(AppliedRevision(self.desired, loaded.revision, self.now), "")
        self.log(*(e.Submitted(each.id, each.run_hash, each.terms) for each in self.desired.jobs.values()))
        self.restart()

    def restart(self):
        def current():
            return self.desired, self.backend.observe().records

        sources = NotifierSources(lambda: self.backend, current, self.access.secret)
        self.notifier = Notifier(sources, FileSlot(self.state), lambda: self.now)
        self.notifier.open()

    def secret(self, name, *paths):
        self.access.set_secret("team-a", name, "\n".join(map(self.hook.url, paths or [name])))

    def log(self, *events):
        self.backend.commit(events, self.now, self.backend.observe().records.counters.serial)

    def attempt(self, name, how="succeeded", then="finish", stop=None, **ended):
        name = name if "/" in name else f"team-a/{name}"
        number = self.backend.observe().records.jobs[name].attempts + 1
        self.log(
            e.Started(
                name, number, self.desired.jobs[name].terms, (Placement("gpu-0", (0,)),), 30, "default", 1
            ),
            *([e.StopOrdered(name, stop)] if stop else []),
            e.Ended(name, number, how, then, self.now, **ended),
        )

    def after(self, seconds=0, hanging=0):
        """Until all that is due has been tried."""
        self.now += seconds
        eventually(lambda: self.notifier.poll() or len(self.notifier._sends) <= hanging)
        return self.notifier.warnings


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    with cluster.backend.lease(), closing(cluster.hook):
        yield cluster


def test_each_secret_gets_what_its_project_or_job_asked_for(cluster):
    mine = [{"secret": "moves", "events": "displacement"}, {"secret": "ends", "events": ["end"]}, "failures"]
    jobs = job("train", notify=mine, restart="on-failure"), job("other"), job("theirs", "team-b")
    cluster.declare(*jobs, notify={"secret": "failures", "events": "failure"})
    for name in ("moves", "ends", "failures"):
        cluster.secret(name)
    cluster.attempt("train", "stopped", "requeue", stop="reclaim")
    cluster.attempt("train", "stopped", "requeue", stop="suspended")
    cluster.attempt("train", "failed", "retry", exit_code=3)
    cluster.attempt("train")
    cluster.attempt("other", "failed", message="timed out")
    cluster.attempt("team-b/theirs", "failed")
    assert cluster.after() == ()
    moved = "team-a/train: stopped to give borrowed GPUs back; it queues again"
    assert cluster.hook.lines("moves") == [moved]
    assert cluster.hook.lines("ends") == [ended := "team-a/train: attempt 4 succeeded"]
    assert cluster.hook.lines("failures") == [
        "team-a/train: attempt 3 failed with exit code 3; it will run again",
        "team-a/other: attempt 1 failed (timed out)",
        moved,
        ended,
    ]


def test_a_cancelled_job_ends_once(cluster):
    cluster.declare(job("train", notify="chat"))
    cluster.secret("chat")
    name, terms = "team-a/train", cluster.desired.jobs["team-a/train"].terms
    cluster.log(e.Started(name, 1, terms, (Placement("gpu-0", (0,)),), 30, "default", 1))
    cluster.log(e.StopOrdered(name, "cancelled"), e.Cancelled(name, "ana"))
    cluster.log(e.Ended(name, 1, "stopped", "finish", cluster.now))
    cluster.after()
    assert cluster.hook.lines("chat") == ["team-a/train: cancelled by ana"]


def test_a_matrix_sends_one_summary_even_across_a_restart(cluster):
    cluster.declare(job("sweep", matrix={"N": [1, 2, 3]}), notify="chat")
    cluster.secret("chat")
    first, second, third = cluster.desired.jobs
    cluster.attempt(first, "stopped", "requeue", stop="priority")
    cluster.attempt(first, "failed")
    cluster.attempt(second)
    cluster.after()
    cluster.restart()
    cluster.log(e.Cancelled(third, "ana"))
    for _ in range(2):
        cluster.after(HOUR)
    assert cluster.hook.lines("chat") == [
        "team-a/sweep: its 3 jobs finished: 1 succeeded, 1 failed, 1 cancelled, after 1 displacement."
        f" Failed: {first.removeprefix('team-a/')}"
    ]


def test_a_crash_loop_is_reported_once_an_hour(cluster):
    cluster.declare(job("api", restart="always"), notify="chat")
    cluster.secret("chat")
    for _ in range(13):
        cluster.attempt("api", "failed", "retry")
        cluster.after(300)
        cluster.restart()
    assert [line.split()[2] for line in cluster.hook.lines("chat")] == ["1", "13"]


def test_a_burst_is_one_message_with_the_failures_first(cluster):
    cluster.declare(*(job(f"j{number}") for number in range(31)), notify="chat")
    cluster.secret("chat")
    for number in range(31):
        cluster.attempt(f"j{number}", "failed" if number == 30 else "succeeded")
        cluster.after()
    cluster.after(GAP)
    _, burst = cluster.hook.posts["chat"]
    assert (burst["title"], burst["type"]) == (
        "lab: team-a/j30: attempt 1 failed, and 29 other notices",
        "failure",
    )
    assert burst["message"].splitlines()[20:] == ["and 10 more, which `reconciler events` lists"]


def test_a_receiver_that_hangs_or_refuses_holds_up_no_other_and_is_given_up(cluster, caplog):
    caplog.set_level(logging.INFO)
    cluster.declare(job("a"), job("b"), notify="chat")
    cluster.secret("chat", "hangs-s3cret", "refuses-s3cret", "works")
    cluster.hook.hanging.add("hangs-s3cret")
    cluster.hook.refusing.add("refuses-s3cret")
    cluster.attempt("a")
    for _ in range(12):
        warnings = cluster.after(HOUR, hanging=1)
    assert len(cluster.hook.posts["refuses-s3cret"]) == 1 + len(RETRY_AFTER)
    assert sorted(warnings) == [
        f"address {place} in the secret team-a/chat didn't take the last notification" for place in (1, 2)
    ]
    cluster.hook.refusing.clear()
    cluster.attempt("b")
    assert len(cluster.after(hanging=1)) == 1
    assert cluster.hook.lines("works") == [f"team-a/{name}: attempt 1 succeeded" for name in "ab"]
    assert "s3cret" not in caplog.text + (cluster.state / "notifier.json").read_text()


def test_a_restart_loses_nothing_and_repeats_nothing(cluster):
    cluster.declare(job("history"), job("a"), job("b"), job("stale"), notify="chat")
    cluster.secret("chat")
    cluster.attempt("history")
    (cluster.state / "notifier.json").write_text("{damaged")
    cluster.restart()
    cluster.attempt("a")  # and the server is killed before the notifier looks
    cluster.restart()
    cluster.after()
    cluster.attempt("b")
    cluster.after()  # it waits in the outbox
    cluster.restart()
    cluster.after(GAP)
    cluster.attempt("stale")  # by `apply`, long before the next server
    cluster.restart()
    cluster.after(48 * HOUR)
    assert cluster.hook.lines("chat") == [f"team-a/{name}: attempt 1 succeeded" for name in "ab"]


def test_a_secret_that_isnt_set_is_shown_and_gets_its_news_once_it_is(cluster):
    cluster.declare(job("a", notify="chat"))
    assert cluster.after() == ("notifications aren't sent: the secret team-a/chat isn't set",)
    cluster.attempt("a")
    cluster.after()
    cluster.secret("chat")
    assert cluster.after(GAP) == () and len(cluster.hook.posts["chat"]) == 1


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("s3cret", "isn't an Apprise URL"),
        ("json://127.0.0.1:port/s3cret", "isn't an Apprise URL"),
        ("https://127.0.0.1/s3cret", "such as jsons://"),
        ("syslog://", "isn't allowed"),
        ("dbus://", "isn't allowed"),
        ("json://127.0.0.1/s3cret?TEMPL%41TE=notes.txt", "can read the server's files"),
        ("ntfy://127.0.0.1/s3cret?attach=notes.txt", "can read the server's files"),
        ("mailto://127.0.0.1?to=s3cret@example.org&pgpprv=notes.txt", "can read the server's files"),
        ("json://127.0.0.1/s3cret\n" * 11, "from 1 to 10 addresses"),
    ],
)
def test_a_secret_that_cant_be_used_is_shown_without_its_value(cluster, caplog, address, cause):
    cluster.declare(job("a"), notify="chat")
    cluster.access.set_secret("team-a", "chat", address)
    (warning,) = cluster.after()
    assert cause in warning and warning in caplog.text and "s3cret" not in caplog.text


def test_a_mail_has_a_jobs_text_as_text(cluster):
    cluster.declare(job("a", notify="mail"))
    with closing(MailServer()) as server:
        cluster.access.set_secret("team-a", "mail", server.url)
        cluster.attempt("a", "refused", "retry", message="no <b>@everyone</b> [x](y) & z\r\nBcc: other")
        assert cluster.after() == ()
    (mail,) = server.mails
    assert (mail["To"], mail["Subject"]) == ("ana@example.org", "lab: team-a/a: attempt 1 could not start")
    text = mail.get_body().get_content()
    assert (
        "everyone" in text
        and " & z Bcc: other" in text
        and not any(each in text for each in ("<b>", "@", "]("))
    )


def test_each_run_with_cron_is_reported_and_a_matrix_once_though_its_next_has_begun(cluster):
    recurring = {"cron": "* * * * *", "notify": "chat"}
    cluster.declare(job("tick", **recurring), job("sweep", matrix={"N": [1, 2]}, **recurring))
    cluster.secret("chat")
    first, second = (name for name, each in cluster.desired.jobs.items() if each.matrix)
    for how in ("failed", "succeeded"):
        cluster.attempt("tick", how)
        cluster.attempt(first, how)
        cluster.log(e.RunDue("team-a/tick"), e.RunDue(first))
        cluster.after(GAP)
        cluster.restart()
        cluster.attempt(second)
        cluster.log(e.RunDue(second))
        cluster.after(GAP)
    assert cluster.hook.lines("chat") == [
        "team-a/tick: attempt 1 failed",
        f"team-a/sweep: its 2 jobs finished: 1 succeeded, 1 failed. Failed: {first.partition('/')[2]}",
        "team-a/tick: attempt 2 succeeded",
        "team-a/sweep: its 2 jobs finished: 2 succeeded",
    ]
