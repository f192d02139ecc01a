import sys
from pathlib import Path

import pytest

from benchmarks.bench import Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, Path(sys.executable).with_name("reconciler"), scale=0.001, runs=1)
