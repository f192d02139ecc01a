import itertools

import pytest

from reconciler.repo.load import load
from tests.repo.helpers import BASE, write


@pytest.fixture
def repo(tmp_path):
    """Loads a cluster, a project and a pool, with the given files added or in their place."""
    numbers = itertools.count()
    return lambda **files: load(write(tmp_path / str(next(numbers)), BASE | files))
