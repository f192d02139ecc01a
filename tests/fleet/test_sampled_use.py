"""From NVML, through an agent and its server, to `top`."""

from contextlib import closing

from tests.support.cli import eventually, job
from tests.support.fleet import LiveFleet
from tests.support.nvml import install, machines


def test_a_new_agent_samples_the_jobs_that_it_takes_over(tmp_path, monkeypatch):
    [gpu] = install(monkeypatch, tmp_path, machines.geforce_desktop()).gpus
    gpu.used_mib, gpu.degrees = 1024, 66
    gpu.work(75)
    with closing(LiveFleet(tmp_path)) as fleet:
        fleet.write("jobs", job("a1", command="echo up; sleep 600"))
        fleet.serve(fleet.repo)
        agent = fleet.agent("gpu-0", gpus=None)
        eventually(lambda: any(fleet.agent_dir("gpu-0").rglob("runs/*/main.json")))
        agent.kill()
        agent.start()

        def measured():
            return [each for each in fleet.get("top")["jobs"] if each["cpu"] is not None]

        [use] = eventually(measured)
        assert (use["utilisation"], use["gpuMemory"], use["temperature"]) == (0.75, 1 << 30, 66)
        assert (use["power"], use["simulated"]) == (None, False)
        assert use["memory"] > 0
