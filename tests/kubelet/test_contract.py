"""The back ends' contract on real kubelets, where each Pod takes seconds.

By default it runs the cases that depend most on the kubelet, and with WHOLE_CONTRACT=1 all of them.
"""

import os

import pytest

from tests.backends import test_contract_replicas as replicas
from tests.backends import test_contract_resets as resets
from tests.backends.harness import job
from tests.backends.test_contract_replicas import (  # noqa: F401
    test_a_deadline_strikes_with_no_writer,
    test_a_replica_stopped_before_its_start_never_starts,
    test_a_stopped_job_that_exits_0_is_interrupted,
    test_an_end_is_reported_until_it_is_acknowledged,
)
from tests.backends.test_contract_resets import (  # noqa: F401
    test_a_new_order_waits_for_the_hook_of_the_old_one_to_end,
    test_hooks_time_out_and_maintenance_does_not,
    trace,
)

pytestmark = pytest.mark.xdist_group("kubelet")

if os.environ.get("WHOLE_CONTRACT"):
    from tests.backends.test_contract_checks import *  # noqa: F403
    from tests.backends.test_contract_replicas import *  # noqa: F403
    from tests.backends.test_contract_resets import *  # noqa: F403
    from tests.backends.test_contract_state import *  # noqa: F403

    # The images have no Python, and the cluster picks the GPUs. test_jobs.py has a gang.
    del test_a_gang_meets_at_the_port_that_rank_0_reports, test_a_start_that_may_work_later_is_refused  # noqa: F821


@pytest.mark.parametrize(("command", "code"), [("no-such-program", 127), ("/dev/null", 126)])
def test_a_command_that_cannot_run_is_a_failure_with_its_cause(driver, command, code):
    """In the place of the suite's own cases: a container's missing working folder is simply created."""
    check = replicas.test_a_command_that_cannot_run_is_a_failure_with_its_cause
    check(driver, [command], "", code, f"can't run {command!r}")


def test_a_failed_hooks_output_ends_with_its_error(driver, trace):  # noqa: F811
    resets.test_a_failure_gives_its_stage_cause_and_output_and_ends_the_reset(driver, trace, "reset")


def test_a_command_with_no_handler_is_ended_by_sigterm(driver):
    a = job("a", "echo up; exec sleep 60")
    driver.accept(a)
    driver.start(a)
    driver.until_logged(a, "up")
    driver.stop(a)
    assert [end.exit_code for end in driver.ends(a)] == [143]
