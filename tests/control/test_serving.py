"""The server's loop, on a real store with no agents."""

import threading

import pytest

from reconciler.backends.agents import AgentsBackend
from reconciler.control import serving
from reconciler.control.serving import Controller
from reconciler.model.errors import ReconcilerError
from tests.support.clusters import Lab


@pytest.fixture
def controller(tmp_path):
    backend = AgentsBackend(tmp_path, "lab")
    with backend.lease():
        controller = Controller(backend, "a branch", lambda progress: None)
        loop = threading.Thread(target=controller.run)
        loop.start()
        yield controller
        controller.stop()
        loop.join()


def test_going_back_is_followed_even_where_the_last_verdict_was_never_noted(controller, monkeypatch):
    def fail(*_, **__):
        raise ReconcilerError("git can't read the mirror")

    lab = Lab().pool().projects(a=1)
    first, second = lab.load(), lab.job("a/a1").load()
    controller.offer(first)
    with monkeypatch.context() as patch, pytest.raises(ReconcilerError):
        patch.setattr(serving, "history_warnings", fail)
        controller.offer(second)
    assert controller.accepted.desired == second.desired
    controller.offer(first)
    assert controller.accepted.desired == first.desired
