import os
import signal
from contextlib import ExitStack

import pytest

from tests.support.cli import Workspace

_GROUP_SERVERS = ExitStack()

pytest_plugins = ["tests.support.time_limit"]
pytest.register_assert_rewrite("tests.support.pages")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests mostly wait."""
    return len(os.sched_getaffinity(0)) + 1 if hasattr(os, "sched_getaffinity") else None


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """A worker runs an xdist group in one go. Its servers would use processor time for the rest of the run."""
    group = item.get_closest_marker("xdist_group")
    is_in_one_go = group and item.config.getoption("loadgroup", False)
    if is_in_one_go and not (nextitem and nextitem.get_closest_marker("xdist_group") == group):
        _GROUP_SERVERS.close()


@pytest.fixture(scope="session")
def group_servers():
    """What is put on this stack ends with the xdist group that uses it."""
    with _GROUP_SERVERS:
        yield _GROUP_SERVERS


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_config_folders(tmp_path_factory):
    """Or a developer's own login would send the tests' commands to a real cluster."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))
    os.environ["RECONCILER_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _commands_hear_ctrl_c():
    """A shell script's `&` ignores SIGINT, and every command that a test starts would inherit that."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)  # unlike SIG_IGN, a handler ends at exec


@pytest.fixture
def lab(tmp_path):
    lab = Workspace(tmp_path)
    yield lab
    lab.close()
