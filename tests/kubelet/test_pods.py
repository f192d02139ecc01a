"""What goes into our Pods, on real kubelets: mounts, working folders, the administrator's settings and slices."""

import shutil
import stat
import time
from functools import partial

import pytest
from msgspec.structs import replace

from reconciler.backends.kubernetes.cluster_time import ClusterTime
from reconciler.backends.kubernetes.names import job_folders
from reconciler.control.uploading import send_folder
from reconciler.model import events as e
from reconciler.model.folders import JobFolder
from reconciler.model.jobs import GitSource, Mount
from reconciler.model.policy import Policy
from reconciler.model.records import Placement
from tests.backends import harness
from tests.support.cli import doc, eventually
from tests.support.kube import OURS, guest, program
from tests.support.kube_cluster.cluster import RUNTIME_CLASSES, job
from tests.support.kube_cluster.images import BARE_IMAGE, USER_IMAGE
from tests.support.kube_cluster.node import MPS_SHM
from tests.support.uploads import write_files

pytestmark = pytest.mark.xdist_group("kubelet")
K = "--kubernetes"
N0 = Placement("n0", (0,))


def run_together(driver, *jobs):
    """On n0. Returns how each ended, once it waits for another attempt."""
    driver.accept(*jobs)
    for each in jobs:
        driver.start(each, N0)
    ends = [driver.ends(each)[0] for each in jobs]
    for each in jobs:
        driver.acknowledge(each)
    return ends


def upload(driver, top):
    folder = write_files(top / "sent", {"sub/file": "sent\n"})
    return send_folder(folder, partial(driver.backend.uploads.add, "p"))


def test_a_mount_is_refused_unless_the_node_has_its_source_or_the_cluster_its_claim(driver, plane):
    host = plane.nodes["n0"].host
    host.sh(
        "mkdir -pm 700 /run/data; cd /run/data; mkdir real pv; echo one >real/f; ln -s /run/data/real link"
        "; ln -s ../link/./f real/back; ln -s /bin/unmounted dangling"
    )
    spec = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    volume = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/run/data/pv"}}
    plane.post("/api/v1/persistentvolumes", {"metadata": {"name": "disk"}, "spec": spec | volume})
    eventually(lambda: plane.get("/api/v1/persistentvolumes/disk")["status"]["phase"] == "Available")
    claim = {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": "disk"}
    plane.post(f"{OURS}/persistentvolumeclaims", {"metadata": {"name": "out"}, "spec": spec | claim})
    driver.until(lambda: plane.get(f"{OURS}/persistentvolumeclaims/out")["status"]["phase"] == "Bound")
    present = (
        Mount("/run/data/link/back", "/file"),
        Mount("/run/data/link/", "/folder"),
        Mount("/run", "/top"),
        Mount("", "/out", claim="out"),
        Mount("", "/again", True, claim="out"),
    )
    missing = ("/run/data/ab$(sent)", "/run/data/dangling/mounted")
    good, *refused = run_together(
        driver,
        harness.job("good", "cat /file /folder/f >/out/saved && ! touch /again/x", mounts=present),
        *(harness.job(f"bad{at}", "true", mounts=(Mount(each, "/data"),)) for at, each in enumerate(missing)),
    )
    assert (good.exit_code, good.message) == (0, "")
    assert host.path("/run/data/pv/saved").read_text() == "one\none\n"
    assert [(each.state, each.message) for each in refused] == [
        ("refused", f"can't mount {each}: the node has no such path") for each in missing
    ]
    assert sorted(each.name for each in host.path("/run/data").iterdir()) == [
        "dangling",
        "link",
        "pv",
        "real",
    ]
    assert "subPath" not in str(plane.job_pods())  # a kubelet's binds of those multiply on the node


def test_a_working_folder_is_its_users_alone_and_stays_until_gc(driver, plane, tmp_path):
    count = "echo 'echo x >>count; wc -l <count' >run; chmod +x run; ./run"
    first, bare = harness.job("a", count, mounts=()), harness.job("b", "", image=BARE_IMAGE, mounts=())
    bare = replace(
        bare,
        launch=replace(
            bare.launch, command=("touch", "saved", "sub/file", "sub/new"), upload=upload(driver, tmp_path)
        ),
    )
    _, refusal = run_together(driver, first, bare)
    assert "has no shell" in refusal.message
    as_a_user = replace(first, launch=replace(first.launch, image=USER_IMAGE))
    assert [each.exit_code for each in run_together(driver, as_a_user, bare)] == [0, 0]
    assert driver.log(first, attempt=2).strip() == "2"

    a, b = sorted(plane.nodes["n0"].host.path(job_folders("reconciler")).glob("p/*"))
    assert a.is_relative_to(plane.nodes["n0"].host.path("/var/lib/kubelet"))  # elsewhere, GKE has noexec
    owners = [(each.st_uid, stat.S_IMODE(each.st_mode)) for each in ((a / "work").stat(), b.stat())]
    assert owners == [(1000, 0o700), (0, 0o700)] and (b / "work/saved").exists()

    driver.accept(bare)
    driver.commit(e.Forgotten(first.id), e.RemovalsExpired(time.time() + 1))
    driver.until(lambda: not any(pod["metadata"].get("finalizers") for pod in plane.items(f"{OURS}/pods")))
    report = driver.backend.remove_folders(
        [JobFolder("n0", int(each.suffix[1:]), "", (), 0) for each in (a, b)]
    )
    assert ([each.job for each in report.folders], report.problems) == ([first.id], {})
    assert (a.exists(), b.exists(), list(plane.job_pods())) == (False, True, [(bare.id, 0)])


def test_jobs_run_where_a_policy_forbids_root_and_host_paths_of_ours(driver, plane, lab, request):
    def forbids_root():
        body = guest("trial", "n0")
        body["spec"]["initContainers"] = [{"name": "a", "image": "a", "securityContext": {"runAsUser": 0}}]
        return plane.http.post(f"{OURS}/pods?dryRun=All", json=body).is_error

    def lift():
        for kind in kinds:
            plane.delete(kind)
        eventually(lambda: not forbids_root())

    group = "/apis/admissionregistration.k8s.io/v1"
    kinds = f"{group}/validatingadmissionpolicies", f"{group}/validatingadmissionpolicybindings"
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    rule = "object.spec.?initContainers.orValue([]).all(c, c.?securityContext.?runAsUser.orValue(1) != 0)"
    specs = (
        {
            "matchConstraints": {"resourceRules": [pods]},
            "validations": [{"expression": rule, "message": "no"}],
        },
        {"policyName": "no-root", "validationActions": ["Deny"]},
    )
    request.addfinalizer(lift)
    for kind, spec in zip(kinds, specs, strict=True):
        plane.post(kind, {"metadata": {"name": "no-root"}, "spec": spec})
    eventually(forbids_root)
    (lab.repo / "version").write_text("one")
    lab.commit()
    source = GitSource(str(lab.repo), "main")
    code = harness.job("code", "git status && touch version new", image=USER_IMAGE, source=source, mounts=())
    bare = harness.job("bare", ["touch", "saved"], image=BARE_IMAGE)
    sent = harness.job(
        "sent", "echo x >>sub/file", image=USER_IMAGE, upload=upload(driver, lab.top), mounts=()
    )
    ends = run_together(driver, code, bare, sent)
    assert [(each.exit_code, each.message) for each in ends] == [(0, "")] * 3


def test_the_administrators_settings_and_slices_under_mps(lab, plane):
    mps, plain = plane.nodes["n0"], plane.nodes["n1"]
    mps.offer("nvidia.com/gpu.shared", 8, mps=True)
    mps.label({"nvidia.com/gpu.sharing-strategy": "mps", "gpu.schedule": "share"})
    mps.host.path(f"{MPS_SHM}/daemon").touch()
    plain.offer("rdma/hca", 4)
    plane.post(RUNTIME_CLASSES, {"metadata": {"name": "nvidia"}, "handler": "nvidia"})
    plane.post(
        f"{OURS}/serviceaccounts", {"metadata": {"name": "trainer"}, "automountServiceAccountToken": False}
    )
    lab.write("cluster", doc("Cluster", "lab", kubernetes={"imagePullSecrets": ["registry"]}))
    fast = {"serviceAccountName": "trainer", "extraResources": {"rdma/hca": 4}}
    lab.write(
        "pools",
        doc("GpuPolicy", "sliced", schedule="share"),
        doc("NodePool", "sliced", nodes=["n0"], gpuPolicy="sliced"),
        doc("NodePool", "fast", nodes=["n1"], kubernetes=fast),
    )
    lab.write(
        "jobs",
        job("slice", command="test -e /dev/shm/daemon", resources={"gpuMemory": "25%"}),
        job("two-slices", resources={"gpuMemory": "26%"}),
        job("whole", command="true", resources={"gpus": 1}),
    )
    [pending] = lab.apply(K)["pending"]
    assert pending["job"] == "team-a/two-slices" and "too small for 26% of a GPU" in pending["reason"]
    eventually(lambda: len(plane.job_pods("Succeeded")) == 2)
    sliced, whole = (pod["spec"] for _, pod in sorted(plane.job_pods().items()))
    for spec, account in ((sliced, "default"), (whole, "trainer")):
        found = spec["runtimeClassName"], spec["imagePullSecrets"], spec["serviceAccountName"]
        assert found == ("nvidia", [{"name": "registry"}], account)
    assert whole["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1", "rdma/hca": "2"}


def test_the_idle_check_needs_no_nvidia_smi_on_the_path(driver, plane, tmp_path):
    """n0 has the GPU Operator's driver container, and n1 no nvidia-smi at all."""
    root = plane.nodes["n0"].host.path("/run/nvidia/driver")
    (root / "bin").mkdir(parents=True)
    shutil.copy(program("busybox"), root / "bin/sh")
    (root / "bin/nvidia-smi").write_text(
        "#!/bin/sh\necho 7, nvidia-cuda-mps-server; echo 41, /usr/bin/python\n"
    )
    (root / "bin/nvidia-smi").chmod(0o755)
    driver.accept()
    policy = Policy("p", setup=("touch", f"{tmp_path}/ran"))
    orders = {node: driver.reset(policy, node=node) for node in ("n0", "n1")}
    busy, idle = (driver.reset_end(order, node) for node, order in orders.items())
    assert "still run (/usr/bin/python, pid 41)" in busy.message
    assert (busy.state, idle.state) == ("failed", "done")


def test_a_late_pull_error_gets_time_for_another_pull(driver, plane, monkeypatch):
    def is_stopped_after(seconds):
        """As the writer sees it when the Pod is so old."""
        monkeypatch.setattr(ClusterTime, "__call__", lambda _: time.time() + seconds)
        for _ in range(3):  # a write is dropped if the kubelet has just changed the Pod
            driver.commit()
        return all("deletionTimestamp" in pod["metadata"] for pod in plane.job_pods().values())

    a = harness.job("a", "true", image="localhost:1/absent", mounts=())
    driver.accept(a)
    driver.start(a, N0)
    eventually(lambda: "Pull" in driver.statuses(a)[0].message)
    assert [is_stopped_after(each) for each in (600, 1200, 1400)] == [False, False, True]
