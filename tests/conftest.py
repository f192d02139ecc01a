import os
import signal

import pytest

from tests.support.cli import Workspace


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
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
