"""Streams into real containers, through the back end: commands, terminals, ports and folders."""

import io
import os
import tarfile
import threading
from contextlib import closing

import pytest

from reconciler.backends.kubernetes import streams
from reconciler.control.inside.commands import RunningCommand
from reconciler.model.errors import ReconcilerError
from reconciler.model.records import Placement
from reconciler.wire.streams import (
    Channel,
    Connect,
    Exec,
    Frame,
    NothingThere,
    ReadFolder,
    StreamRequest,
    TerminalSize,
)
from tests.backends import harness
from tests.support.cli import eventually
from tests.support.kube import OURS
from tests.support.kube_cluster.images import BARE_IMAGE, USER_IMAGE

pytestmark = pytest.mark.xdist_group("kubelet")

SERVE = """
mkdir -p out/deep; echo saved >out/deep/-f; ln out/deep/-f out/same; ln -s /etc out/link; mkfifo stop
nc -ll -p $PORT_ECHO -e cat &
echo up; cat stop
"""


def open_stream(driver, job, operation):
    record = driver.records().jobs[job.id]
    serial = record.attempt.serial if record.attempt else 0
    return driver.backend.open_stream(StreamRequest("n0", job.id, record.serial, serial, 0, operation))


def finish(stream, given=()):
    """The exit code, the output and the errors."""
    output, errors = bytearray(), bytearray()
    return RunningCommand(stream).finish(given, output.extend, errors.extend), bytes(output), bytes(errors)


def read_until(stream, wanted):
    seen = b""
    while wanted not in seen:
        frame = stream.receive()
        assert frame.channel == Channel.OUTPUT, (seen, frame)
        seen += frame.data
    return seen


def entries(stream):
    code, output, errors = finish(stream)
    assert (code, errors) == (0, b"")
    with tarfile.open(fileobj=io.BytesIO(output)) as tar:
        return {each.name: each.linkname if each.issym() else each.size for each in tar if not each.islnk()}


def test_a_job_is_reached_while_it_runs_and_its_folder_afterwards(driver, plane, monkeypatch):
    env = {"PATH": "/opt/mine:$PATH", "WORD": "it's $(me)"}
    job = harness.job("a", SERVE, image=USER_IMAGE, env=env, ports=("echo", "silent"), mounts=())
    bare = harness.job("bare", ["sleep", "600"], image=BARE_IMAGE, mounts=())
    driver.accept(job, bare)
    driver.start(job)
    driver.start(bare, Placement("n0", (1,)))
    assert "has no shell" in driver.ends(bare)[0].message
    driver.acknowledge(bare)
    driver.start(bare, Placement("n0", (1,)))
    driver.until_logged(job, "up")

    def sh(script, given=()):
        return finish(open_stream(driver, job, Exec(("sh", "-c", script))), given)

    said = sh('echo "$(id -u) $PWD ${PATH%%:*} $WORD $RECONCILER_JOB"; echo oh >&2; exit 7')
    assert said == (7, b"1000 /job /opt/mine it's $(me) p/a\n", b"oh\n")
    assert finish(open_stream(driver, job, Exec(("absent",))))[0] == 127
    much = os.urandom(24 << 20)  # more than all buffers on the way hold
    code, echoed, _ = sh("cat", [much])
    assert (code, len(echoed), hash(echoed)) == (0, len(much), hash(much))
    assert sh("exec cat >/tmp/sent", [much])[0] == 0  # containerd ends the input of a command with no output
    assert sh("wc -c </tmp/sent")[1] == b"%d\n" % len(much)

    with closing(open_stream(driver, job, Exec(("sh",), TerminalSize(30, 100), "vt220"))) as terminal:
        terminal.send(Frame(Channel.INPUT, b"echo $TERM $(stty size) $((6 * 7))\n"))
        read_until(terminal, b"vt220 30 100 42")
        terminal.send(Frame(Channel.RESIZE, b'{"rows": 40, "columns": 120}'))
        wait = b"until [ \"$(stty size)\" = '40 120' ]; do sleep 0.05; done; echo $((6 * 8)); sleep 601\n"
        terminal.send(Frame(Channel.INPUT, wait))
        read_until(terminal, b"48")
    with closing(open_stream(driver, job, Exec(("sh", "-c", "sleep 602 & echo up; wait")))) as piped:
        read_until(piped, b"up")
    eventually(lambda: b"sleep 60" not in sh("ps")[1])  # both were hung up on

    monkeypatch.setattr(streams, "LINGER_SECONDS", 0.5)
    with closing(open_stream(driver, job, Connect("echo"))) as port:
        threading.Thread(target=port.send, args=[Frame(Channel.INPUT, b"x" * 100_000 + b"end")]).start()
        assert read_until(port, b"end") == b"x" * 100_000 + b"end"
        assert finish(port) == (0, b"", b"")
    with pytest.raises(ReconcilerError, match=r"nothing in p/a listens on its port silent \(8001\)"):
        finish(open_stream(driver, job, Connect("silent")))

    def check_folder():
        found = entries(open_stream(driver, job, ReadFolder("out")))
        assert found.keys() > {"out", "out/deep", "out/link"} and found["out/link"] == "/etc"

    check_folder()
    assert entries(open_stream(driver, job, ReadFolder("out/deep/-f"))) == {"-f": 6}
    for path, error in (("out/link/hosts", "no link is followed"), ("../x", "isn't a path within")):
        with pytest.raises(ReconcilerError, match=error):
            open_stream(driver, job, ReadFolder(path))
    with pytest.raises(NothingThere, match="has no 'out/absent'"):
        open_stream(driver, job, ReadFolder("out/absent"))

    driver.until(lambda: not driver.statuses(bare)[0].starting)
    assert finish(open_stream(driver, bare, Exec(("touch", "made")))) == (0, b"", b"")
    assert entries(open_stream(driver, bare, ReadFolder())) == {".": 0, "./made": 0}

    with closing(open_stream(driver, job, Exec(("sh", "-c", "echo >stop; sleep 600")))) as last:
        assert driver.ends(job)[0].exit_code == 0
        assert finish(last)[0] != 0
    with pytest.raises(ReconcilerError, match="p/a has ended"):
        sh("true")
    driver.acknowledge(job)
    check_folder()
    eventually(lambda: len(plane.items(f"{OURS}/pods")) == 3)  # no reader is left
