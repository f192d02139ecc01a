"""Tab, pressed in real shells after `--install-completion`."""

import os
import pty
import select
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.cli import eventually, need


@contextmanager
def terminal(shell, lab):
    """Gives a function that types keys, and waits until the screen shows some text."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", shell, "-i"],
        cwd=lab.repo,
        env=lab.env,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return text.encode() in screen

    def press(keys, until):
        screen.clear()
        os.write(ours, keys.encode())
        try:
            eventually(lambda: shows(until), timeout=30)
        except AssertionError:
            pytest.fail(f"after {keys!r}, no {until!r} in {screen.decode(errors='replace')!r}")

    try:
        yield press
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_the_first_tab_completes_commands_options_choices_and_files(lab, shell):
    need(shell, shutil.which(shell))
    home = lab.top / "home"
    home.mkdir()
    lab.env = {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TERM": "xterm",
    }
    (home / ".local/share/fish/generated_completions").mkdir(
        parents=True
    )  # or fish starts to index every manual
    said = lab.run(
        command=[shell, "-c", "reconciler --install-completion; reconciler --show-completion; exit"]
    )
    assert f"{shell} completion installed" in said.stdout and "_RECONCILER_COMPLETE" in said.stdout
    with terminal(shell, lab) as press:
        press("echo rea''dy\n", "ready")
        for typed, rest in (
            ("vali", "date"),
            ("plan --obs", "erved"),
            ("plan -o mar", "kdown"),
            ("token rev", "oke"),
            ("plan --observed mach", "ines.yaml"),
        ):
            press(f"reconciler {typed}\t", rest)
            press("\x15", "")
