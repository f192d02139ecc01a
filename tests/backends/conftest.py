from contextlib import closing

import pytest

from reconciler.backends.local import LocalBackend
from tests.backends.harness import BackendDriver, machines
from tests.backends.remote import BackgroundAgents, ServerHarness


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def local(state):
    """Opens one cluster's local back end, afresh each time, as another command would."""

    def connect(cluster="lab"):
        return LocalBackend(state, cluster, machines("n0", "n1"))

    yield connect
    backend = connect()
    with backend.lease():
        backend.forget()


@pytest.fixture
def agents(state, tmp_path):
    with closing(BackgroundAgents(state, tmp_path / "machines")) as fleet:
        yield fleet.connect


@pytest.fixture(params=["local", "agents"])
def connect(request):
    """The contract suite runs against each fixture that is named here. Its nodes are n0 and n1."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def driver(connect):
    backend = connect()
    with backend.lease():
        yield BackendDriver(backend)


@pytest.fixture
def rig(tmp_path):
    yield (rig := ServerHarness(tmp_path))
    rig.stop_server()
    for node in rig.nodes:
        node.end_everything()
