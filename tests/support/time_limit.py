"""Gives each test's set-up, call and teardown a time limit, so that a test that hangs can't hang the run.

At the limit a signal makes the test fail where it is, with the stacks of all threads, and its fixtures are torn down as
usual. The signal is repeated, since a `finally` or the next fixture may hang too. Where that doesn't end it, as in C
code, the process prints the stacks and exits, which ends the run.

pytest-timeout and pytest's `faulthandler_timeout` both stop their timer at a test's first failure, before its teardown.
"""

import faulthandler
import os
import signal
import tempfile

import pytest

_STDERR = pytest.StashKey[int]()
_EXIT_AFTER = 2  # times the limit
_REPEAT_AFTER = 0.2


def pytest_addoption(parser):
    parser.addini(
        "time_limit", "Seconds for a test's set-up, call or teardown; 0 for a debugger", default="300"
    )


def pytest_configure(config):
    config.stash[_STDERR] = descriptor = os.dup(2)  # during a test, 2 is captured
    config.add_cleanup(lambda: os.close(descriptor))


def _stacks():
    with tempfile.TemporaryFile("w+") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        return file.read()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    limit = float(item.config.getini("time_limit"))
    if not limit:
        return (yield)
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"it took over {limit:g}s\n\n{_stacks()}"))
    signal.setitimer(signal.ITIMER_REAL, limit, _REPEAT_AFTER * limit)
    faulthandler.dump_traceback_later(_EXIT_AFTER * limit, file=item.config.stash[_STDERR], exit=True)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()


pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup
