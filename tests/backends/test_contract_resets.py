"""What every back end promises about a node's way from one policy to another."""

import pytest

from reconciler.model import events as e
from reconciler.model.policy import Maintenance, Policy
from reconciler.model.records import Undo
from tests.backends.harness import BackendDriver, blocked_until, job


def sh(script):
    return ("sh", "-c", script)


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace").touch()
    return tmp_path / "trace"


def test_hooks_run_in_order_once_and_each_with_its_own_policy(driver, trace):
    def note(what):
        variables = "$RECONCILER_NODE $RECONCILER_POLICY $RECONCILER_SCHEDULE $RECONCILER_COMPUTE_POLICY"
        return sh(f"echo {what} {variables} >>{trace}")

    old = Policy("old", "cgpu", compute_policy=5, setup=note("wrong"), reset=note("reset"))
    new = Policy("new", "share", setup=note("setup"), reset=note("wrong"), verify=note("verify"))
    driver.accept()
    order = driver.reset(new, [Undo(old)], Maintenance("m", note("maintenance")))
    assert driver.reset_end(order).state == "done"
    driver.backend.wait(0)
    assert trace.read_text().splitlines() == [
        "reset n0 old cgpu 5",
        "maintenance n0 new share",
        "setup n0 new share",
        "verify n0 new share",
    ]
    assert driver.report().serial == order.serial


@pytest.mark.parametrize("stage", ["reset", "maintenance", "setup", "verify"])
def test_a_failure_gives_its_stage_cause_and_output_and_ends_the_reset(driver, trace, stage):
    def hook(name):
        return sh(f"echo {name} >>{trace}" + ("; seq 9999; echo broken >&2; exit 3" if name == stage else ""))

    policy = Policy("p", setup=hook("setup"), reset=hook("reset"), verify=hook("verify"))
    driver.accept()
    status = driver.reset_end(driver.reset(policy, [Undo(policy)], Maintenance("m", hook("maintenance"))))
    assert (status.state, status.stage) == ("failed", stage)
    assert status.message.startswith(f"the {stage} ") and status.message.endswith(" exited 3")
    assert status.output.endswith("9999\nbroken\n") and len(status.output) < 10_000
    assert trace.read_text().split()[-1] == stage


def test_an_undo_that_need_not_succeed_is_passed_over(driver):
    driver.accept()
    order = driver.reset(undo=[Undo(Policy("half", reset=("no-such-program",)), must_succeed=False)])
    assert driver.reset_end(order).state == "done"


def test_hooks_time_out_and_maintenance_does_not(driver):
    driver.accept()
    policy = Policy("slow", setup=("sleep", "60"), hook_timeout=0.1)
    status = driver.reset_end(driver.reset(policy, maintenance=Maintenance("m", ("sleep", "0.3"))))
    assert (status.state, status.message) == ("failed", "the setup hook timed out after 0.1s")


def test_the_next_writer_carries_a_reset_on(connect, trace, tmp_path):
    setup = sh(f"echo setup >>{trace}; {blocked_until(tmp_path / 'go')}")
    policy = Policy("p", setup=setup, verify=sh(f"echo verify >>{trace}"))
    first, second = BackendDriver(connect()), BackendDriver(connect())
    with first.backend.lease():
        first.accept()
        order = first.reset(policy)
        first.until(trace.read_text)
    with second.backend.lease():
        second.backend.wait(0)
        assert (second.report().reset.state, second.report().reset.stage) == ("running", "setup")
        (tmp_path / "go").touch()
        assert second.reset_end(order).state == "done"
    assert trace.read_text() == "setup\nverify\n"


def test_a_new_order_waits_for_the_hook_of_the_old_one_to_end(driver, trace):
    stuck = sh(f"trap 'sleep 0.2; echo ended >>{trace}; exit' TERM; echo up >>{trace}; sleep 60 & wait")
    driver.accept()
    driver.reset(Policy("stuck", setup=stuck))
    driver.until(trace.read_text)
    order = driver.reset(Policy("fixed", setup=sh(f"echo fixed >>{trace}")))
    status = driver.reset_end(order)
    assert (status.state, trace.read_text()) == ("done", "up\nended\nfixed\n")
    driver.commit(e.ResetEnded("n0", status))
    driver.until(lambda: driver.report().reset is None)


def test_no_hook_runs_beside_a_live_replica(driver, trace, tmp_path):
    a = job("a", f"echo up; {blocked_until(tmp_path / 'go')}; echo job >>{trace}")
    driver.accept(a)
    driver.start(a)
    driver.until_logged(a, "up")
    order = driver.reset(Policy("p", setup=sh(f"echo setup >>{trace}")))
    driver.backend.wait(0)
    (tmp_path / "go").touch()
    driver.reset_end(order)
    assert trace.read_text() == "job\nsetup\n"
