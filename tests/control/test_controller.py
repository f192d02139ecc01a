"""The server's loop, on a real store with no agents."""

import threading
from contextlib import contextmanager

import pytest

from reconciler.backends.agents.backend import AgentsBackend
from reconciler.backends.local import LocalBackend
from reconciler.control.service import ReviewedRevision
from reconciler.control.serving.controller import Controller
from reconciler.model.errors import ReconcilerError
from tests.support.cli import eventually
from tests.support.clusters import Lab


@contextmanager
def running(backend):
    with backend.lease():
        controller = Controller(backend, "a branch", lambda progress: None)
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
