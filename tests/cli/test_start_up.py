"""What keeps start-up short, held without a clock: the modules that a command leaves alone."""

import shutil
import sys

import pytest

from reconciler.cli.commands import SECTIONS
from reconciler.wire.tokens import Token
from tests.repo.helpers import EXAMPLE
from tests.support.fleet import quiet_port

HEAVY = {
    *("cryptography", "fastapi", "filelock", "git", "httpx", "jinja2", "kubernetes"),
    *("pathspec", "psutil", "pynvml", "rich", "sqlite3"),
    *(f"reconciler.{layer}" for layer in ("agent", "backends", "client", "server", "store")),
}
LISTING_MODULES = [
    sys.executable,
    "-c",
    "import atexit, sys; atexit.register(lambda: print(*filter(sys.modules.get, list(sys.modules)), file=sys.stderr));"
    "from reconciler.cli.main import main; main()",
]


def imported(lab, *arguments):
    return set(lab.run(*arguments, command=LISTING_MODULES).stderr.split())


@pytest.fixture
def example(lab):
    shutil.rmtree(lab.repo)
    shutil.copytree(EXAMPLE, lab.repo)
    lab.commit()
    return lab


def test_validate_imports_no_heavy_module_nor_another_command(example):
    modules = imported(example, "validate")
    assert "reconciler.repo.load" in modules
    assert not modules & {*HEAVY, "jsonschema", "reconciler.scheduling", "reconciler.cli.inspecting.reads"}


def test_a_plan_from_a_snapshot_imports_no_back_end(example):
    snapshot = example.top / "snapshot.json"
    snapshot.write_text(example.run("snapshot").stdout)
    modules = imported(example, "plan", "--observed", snapshot, "--revision", "HEAD")
    assert "reconciler.scheduling" in modules
    assert modules & HEAVY == {"git"}  # it reads the commit


def test_run_reaches_the_server_with_no_planner_or_loader(lab):
    lab.env |= {
        "RECONCILER_SERVER": f"http://127.0.0.1:{quiet_port()}",
        "RECONCILER_TOKEN": Token.generate().text,
    }
    said = lab.run("run", "--", "true", command=LISTING_MODULES, status=1).stderr
    assert "can't reach" in said
    assert not set(said.split()) & {"rich", "yaml", "git", "pydantic", "reconciler.model.events"}


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_load_nothing(lab, flag):
    modules = imported(lab, flag)
    assert "typer" in modules
    assert not modules & {*HEAVY, "msgspec", "yaml"}


def test_completion_imports_only_the_command_that_is_typed(lab):
    lab.env |= {"_RECONCILER_COMPLETE": "complete_zsh", "_TYPER_COMPLETE_ARGS": "reconciler plan --o"}
    modules = imported(lab)
    assert "reconciler.cli.applying.plan" in modules
    assert not modules & {"reconciler.cli.inspecting.reads", "reconciler.repo"}


def test_the_help_lists_every_command_under_its_heading(lab):
    sections = {each.partition(":\n")[0]: each for each in lab.run("--help").stdout.split("\n\n")}
    for heading, commands in SECTIONS.items():
        assert all(f"\n  {name} " in sections[heading] for name in commands)


def test_an_unknown_command_names_the_near_one(lab):
    assert "Did you mean 'apply'" in lab.run("aply", status=1).stderr
    assert "Did you mean 'create'" in lab.run("token", "craete", status=1).stderr
