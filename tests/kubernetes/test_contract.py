"""The back ends' contract suite, against a real control plane, as the service account that we ship."""

import pytest

from tests.backends import test_contract_replicas as replicas
from tests.backends.harness import job
from tests.backends.test_contract_replicas import *  # noqa: F403
from tests.backends.test_contract_resets import *  # noqa: F403
from tests.backends.test_contract_state import *  # noqa: F403

pytestmark = pytest.mark.xdist_group("kubernetes")


@pytest.mark.parametrize(("command", "code"), [("no-such-program", 127), ("/dev/null", 126)])
def test_a_command_that_cannot_run_is_a_failure_with_its_cause(driver, command, code):
    """In the place of the suite's own cases: a container's missing working folder is simply created."""
    check = replicas.test_a_command_that_cannot_run_is_a_failure_with_its_cause
    check(driver, [command], "", code, f"can't run {command!r}")


def test_a_start_that_may_work_later_is_refused(driver):
    """In the place of the suite's own, which names a GPU: here the cluster picks them."""
    [end] = driver.run(job("a", "true", image=" "))
    assert (end.state, end.exit_code) == ("refused", None)
    assert end.message.startswith("Kubernetes refused its Pod: ")
