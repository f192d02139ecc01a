import os

import pytest

from tests.support.cli import Lab


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    os.environ["RECONCILER_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()
