"""Uploads to a real server, and what its nodes may fetch."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing

import psutil
import pytest

from reconciler import Client
from reconciler.backends.agents.backend import AgentsBackend
from reconciler.client.connection import Refused, Unavailable, call, connect
from reconciler.client.identity import AgentFolder
from reconciler.client.service import RemoteService
from reconciler.control.uploading import send_folder
from reconciler.wire.uploads import (
    ARCHIVE_PATH,
    PART_SIZE,
    UPLOAD_PATH,
    File,
    Manifest,
    UploadReply,
    UploadRequest,
)
from reconciler.wire.versions import decode
from tests.support.fleet import LiveFleet, project
from tests.support.uploads import files_in, write_files

pytestmark = pytest.mark.xdist_group("uploads")

# Half way through that request's body, when two requests of four parts each have been stored.
KILLED_IN_ITS_FOURTH_REQUEST = """
import itertools, os, signal
from httpcore._backends.sync import SyncStream
from reconciler.cli.main import main

def write(self, data, timeout=None, write=SyncStream.write, bodies=itertools.count(1)):
    if len(data) > 1 << 20 and next(bodies) == 3:
        write(self, data[: len(data) // 2], timeout)
        os.kill(os.getpid(), signal.SIGKILL)
    write(self, data, timeout)

SyncStream.write = write
main()
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with closing(LiveFleet(tmp_path_factory.mktemp("fleet"))) as fleet:
        fleet.write("projects", project("team-a", members=["ana"]), project("team-b", members=["bo"]))
        fleet.serve(fleet.repo).says("is applied")
        fleet.ana = fleet.token("user", "ana")
        yield fleet


def post(fleet, request):
    with connect(fleet.url, fleet.ana) as client:
        answer = call(client, "POST", UPLOAD_PATH.format(project="team-a"), message=request)
    return decode(answer.content, UploadReply, 1, "the answer")


def stored(fleet, digest):
    return files_in(AgentsBackend(fleet.state, "lab").uploads.archive("team-a", digest))


def test_only_a_member_sends_a_folder(fleet, tmp_path):
    write_files(tmp_path, {"a": "1"})
    assert stored(fleet, RemoteService(fleet.url, fleet.ana).upload("team-a", tmp_path)) == {"a": b"1"}
    for token in (fleet.token("user", "bo"), fleet.token("read")):
        with pytest.raises(Refused) as refusal:
            RemoteService(fleet.url, token).upload("team-a", tmp_path)
        assert refusal.value.status == 403
    with pytest.raises(Refused, match="there is no project 'absent'"):
        RemoteService(fleet.url, fleet.token("admin")).upload("absent", tmp_path)


def test_the_server_has_the_limits_too(fleet):
    with pytest.raises(Refused, match=r"limit is 256 MiB.*'data.bin'"):
        post(fleet, UploadRequest(Manifest(1, {"data.bin": File(1 << 30)})))
    with pytest.raises(Refused, match="at most 512 KiB"):
        post(fleet, UploadRequest(None, (bytes(PART_SIZE + 1),)))


def test_a_large_folder_takes_flat_memory(fleet, tmp_path):
    server, peaks = psutil.Process(fleet.server.process.pid), []

    def send(request):
        peaks.append(server.memory_info().rss)
        return post(fleet, request)

    send_folder(write_files(tmp_path, {"large": os.urandom(96 << 20)}), send)
    assert max(peaks) - peaks[0] < 48 << 20


def test_an_upload_goes_on_where_a_killed_server_left_it(fleet, tmp_path):
    files, requests = {"large": os.urandom(16 << 20)}, []

    def send(request):
        requests.append(request)
        if len(requests) == 4:  # within about a request's time
            threading.Timer(0.01, fleet.server.process.kill).start()
        return post(fleet, request)

    with pytest.raises(Unavailable):
        send_folder(write_files(tmp_path, files), send)
    fleet.restart_server()
    reply = post(fleet, requests[0])
    assert not reply.digest and len(reply.missing) <= 24
    digest = RemoteService(fleet.url, fleet.ana).upload("team-a", tmp_path)
    fleet.restart_server()
    assert stored(fleet, digest) == files


def test_a_run_that_is_killed_in_its_upload_makes_no_job_and_the_next_goes_on_from_there(fleet, tmp_path):
    files = {"large": os.urandom(16 << 20)}
    write_files(tmp_path, files)
    words = [
        sys.executable,
        "-c",
        KILLED_IN_ITS_FOURTH_REQUEST,
        "run",
        "-d",
        "--name",
        "killed",
        "--",
        "true",
    ]
    done = subprocess.run(words, cwd=tmp_path, env=fleet.env | {"RECONCILER_TOKEN": fleet.ana})
    assert done.returncode == -signal.SIGKILL and "killed" not in fleet.views("jobs")
    sent = []
    digest = send_folder(tmp_path, lambda request: sent.extend(request.parts) or post(fleet, request))
    assert len(sent) == 24 and stored(fleet, digest) == files


def test_a_node_fetches_an_upload_only_while_it_has_the_job(fleet, tmp_path):
    def fetch(node, project="team-a"):
        identity = AgentFolder(fleet.agent_dir(node)).credential
        with connect(fleet.url, json.loads(identity.read_text())["credential"]) as client:
            return files_in(
                [call(client, "GET", ARCHIVE_PATH.format(project=project, digest=digest)).content]
            )

    fleet.agent("gpu-0")
    fleet.agent("gpu-1", gpus=0)
    digest = RemoteService(fleet.url, fleet.ana).upload("team-a", write_files(tmp_path, {"code": "x"}))
    client = Client(fleet.url, fleet.ana)
    client.run("sleep 600", folder=tmp_path, name="train", gpus=1)
    fleet.until_states(train="running")
    assert fetch("gpu-0") == {"code": b"x"}
    for asked in (["gpu-1"], ["gpu-0", "team-b"]):
        with pytest.raises(Refused, match="has this upload"):
            fetch(*asked)
    client.cancel("train")
    fleet.until_states(train="cancelled")
    with pytest.raises(Refused, match="has this upload"):
        fetch("gpu-0")
