"""Types the README's and the tutorial's `sh` blocks into one real shell each, in a copy of the project.

A `text` block right after one is what it must print. `UPDATE_GOLDEN=1` writes those anew. A comment just above a
block, `<!-- test: fails -->` or `<!-- test: repeat -->`, says that its last command fails, or that the reader is told
to wait for its output.
"""

import os
import re
import shlex
import subprocess
import time
from contextlib import suppress
from itertools import pairwise

import psutil
import pytest

from tests.support.cli import PROJECT, eventually
from tests.support.fleet import quiet_port
from tests.support.installing import built_wheel, check, copy_project, new_python, without_this_python
from tests.support.manual import DOCS, README, blocks

# These would run this test again, or fetch every dependency. The tests make their environments instead.
RUN_BY_CI = ("make demo", "make test")
MAKES_THE_ENVIRONMENT = "python3 -m venv ../reconciler-venv"

SHOWN_HOME, SHOWN_ADDRESS = "/home/you", "127.0.0.1:8640"
VARYING = re.compile(
    r"(?:(?<=commit )|(?<=base ))[0-9a-f]{8}|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d|[\d.]+(?= GPU-hours)"
    r"|(?<=CPU) +(?=MEMORY)|(?<=°C  )[\d.]+ +<?\d+Mi +"
    r"|(?<=ENFORCES) +|(?<=\d  )(?:nothing|(?:,?(?:cpu|memory|projects))+)(?=\n)"
)
UNLESS_ROOT = re.compile(r"\nProjects that share a Unix user .*\n")


class Terminal:
    def __init__(self, home, env):
        self.home, self.clone = home, copy_project(home / "reconciler")
        self.scratch = home.parent
        self.address = f"127.0.0.1:{quiet_port()}"
        self.env = without_this_python(env) | {"XDG_STATE_HOME": str(home / ".local" / "state")}
        del self.env["RECONCILER_STATE_DIR"]
        self.shell = subprocess.Popen(
            ["bash", "--norc"], cwd=self.clone, env=self.env, stdin=subprocess.PIPE, text=True, bufsize=1
        )

    def type(self, text):
        """Returns the output, and the commands that failed."""
        paths = script, output, failed, done = [
            self.scratch / each for each in ("in", "out", "failed", "done")
        ]
        script.write_text(text.replace(SHOWN_ADDRESS, self.address) + "true\n")
        failed.write_text("")
        done.unlink(missing_ok=True)
        quoted = [shlex.quote(str(each)) for each in paths]
        self.shell.stdin.write(
            'set -o pipefail; failed_file={2}; trap \'echo "$BASH_COMMAND" >> "$failed_file"\' ERR\n'
            ". {0} < /dev/null > {1} 2>&1; : > {3}\n".format(*quoted)
        )
        eventually(lambda: done.exists() or self.shell.poll() is not None, 300)
        assert done.exists(), f"the shell has gone:\n{output.read_text()}"
        printed = output.read_text().replace(str(self.home), SHOWN_HOME).replace(self.address, SHOWN_ADDRESS)
        return printed, failed.read_text().splitlines()

    def close(self):
        """Returns what was still running in its folder, which it ends."""
        self.shell.kill()
        self.shell.communicate()
        deadline = time.monotonic() + 5
        while (left := self._processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        return [process.info["cmdline"] for process in left]

    def _processes(self):
        return [
            each
            for each in psutil.process_iter(["cwd", "cmdline"])
            if f"{self.home}/" in " ".join([f"{each.info['cwd']}/", *(each.info["cmdline"] or ())])
        ]


@pytest.fixture
def terminal(lab):
    terminal = Terminal(lab.top / "you", lab.env)
    yield terminal
    assert terminal.close() == [], "the page leaves these running"


def steps(page):
    """Each `sh` block, with the output that the page shows for it, if any."""
    for block, after in pairwise([*blocks(page), None]):
        shown = after if after and after.language == "text" else None
        if block.language == "sh":
            yield block, shown
        else:
            assert block.language == "text" and not shown, f"{page.name}:{block.lines[0] + 1} isn't checked"


def is_same(printed, shown):
    printed = UNLESS_ROOT.sub("", printed)
    return shown is None or VARYING.sub("…", printed) == VARYING.sub("…", shown.text)


def follow(page, terminal):
    """Returns the lines that it left out."""
    left_out, rewritten = [], []
    for block, shown in steps(page):
        lines = block.text.splitlines(keepends=True)
        held = [each for each in lines if each.strip() in (*RUN_BY_CI, MAKES_THE_ENVIRONMENT)]
        left_out += [each.strip() for each in held]
        commands = "".join(each for each in lines if each not in held)
        printed, failed = terminal.type(commands)
        deadline = time.monotonic() + (60 if block.directive == "repeat" else 0)
        while (failed or not is_same(printed, shown)) and time.monotonic() < deadline:
            time.sleep(0.5)
            printed, failed = terminal.type(commands)
        where = f"{page.name}:{block.lines[0] + 1}"
        assert failed == ([lines[-1].strip()] if block.directive == "fails" else []), f"{where}\n{printed}"
        if not is_same(printed, shown):
            assert os.environ.get("UPDATE_GOLDEN") or printed == shown.text, where
            rewritten.append((shown, printed))
    if rewritten:
        text = page.read_text(encoding="utf-8").splitlines(keepends=True)
        for shown, printed in reversed(rewritten):
            text[shown.lines[0] + 1 : shown.lines[1] - 1] = [printed]
        page.write_text("".join(text), encoding="utf-8")
    return left_out


def test_the_readme(terminal, tmp_path_factory):
    install = ["-m", "pip", "install", "--no-deps", built_wheel(tmp_path_factory)]
    tools = new_python(terminal.clone / ".venv", with_dependencies=True)
    check(tools / "python", *install, env=terminal.env)
    assert follow(README, terminal) == list(RUN_BY_CI)
    assert set(RUN_BY_CI) <= set((PROJECT / ".ci" / "run").read_text().splitlines())


def test_the_tutorial(terminal):
    new_python(terminal.home / "reconciler-venv", with_dependencies=True)
    assert follow(DOCS / "tutorial.md", terminal) == [MAKES_THE_ENVIRONMENT]
