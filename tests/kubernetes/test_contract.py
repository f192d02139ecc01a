"""The back ends' contract suite, against a real control plane, as the service account that we ship."""

import json
import time

import pytest

from reconciler.backends.kubernetes import deadlines
from reconciler.model.policy import Policy
from reconciler.model.records import Undo
from tests.backends import test_contract_replicas as replicas
from tests.backends.harness import BackendDriver, job
from tests.backends.test_contract_checks import *  # noqa: F403
from tests.backends.test_contract_replicas import *  # noqa: F403
from tests.backends.test_contract_resets import *  # noqa: F403
from tests.backends.test_contract_state import *  # noqa: F403
from tests.support.kube import OURS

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


def test_a_pod_that_has_not_begun_gets_all_of_its_timeout(connect, plane, kubelet, monkeypatch):
    """The kubelet counts from the whole second in which it takes the Pod."""
    monkeypatch.setattr(deadlines, "QUICK_START", 0)
    kubelet.frozen = {"n0"}
    a, driver = job("a", "sleep 60"), BackendDriver(connect())
    with driver.backend.lease():
        driver.accept(a)
        driver.start(a)
        driver.until(lambda: driver.statuses(a))
        started_at = driver.records().jobs[a.id].attempt.started_at
        deadline = int(started_at) + 3600.001
        driver.accept(job("a", "sleep 60", timeout=deadline - started_at))
    assert int(time.time()) + plane.job_pods()[a.id, 0]["spec"]["activeDeadlineSeconds"] >= deadline


def test_a_resets_place_is_stored_as_the_previous_release_stored_it(driver, plane):
    """Or an upgrade in the middle of a reset would repeat or skip a hook."""
    undo = [Undo(Policy("without-hooks")), Undo(Policy("old", reset=("true",)))]
    driver.accept()
    serial = driver.reset(Policy("new", verify=("sleep", "60")), undo).serial
    driver.until(
        lambda: any(pod["metadata"]["name"].endswith(f"-{serial}-2-0") for pod in plane.items(f"{OURS}/pods"))
    )
    stored = json.loads(plane.node("n0")["metadata"]["annotations"]["gpu-reconciler/mark"])["reset"]
    assert stored == {"status": {"serial": serial, "state": "running", "stage": "verify"}, "step": 2}
