"""Jobs from `run`: their uploads in ConfigMaps, and what is left of them when the state is lost."""

import base64
import json
import os
import zlib
from functools import partial

import pytest

from reconciler.backends.kubernetes import replicas, upload_packs
from reconciler.backends.kubernetes.annotations import VERSION, PodAnnotation
from reconciler.backends.kubernetes.names import COPY_ANNOTATION, UPLOAD_LABEL
from reconciler.backends.kubernetes.pod_specs import reader_pod
from reconciler.backends.uploads import KEPT_UNUSED_FOR
from reconciler.control.uploading import send_folder
from reconciler.model import events as e
from reconciler.model.desired import PodSettings
from reconciler.model.errors import ReconcilerError
from reconciler.model.records import Records, Submission
from tests.backends import harness
from tests.support.cli import eventually
from tests.support.kube import OURS, pod_path
from tests.support.uploads import files_in, write_files

pytestmark = pytest.mark.xdist_group("kubernetes")
K = "--kubernetes"


def packs(plane):
    return plane.items(f"{OURS}/configmaps?labelSelector={UPLOAD_LABEL}")


def test_an_upload_stores_only_what_changed_and_goes_when_no_job_names_it(connect, plane, tmp_path):
    files = {"large": os.urandom(2 << 20), **{f"src/{at}.py": f"{at}".encode() for at in range(1100)}}
    folder, send = write_files(tmp_path / "code", files), partial(connect().uploads.add, "p")
    old = send_folder(folder, send)
    before = {each["metadata"]["name"] for each in packs(plane)}
    write_files(folder, edit := {"src/0.py": b"edited"})
    new = send_folder(folder, send)
    [added] = [each for each in packs(plane) if each["metadata"]["name"] not in before]
    assert len(added["binaryData"]) == 2 and len(before) < 10  # the file and the manifest

    uploads = connect().uploads  # as after a failover
    assert not uploads.has("other", new)
    records = Records(submissions={"p/a": Submission(harness.job("a", "true", upload=new), 0.0)})
    for now in (0, KEPT_UNUSED_FOR + 1):
        uploads.collect(records, now)
    assert files_in(uploads.archive("p", new)) == files | edit
    uploads.collect(Records(), 0)
    assert uploads.has("p", new)  # as a submit asks, which takes the marks away
    uploads.collect(Records(), KEPT_UNUSED_FOR + 1)
    assert uploads.manifest("p", new)
    uploads.collect(Records(), 2 * KEPT_UNUSED_FOR + 2)
    assert not uploads.has("p", old) and packs(plane) == []


def test_more_than_etcd_should_hold_is_refused(connect, plane, tmp_path, monkeypatch):
    folder, send = (
        write_files(tmp_path / "code", {"set": bytes(33 << 20)}),
        partial(connect().uploads.add, "p"),
    )
    with pytest.raises(ReconcilerError, match=r"the limit is 32 ?Mi.*'set'"):
        send_folder(folder, send)
    monkeypatch.setattr(upload_packs, "MOST_OF_A_PROJECT", 1000)
    with pytest.raises(ReconcilerError, match="the uploads of p may take"):
        send_folder(write_files(folder, {"set": os.urandom(2000)}), send)
    assert packs(plane) == []


def test_a_writer_deletes_the_reader_of_a_cp_that_was_killed(driver, plane, monkeypatch):
    monkeypatch.setattr(replicas, "_READER_KEPT", 0)
    driver.accept()
    about = PodAnnotation(VERSION, node="n0", folder="/folder", is_reader=True)
    for seconds in ("0", "600"):
        body = reader_pod("reconciler", about, "job", ["sleep", seconds], PodSettings(), as_root=False)
        plane.post(f"{OURS}/pods", body)
    driver.until(lambda: [pod["status"]["phase"] for pod in plane.items(f"{OURS}/pods")] == ["Running"])
    assert driver.report().guests == ()  # so it holds up no drain


def test_a_lost_state_stops_no_submitted_job_and_repeats_no_cancelled_one(lab, plane, kubelet, open_backend):
    kubelet.add_node("gpu-0")
    lab.apply(K)
    for name in ("long", "dropped"):
        flags = ["-d", "--name", name, "-p", "team-a", "-i", "job", "-e", "WORD=private", "--no-folder"]
        lab.run("run", *flags, K, "--", "sleep", 600)
    eventually(lambda: len(plane.job_pods("Running")) == 2)
    driver = harness.BackendDriver(open_backend())
    with driver.backend.lease():  # it is cancelled between two attempts, so no Pod ends with it
        dropped = driver.records().submissions["team-a/dropped"].job
        driver.stop(dropped)
        driver.ends(dropped)
        driver.acknowledge(dropped)
        driver.until(lambda: "finalizers" not in plane.job_pods()[dropped.id, 0]["metadata"])
        driver.commit(e.Cancelled(dropped.id, "ann"))
        driver.until(lambda: "cancelled" in str(plane.job_pods()[dropped.id, 0]["metadata"]))
    copy = json.loads(plane.node("gpu-0")["metadata"]["annotations"][COPY_ANNOTATION])
    on_the_node = zlib.decompress(base64.b64decode(copy["tables"]))
    assert b"cancelled" in on_the_node and b"private" not in on_the_node and b"sleep" not in on_the_node

    def states_after_a_loss():
        plane.delete(f"{OURS}/configmaps")
        assert [each for each in lab.apply(K, status=None)["actions"] if "job" in each] == []
        return {each["job"]: each["state"] for each in lab.json("jobs", K)}

    plane.patch("/api/v1/nodes/gpu-0", {"metadata": {"annotations": {COPY_ANNOTATION: None}}})
    assert states_after_a_loss() == {"team-a/long": "running", "team-a/dropped": "cancelled"}
    plane.delete(pod_path(plane.job_pods()[dropped.id, 0]))
    assert states_after_a_loss() == {"team-a/long": "running"}
    assert len(kubelet.started) == 2
