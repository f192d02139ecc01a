import pytest

from reconciler.backends.local import LocalBackend
from tests.backends.harness import Driver, machines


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


@pytest.fixture(params=["local"])
def connect(request):
    """The contract suite runs against each fixture that is named here. Its nodes are n0 and n1."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def driver(connect):
    backend = connect()
    with backend.lease():
        yield Driver(backend)
