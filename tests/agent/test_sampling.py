"""What an agent samples: real processes, and GPUs as NVML shows them."""

import sys
import time

import pytest
from msgspec.structs import replace

from reconciler.agent.devices import SimulatedDevices
from reconciler.agent.gpus.real import MachineDevices
from reconciler.agent.runs import RunClaim, SupervisedRun
from reconciler.agent.sampling import host_use
from reconciler.agent.sampling.meter import PlacedReplica, ReplicaProcesses
from reconciler.agent.sampling.sampler import Sampler
from reconciler.model.hardware import GIB
from reconciler.model.samples import GpuSample
from reconciler.model.simulated_load import JobLoad
from tests.agent.node import order
from tests.backends.harness import machines as simulated_machines
from tests.support.nvml import machines

MIB = 1 << 20
A, B, C = (PlacedReplica(serial, 0, f"p/{name}", (0,), None) for serial, name in enumerate("abc"))
BOTH = {A: ReplicaProcesses({11, 12}), B: ReplicaProcesses({21})}


@pytest.fixture
def devices(nvml, tmp_path):
    devices = MachineDevices(tmp_path)
    devices.inspect(())
    yield devices
    devices.close_driver()


def measured(meter, gpu, running, *seconds):
    for periods in seconds:
        gpu.work(*periods)
        meter.read(running)
    return meter.take(running)


def test_a_whole_gpu_is_the_mean_of_all_its_periods_and_what_it_cant_tell_is_unknown(nvml, devices):
    first, second = nvml.gpus
    first.used_mib, first.milliwatts, first.degrees = 1000, 250_500, 61
    second.is_old_driver, second.degrees = True, 40
    meter, alone = devices.meter(), {A: ReplicaProcesses(())}
    assert measured(meter, first, {}, [100, 100, 0]).cards[0].utilisation == 0  # not what came before
    use = measured(meter, first, alone, [0, 100, 0, 0], [0, 0, 0, 0])  # no reading falls in the burst
    assert use.cards == (GpuSample(0.125, 1000 * MIB, 250.5, 61), GpuSample(0, 500 * MIB, None, 40))
    assert use.by_replica == {A: use.cards[:1]}

    measured(meter, first, {}, [0])
    meter.read([B])
    first.work(100)
    meter.read([B])
    assert measured(meter, first, alone, [0]).by_replica[A][0].utilisation == 0  # not its predecessor's

    first.lost = True
    assert measured(meter, first, alone, [50]).by_replica == {A: (GpuSample(),)}
    assert nvml.opened == 1
    devices.close_driver()
    assert measured(meter, first, alone, [50]).cards == (GpuSample(), GpuSample())
    assert nvml.opened == 0  # a hook may be unloading the driver


@pytest.mark.parametrize(
    ("percent", "processes", "trouble", "expected"),
    [
        (70, [(11, 100, 30), (12, 50, 40), (21, 7, 0)], "", [(0.7, 150), (0, 7)]),
        (70, [(11, 100, 70)], "", [(0.7, 100), (0, 0)]),
        (70, [(11, 0, 70), (21, 7, 0)], "", [(0.7, None), (0, 7)]),
        (70, [(9011, 100, 70), (9021, 7, 0)], "", [(None, None), (None, None)]),  # other process ids
        (70, [(11, 100, 0), (21, 7, 0)], "", [(None, 100), (None, 7)]),
        (70, [(11, 100, 70), (21, 7, 0)], "hidden", [(None, 100), (None, 7)]),
        (0, [(11, 100, 0), (21, 7, 0)], "hidden", [(0, 100), (0, 7)]),
        (70, [(11, 100, 70), (21, 7, 0)], "mps", [(None, 100), (None, 7)]),
        (0, [(11, 100, 0), (21, 7, 0)], "mps", [(0, 100), (0, 7)]),
    ],
)
def test_a_job_on_a_shared_gpu_is_idle_only_when_that_is_sure(
    nvml, devices, percent, processes, trouble, expected
):
    gpu = nvml.gpus[0]
    gpu.processes.use(*processes)
    gpu.hides_process_use, gpu.milliwatts = trouble == "hidden", 200_000
    running = {key: each._replace(uses_mps=trouble == "mps") for key, each in BOTH.items()}
    use = measured(devices.meter(), gpu, running, [percent], [], [percent])
    assert use.cards[0].utilisation == percent / 100
    assert [use.by_replica[each] for each in (A, B)] == [
        (GpuSample(level, mib and mib * MIB),) for level, mib in expected
    ]


def test_a_job_that_works_on_another_gpu_than_its_own_is_not_idle(nvml, devices):
    other = nvml.gpus[1]
    other.processes.use((12, 100, 70))
    meter = devices.meter()
    for percent, expected in ((70, [None, 0]), (0, [0, 0])):
        use = measured(meter, other, BOTH, [percent])
        assert [use.by_replica[each][0].utilisation for each in (A, B)] == expected


def test_under_mig_only_memory_is_known_of_a_job(nvml, devices):
    nvml.fit(machines.left_in_mig_mode())
    gpu, nvml.root = nvml.gpus[0], False
    gpu.slices[4].processes.use((11, 300, 90))
    gpu.milliwatts = 90_000
    devices.inspect(())
    use = measured(devices.meter(), gpu, {A: BOTH[A]}, [90])
    assert (use.cards[0], use.by_replica[A]) == (GpuSample(power=90), (GpuSample(None, 300 * MIB),))


def test_a_declared_load_is_played_by_name_and_fits_the_gpu():
    hardware = simulated_machines("n0")["n0"].hardware
    load = (JobLoad("q/*", 1.0), JobLoad("a", 0.9, 60 * GIB), JobLoad("p/b*", 0.6, 60 * GIB))
    meter = SimulatedDevices(hardware, load).meter()
    assert meter.take({A: BOTH[A]}).by_replica == {A: (GpuSample(0.9, 60 * GIB, 276, 70.5),)}
    use = meter.take(BOTH)
    assert use.cards == (GpuSample(1, 80 * GIB, 300, 75), GpuSample(0, 0, 60, 30))
    assert use.by_replica == {A: (GpuSample(0.6, 40 * GIB),), B: (GpuSample(0.4, 40 * GIB),)}
    use = meter.take({C: BOTH[A]})
    assert (use.cards[0], use.by_replica[C]) == (GpuSample(), (GpuSample(),))
    assert SimulatedDevices(hardware).meter() is None


WORKER = """
import os, time
held = b"x" * (64 << 20)
print("pid", os.getpid(), flush=True)
while not os.path.exists("go"):
    time.sleep(0.02)
until = time.process_time() + 0.3
while time.process_time() < until:
    pass
print("done", flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("from_cgroups", [True, False])
def test_real_processes_are_measured_and_matched_with_those_on_the_gpu(node, nvml, monkeypatch, from_cgroups):
    if not from_cgroups:
        monkeypatch.setattr(host_use, "_if_joined", lambda cgroup: None)
    node.devices = MachineDevices(node.root)
    node.restart()
    node.agent.report()
    busy = order(f'{sys.executable} -S -c "$WORKER"; true', env={"WORKER": WORKER})
    node.assign(replace(busy, gpus=(0,)), replace(order("sleep 600", serial=2), gpus=(0,)))
    node.until_logged("pid")
    gpu, pid = nvml.gpus[0], int(node.log().split()[-1])
    gpu.processes.use((pid, 100, 80))
    gpu.work(80)
    sampler = Sampler({"n0": node.devices.meter()}, lambda: {"n0": node.agent.placed_replicas()})
    sampler.read()
    (node.root / "work" / "p" / "a.1" / "go").touch()
    node.until_logged("done")
    sample = sampler.take()["n0"]
    worker, sleeper = sample.replicas
    assert (worker.gpus, sleeper.gpus) == ((GpuSample(0.8, 100 * MIB),), (GpuSample(0, 0),))
    assert worker.cpu * sample.seconds > 0.15 > sleeper.cpu * sample.seconds
    assert worker.memory > 64 * MIB > 16 * sleeper.memory > 0
    assert abs(sample.at - time.time()) < 60 and not sample.simulated
    assert sampler.latest() == {"n0": sample}

    node.kill_all()
    assert sampler.take()["n0"].replicas == ()
    node.devices.close_driver()


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.stat": "usage_usec 2500000\n", "memory.current": "900\n", "memory.stat": "inactive_file 200\n"},
        {
            "cpu.stat": "nr_periods 0\n",
            "cpuacct.usage": "2500000000\n",
            "memory.usage_in_bytes": "900\n",
            "memory.stat": "inactive_file 1\ntotal_inactive_file 200\n",
        },
    ],
)
def test_both_versions_of_cgroups_are_read(tmp_path, files):
    for name, text in (files | {"cgroup.procs": "7\n"}).items():
        (tmp_path / name).write_text(text)
    claim = RunClaim(cgroups=dict.fromkeys(("cpu", "memory"), str(tmp_path)))
    use = host_use.ProcessTable().use_of(SupervisedRun(tmp_path), claim)
    assert (use.cpu_seconds, use.memory) == (2.5, 700)
