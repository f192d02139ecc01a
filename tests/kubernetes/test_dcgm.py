"""Real use, from stand-ins for NVIDIA's DCGM exporter."""

import time
from types import SimpleNamespace

import pytest
import urllib3
from msgspec.structs import replace

from reconciler.backends.kubernetes import dcgm_exporters
from reconciler.backends.kubernetes.dcgm_metrics import PodReplica, devices_in, node_use
from reconciler.model.desired import Cluster, DcgmExporter, KubernetesSettings
from reconciler.model.records import Placement
from reconciler.model.samples import GpuSample
from tests.backends import harness
from tests.support.cli import eventually
from tests.support.dcgm import lines, stand_in_exporter
from tests.support.kube import ADDRESS, THEIRS, guest

pytestmark = pytest.mark.xdist_group("kubernetes")

MIB = 1 << 20


def use_of(text, count, *replicas):
    gpus, parts = node_use(devices_in(text), count, [PodReplica(pod, 1, 0, *rest) for pod, *rest in replicas])
    return list(gpus), [list(each.gpus) for each in parts]


def test_a_pods_gpus_are_shown_where_it_has_booked_and_blanks_are_unknown():
    text = (
        lines(0, "ours/a", percent=0, active="0.250000", mib=100, watts="250.500000", degrees=61, other=95)
        + lines(1, "theirs/b", percent=40, active="0.000000")
        + lines(2, percent=2147483634, mib=9223372036854775794, watts="140737488355330.000000", degrees="NaN")
        + 'DCGM_FI_DEV_GPU_UTIL{gpu="x"} 1\nDCGM_FI_DEV_GPU_UTIL{gpu=} 1\nDCGM_FI_DEV_GPU_UTIL{} 1\n'
        + lines(1, "theirs/b", mib="ERROR - FAILED TO CONVERT TO STRING")
    )
    busy = GpuSample(0.25, 100 * MIB, 250.5, 61)
    assert use_of(text, 4, ("ours/a", (2,), False), ("ours/b", (3,), False)) == (
        [GpuSample(0.4), GpuSample(), busy, GpuSample()],
        [[busy], [GpuSample()]],
    )


def test_a_shared_gpus_figures_are_no_jobs_own_unless_it_is_idle():
    text = lines(0, "ours/a", percent=80, mib=9) + lines(1, "ours/b", percent=0, mib=9)
    text += lines(2, "ours/c", percent=50) + lines(2, "theirs/d", percent=50)
    _, parts = use_of(text, 3, ("ours/a", (0,), True), ("ours/b", (1,), True), ("ours/c", (2,), False))
    assert parts == [[GpuSample()], [GpuSample(0)], [GpuSample()]]


def test_mig_instances_are_their_pods_and_add_up_to_their_gpu():
    text = lines(0, "ours/a", ("3g.40gb", 2), active=1, mib=30, watts=200)
    text += lines(0, "", ("4g.40gb", 1), active=0, mib=5, watts=200)
    part = [[GpuSample(1, 30 * MIB)]]
    assert use_of(text, 1, ("ours/a", (0,), False)) == ([GpuSample(0.4286, 35 * MIB, 200)], part)
    as_two_gpus = [GpuSample(1, 30 * MIB, 200), GpuSample(0, 5 * MIB, 200)]
    assert use_of(text, 2, ("ours/a", (0,), False)) == (as_two_gpus, part)
    without_profiling = lines(0, "ours/a", ("3g.40gb", 2), percent=0)
    assert use_of(without_profiling, 1, ("ours/a", (0,), False)) == ([GpuSample()], [[GpuSample()]])


@pytest.fixture
def exporter():
    with stand_in_exporter(ADDRESS) as exporter:
        yield exporter


def test_use_is_read_from_each_nodes_exporter(connect, plane, kubelet, exporter, monkeypatch, caplog):
    monkeypatch.setattr(dcgm_exporters, "SAMPLE_SECONDS", 1.0)
    a, backend = harness.job("a", "sleep 600"), connect()
    backend.api.credentials.is_in_cluster = True
    assert backend.samples() == {}
    kubelet.frozen.add("n0")  # or it would give the exporter's Pod another address
    plane.post(f"{THEIRS}/pods", guest("dcgm", "n0", labels={"app": "dcgm"}))
    plane.patch(f"{THEIRS}/pods/dcgm/status", {"status": {"phase": "Running", "podIP": ADDRESS}})
    settings = KubernetesSettings(dcgm_exporter=DcgmExporter("default", "app=dcgm", exporter.port))
    revision = harness.accepted([a])
    revision = replace(
        revision, desired=replace(revision.desired, cluster=Cluster("lab", kubernetes=settings))
    )
    with backend.lease():
        backend.accept(revision, "")
        harness.BackendDriver(backend).start(a, Placement("n0", (0,)))
        pod = eventually(plane.job_pods)[a.id, 0]["metadata"]["name"]
        exporter.text = lines(0, percent=0) + lines(1, f"reconciler/{pod}", percent=90)
        [(node, sample)] = eventually(backend.samples).items()
        assert (node, sample.gpus) == ("n0", (GpuSample(0.9), GpuSample(0)))
        assert [each.gpus for each in sample.replicas] == [(GpuSample(0.9),)]
        assert abs(sample.at - time.time()) < 60
        assert set(exporter.requests) == {("/metrics", False)}  # our token isn't sent to it
        with monkeypatch.context() as patch:
            patch.setattr(dcgm_exporters, "_STUCK_AFTER", 0)
            working, exporter.text = exporter.text, lines(0, percent=0, watts="61.337000")
            eventually(lambda: "its figures have stopped changing" in caplog.text)
            assert not backend.samples()
            exporter.text = working
            eventually(backend.samples)
            caplog.clear()
            patch.setattr(dcgm_exporters, "_TIMEOUT", 0.2)
            exporter.is_stuck = True
            eventually(lambda: not backend.samples())
    eventually(lambda: "can't read the DCGM exporter of n0" in caplog.text)

    exporter.is_stuck = False
    assert connect().samples() == {}  # from outside, with the roles that we ship
    assert 'cannot get resource "pods/proxy"' in caplog.text


def test_from_outside_it_asks_the_api_servers_proxy(exporter):
    """A real API server passes nothing on to a loopback address, so the stand-in takes its place too."""
    credentials = SimpleNamespace(
        is_in_cluster=False, pool=urllib3.PoolManager(), headers=lambda: {"Authorization": "Bearer x"}
    )
    api = SimpleNamespace(credentials=credentials, server=f"http://{ADDRESS}:{exporter.port}")
    pod = SimpleNamespace(name="dcgm-1", status=SimpleNamespace(pod_ip=ADDRESS))
    exporter.text = lines(0, percent=5)
    exporters = dcgm_exporters.DcgmExporters(SimpleNamespace(api=api), None)
    assert exporters._fetch(DcgmExporter("gpu", "app=dcgm", 9400), pod) == exporter.text
    assert exporter.requests == [("/api/v1/namespaces/gpu/pods/dcgm-1:9400/proxy/metrics", True)]
