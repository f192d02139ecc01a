"""Samples of use, on their way through the back ends."""

import threading
import time

import pytest
from msgspec.structs import replace

from reconciler.backends.agents.liveness import SILENT_AFTER
from reconciler.model.hardware import GIB
from reconciler.model.records import Placement
from reconciler.model.samples import SAMPLE_LIFETIME, GpuSample, NodeSample, ReplicaSample
from reconciler.model.simulated_load import JobLoad
from tests.backends.harness import BackendDriver, accepted, job
from tests.support.cli import eventually
from tests.support.nvml import install, machines

BUSY = GpuSample(0.5, GIB, 200.0, 60.0)


def give(rig, **fields):
    time.sleep(0.002)  # samples are told apart by their times, in milliseconds
    rig.n0.sample = replace(NodeSample(time.time(), 10.0, (BUSY, GpuSample())), **fields)
    rig.sync(rig.n0)
    return rig.backend.samples().get("n0")


def test_a_sample_is_sent_until_it_is_answered_wakes_nobody_and_expires(rig):
    rig.manage()
    rig.pass_time(60, *rig.nodes)  # so the two clocks differ
    rig.backend.wait(0)
    woken, waiter = [], threading.Thread(target=rig.backend.wait, args=(600,), daemon=True)
    rig.backend.watch("n0", lambda: woken.append("n0"))
    waiter.start()
    rig.n0.sample = NodeSample(time.time(), 10.0, (BUSY, GpuSample()))
    assert rig.n0.session.request().sample  # it is lost on the way
    rig.sync()
    assert rig.n0.session.request().sample is None
    [(node, sample)] = rig.backend.samples().items()
    assert (node, sample.gpus, sample.simulated) == ("n0", (BUSY, GpuSample()), True)
    assert sample.at == pytest.approx(rig.now(), abs=20)
    waiter.join(0.1)
    assert (waiter.is_alive(), woken) == (True, [])
    rig.backend.interrupt()
    waiter.join()

    rig.pass_time(SAMPLE_LIFETIME + 2, *rig.nodes)
    assert rig.backend.samples() == {}
    assert give(rig)
    rig.pass_time(SILENT_AFTER + 1, rig.n1)
    assert rig.backend.samples() == {}


def test_what_cant_be_true_in_a_sample_is_unknown(rig):
    a = job("a", "sleep 600")
    rig.manage()
    rig.accept(a)
    rig.start(a, Placement("n0", (1,)))
    [order] = rig.n0.sync(rig.backend, times=3).assignment.replicas
    assert order.gpus == (1,)
    wild = GpuSample(1.5, -1, 1e30, 9000.0)
    ours = ReplicaSample(order.serial, 0, (wild,), -1.0, 1 << 60)
    others = (ReplicaSample(order.serial, 1), ReplicaSample(1 << 62, 0))
    sample = give(rig, gpus=(wild, BUSY), replicas=(ours, ours, *others), seconds=1e9, at=time.time() + 9)
    assert (sample.gpus, sample.replicas) == (
        (GpuSample(), BUSY),
        (ReplicaSample(order.serial, 0, (GpuSample(),)),),
    )
    assert sample.seconds == SAMPLE_LIFETIME and sample.at <= rig.now()
    assert give(rig, replicas=(replace(ours, gpus=(BUSY,) * 3),)).replicas == ()
    for fault in ({"gpus": (BUSY,)}, {"at": 5.0}, {"at": 1e300}, {"seconds": -1.0}):
        assert give(rig, **fault) is None
    assert rig.report().ready


def test_the_local_back_end_samples_for_its_writer_and_for_a_single_command(local):
    a, backend = job("a", "sleep 600"), local()
    assert backend.samples() == {}
    revision = accepted([a])
    nodes = revision.desired.machines
    nodes["n0"] = replace(nodes["n0"], load=(JobLoad("*", 0.5, GIB),))
    with backend.lease():
        backend.accept(revision, "")
        BackendDriver(backend).start(a, Placement("n0", (1,)))
        of_writer = eventually(lambda: (found := backend.samples()) and found["n0"].replicas and found)
    for samples in (of_writer, local().samples()):
        [(node, sample)] = samples.items()
        [replica] = sample.replicas
        assert (node, sample.simulated, [gpu.utilisation for gpu in sample.gpus]) == ("n0", True, [0, 0.5])
        assert replica.gpus == sample.gpus[1:] and replica.memory > 0
    assert replica.cpu is not None
    eventually(lambda: all(each.name != "sampler" for each in threading.enumerate()))


def test_a_single_command_samples_this_machine_and_closes_its_driver(local, monkeypatch, tmp_path):
    nvml = install(monkeypatch, tmp_path, machines.geforce_desktop())
    nvml.gpus[0].work(40)
    with (backend := local()).lease():
        backend.accept(accepted(nodes=()), "")
    [sample] = local().samples().values()
    assert (sample.gpus, sample.simulated, nvml.opened) == ((GpuSample(0.4, 0),), False, 0)
