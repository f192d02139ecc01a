import os
import pty
import re
import select
import signal

import pytest

from tests.support.cli import eventually, job


def test_usage_counts_a_job_that_ended_unnoticed_until_its_real_end(lab):
    assert lab.json("usage")["projects"] == []
    gate = lab.top / "gate"
    lab.write("jobs", job("a1", command=f"until [ -e {gate} ]; do sleep 0.1; done", resources={"gpus": 2}))
    lab.apply()
    started = lab.jobs()["team-a/a1"]["startedAt"]
    gate.touch()
    ended = eventually(lambda: lab.jobs()["team-a/a1"]["endedAt"])
    found = lab.json("usage", "--since", "1h")
    held = pytest.approx((ended - started) / 3600, abs=1e-8)
    assert found["until"] > ended
    assert [(each["project"], each["withinQuota"], each["overQuota"]) for each in found["projects"]] == [
        ("team-a", held, held),
        ("team-b", 0, 0),
    ]
    assert "OVER QUOTA" in lab.run("usage").stdout
    assert lab.run("usage", "-o", "csv", "--table", "waits").stdout.splitlines()[1].startswith("team-a,1,0,")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("usage --since 30", "has no unit"),
        ("usage --table waits", "goes with `-o csv`"),
        ("status --watch", "needs a terminal"),
        ("status --watch -o json", "neither"),
    ],
)
def test_bad_flags_are_explained(lab, arguments, message):
    done = lab.run(*arguments.split(), status=1)
    assert message in done.stderr + done.stdout


def test_watch_redraws_the_map_until_it_is_interrupted(lab):
    lab.write("jobs", job("a1"))
    lab.apply()
    lab.env |= {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    screen, terminal = pty.openpty()
    watching, seen = lab.start("status", "--watch", stdout=terminal, stderr=terminal), b""

    def shows(pattern):
        nonlocal seen
        while select.select([screen], [], [], 0)[0]:
            seen += os.read(screen, 1 << 16)
        return re.search(pattern, re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", seen.decode(errors="replace")))

    try:
        eventually(lambda: shows(r"gpu-0 \[ A   \.  \]"))
        assert shows(r"A  team-a .*█.* 1 used, quota 1, fair 1")
        lab.write("more", job("b1", "team-b"))
        lab.apply()
        eventually(lambda: shows(r"gpu-0 \[ A   B  \]"))
        watching.send_signal(signal.SIGINT)
        eventually(lambda: shows("") and watching.poll() is not None)
        assert watching.returncode == 0
    finally:
        watching.kill()
        watching.wait()
        os.close(screen)
        os.close(terminal)
