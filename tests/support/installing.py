"""Builds the wheel once for all test workers, and makes environments to install it in."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from filelock import FileLock

from tests.support.cli import PROJECT


def check(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def copy_project(target):
    shutil.copytree(
        PROJECT / "reconciler", target / "reconciler", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in (
        "pyproject.toml",
        "README.md",
        ".gitignore",
        *(each.name for each in PROJECT.glob("LICEN*")),
    ):
        shutil.copy(PROJECT / name, target)
    return target


def built_wheel(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with FileLock(shared / "wheel.lock"):
        if not any(shared.glob("wheel/*.whl")):
            source = copy_project(tmp_path_factory.mktemp("source"))
            env = os.environ | {"PIP_NO_CACHE_DIR": "1"}
            check(sys.executable, "-m", "build", "--wheel", "--outdir", shared / "wheel", source, env=env)
    return next(shared.glob("wheel/*.whl"))


def new_python(folder, *, with_dependencies):
    """An environment without the product. Linking to this one's libraries, pip included, saves installing them."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        is_pip = each.name.partition("-")[0] == "pip"
        is_library = "reconciler" not in each.name and each.suffix != ".pth" and each.name != "__pycache__"
        if is_pip or (with_dependencies and is_library):
            (packages / each.name).symlink_to(each)
    return folder / "bin"


def without_this_python(env):
    """So that only an installed copy can be imported."""
    kept = {key: value for key, value in env.items() if key not in ("PYTHONPATH", "VIRTUAL_ENV")}
    return kept | {"PIP_DISABLE_PIP_VERSION_CHECK": "1"}
