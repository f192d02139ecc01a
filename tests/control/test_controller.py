"""The server's loop, on a real store with no agents."""

import threading
import time
from contextlib import contextmanager

import pytest

from reconciler.backends.agents.backend import AgentsBackend
from reconciler.backends.clock import WriterClock
from reconciler.backends.local import LocalBackend
from reconciler.calendars import CALENDAR
from reconciler.control.applying.idle_watch import IdleWatch
from reconciler.control.service import ReviewedRevision
from reconciler.control.serving.controller import Controller
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Retried, RunDue
from reconciler.render.progress import result_text
from reconciler.reports.forecast import forecast
from tests.support.cli import eventually
from tests.support.clusters import DAY, Lab


@contextmanager
def running(backend, follows="a branch"):
    with backend.lease():
        controller = Controller(backend, follows, lambda progress: None)
        loop = threading.Thread(target=controller.run)
        loop.start()
        try:
            yield controller
        finally:
            controller.stop()
            loop.join()


@pytest.fixture
def controller(tmp_path):
    with running(AgentsBackend(tmp_path, "lab")) as controller:
        yield controller


def test_going_back_is_followed_even_where_the_last_verdict_was_never_noted(controller, monkeypatch):
    def fail(*_, **__):
        raise ReconcilerError("git can't read the mirror")

    lab = Lab().pool().projects(a=1)
    first, second = lab.load(), lab.job("a/a1").load()
    controller.take_revision(first)
    with monkeypatch.context() as patch, pytest.raises(ReconcilerError):
        patch.setattr("reconciler.control.serving.controller.history_warnings", fail)
        controller.take_revision(second)
    assert controller.accepted.desired == second.desired
    controller.take_revision(first)
    assert controller.accepted.desired == first.desired


def test_idleness_is_counted_by_the_back_ends_clock(tmp_path, monkeypatch):
    """On Kubernetes that is the API server's."""
    backend, times = AgentsBackend(tmp_path, "lab", WriterClock(lambda: time.time() + DAY)), []
    monkeypatch.setattr(IdleWatch, "has_work", True)
    monkeypatch.setattr(IdleWatch, "poll", lambda _, samples, now: times.append(now))
    with running(backend) as controller:
        threading.Thread(target=controller.watch_idle_jobs).start()
        assert eventually(lambda: times)[0] == pytest.approx(backend.observe().at, abs=600)


def test_apply_retries_the_resets_from_before_it_and_not_the_one_that_it_set_going(tmp_path):
    tries, lab = tmp_path / "tries", Lab().pool().projects(a=1)
    first = lab.load()
    hooks = {"setup": ["sh", "-c", 'echo try >> "$0"; exit 1', str(tries)]}
    lab.put("GpuPolicy", "linked", schedule="topology", hooks=hooks)
    pushed = lab.put("NodePool", "gpu", gpuPolicy="linked").load()

    def tries_at_rest():
        eventually(lambda: controller.progress(0).rest)
        return len(tries.read_text().split())

    def fetch_and_load():
        controller.take_revision(pushed)
        eventually(tries.exists)
        return ReviewedRevision(pushed, "", False, None)

    with running(LocalBackend(tmp_path / "state", "lab")) as controller:
        controller.take_revision(first)
        controller.apply(fetch_and_load)
        assert tries_at_rest() == 1
        controller.apply(fetch_and_load)
        assert tries_at_rest() == 2


@pytest.mark.parametrize("is_held_up", [False, True])
def test_an_approved_transition_goes_ahead_in_its_window_whatever_runs_by_then(
    tmp_path, monkeypatch, is_held_up
):
    def approve():
        observed, desired = controller.change(lambda backend: backend.observe()), lab.desired
        approval = forecast(desired, observed, observed.at, CALENDAR).plan.disruption()
        replacing = controller.accepted.desired.content_hash
        controller.apply(lambda: ReviewedRevision(lab.load(), replacing, False, approval))
        return eventually(lambda: controller.progress(0).rest).result

    def records():
        return controller.change(lambda backend: backend.observe().records)

    opens = time.time() + DAY
    monkeypatch.setattr(CALENDAR, "next_time", lambda *_: opens)
    lab = Lab().pool(rollout={"window": {"cron": "0 22 * * 6", "duration": "6h"}}).projects(a=1)
    if is_held_up:  # a node that is blocked for good keeps the approval in force
        lab.put("GpuPolicy", "broken", schedule="topology", hooks={"setup": ["false"]})
        lab.pool("other", gpuPolicy="broken")
    lab.job("a/late").put("Job", "a/late", command=["sleep", "600"], cron="0 0 * * *")
    backend = LocalBackend(tmp_path / "state", "lab")
    try:
        with running(backend, follows="") as controller:
            controller.apply(lambda: ReviewedRevision(lab.load(), "", False, None))
            eventually(lambda: controller.progress(0).rest)
            lab.put("NodePool", "gpu", maintenance={"id": "driver", "run": ["true"]})
            result = approve()
            assert (result.windows[0].stops, result.needs_approval) == ((), False)
            assert "1 node waiting for a window" in " ".join(result_text(result))
            assert (controller.accepted.approval is not None) == is_held_up
            job = lab.desired.jobs["a/late"]
            controller.change(lambda backend: commit(backend, [Retried(job.id, "ann"), RunDue(job.id)]))
            eventually(lambda: records().jobs[job.id].attempt)
        opens = time.time()
        with running(backend, follows="") as controller:
            eventually(lambda: records().nodes["gpu-0"].maintenance_id == "driver")
    finally:
        with backend.lease():
            backend.forget()


def commit(backend, events):
    observed = backend.observe()
    backend.commit(events, observed.at, observed.records.counters.serial)


def test_other_work_is_held_back_while_the_loop_has_some(controller):
    controller.take_revision(Lab().projects(a=1).load())
    other = threading.Thread(target=controller.wait_until_idle)

    def write(_):
        other.start()
        other.join(0.1)
        return other.is_alive()

    assert controller.change(write)
    other.join(60)
    assert not other.is_alive()
