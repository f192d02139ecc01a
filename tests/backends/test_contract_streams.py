"""What every back end promises about streams into a replica. They need only `sh` and busybox's tools."""

import io
import tarfile
from contextlib import closing

import msgspec
import pytest

from reconciler.model.errors import ReconcilerError
from reconciler.wire.streams import (
    Channel,
    Exec,
    Frame,
    NothingThere,
    ReadFolder,
    StreamRequest,
    TerminalSize,
    archive_of,
    exit_code_of,
)
from tests.backends.harness import job


def open_stream(driver, a, operation):
    record = driver.records().jobs[a.id]
    request = StreamRequest("n0", a.id, record.serial, record.attempt.serial, 0, operation)
    return driver.backend.open_stream(request)


def run(driver, a, script, given=b""):
    """Its exit code, output and errors."""
    said = {Channel.OUTPUT: b"", Channel.ERRORS: b""}
    with closing(open_stream(driver, a, Exec(("sh", "-c", script)))) as stream:
        stream.send(Frame(Channel.INPUT, given))
        stream.send(Frame(Channel.INPUT_END))
        while (frame := stream.receive()).channel != Channel.END:
            said[frame.channel] += frame.data
    return exit_code_of(frame), *said.values()


def read_until(stream, text):
    said = b""
    while text not in said:
        frame = stream.receive()
        assert frame.channel != Channel.END, (said, frame)
        said += frame.data


def running(driver, script="true", **launch):
    a = job("a", f"{script}; echo up; exec sleep 600", **launch)
    driver.accept(a)
    driver.start(a)
    driver.until_logged(a, "up")
    return a


def test_a_command_runs_beside_the_job_and_is_hung_up_on_without_harm_to_it(driver):
    a = running(driver, "echo saved >file", env={"OF_THE_JOB": "yes"})
    script = "cat file -; echo $OF_THE_JOB $RECONCILER_JOB >&2; exit 3"
    assert run(driver, a, script, b"\xff\0") == (3, b"saved\n\xff\0", b"yes p/a\n")

    script = "trap 'echo >hung-up; exit' HUP; echo $TERM; while :; do stty size; sleep 0.1; done"
    with closing(
        open_stream(driver, a, Exec(("sh", "-c", script), TerminalSize(30, 100), "vt100"))
    ) as stream:
        read_until(stream, b"30 100\r\n")
        stream.send(Frame(Channel.RESIZE, msgspec.json.encode(TerminalSize(31, 101))))
        read_until(stream, b"31 101\r\n")
    driver.until(lambda: run(driver, a, "test -e hung-up")[0] == 0)
    assert [each.state for each in driver.statuses(a)] == ["running"]

    with closing(open_stream(driver, a, Exec(("sh", "-c", "echo in; sleep 600")))) as stream:
        read_until(stream, b"in")
        driver.stop(a)
        driver.ends(a)
        with pytest.raises((ReconcilerError, AssertionError)):
            read_until(stream, b"never")
    with pytest.raises(ReconcilerError):
        run(driver, a, "true")


def test_the_folder_is_read_while_the_job_runs_and_after_it_has_ended(driver):
    def entries(path):
        pieces = archive_of(open_stream(driver, a, ReadFolder(path)), pytest.fail)
        with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as archive:
            return {
                each.name: archive.extractfile(each).read() if each.isreg() else each.linkname
                for each in archive
            }

    a = running(driver, "mkdir -p out/deep; echo 1 >out/deep/file; ln -s /etc/passwd out/link")
    assert entries("out") == {"out": "", "out/deep": "", "out/deep/file": b"1\n", "out/link": "/etc/passwd"}
    driver.stop(a)
    driver.ends(a)
    assert entries("out/deep/file") == {"file": b"1\n"}
    assert entries(".")["./out/deep/file"] == b"1\n"
    with pytest.raises(NothingThere):
        entries("nothing")
