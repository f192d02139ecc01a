"""The planner and an agent together, on real machines as NVML shows them."""

import re
from fractions import Fraction
from pathlib import Path

import psutil
import pynvml
import pytest
from msgspec.structs import replace

from reconciler.agent import gpus
from reconciler.agent.gpus.real import MachineDevices, probe
from reconciler.backends.agents.report_validation import why_invalid
from reconciler.calendars import CALENDAR
from reconciler.model import mig
from reconciler.model.errors import ReconcilerError
from reconciler.model.node_reports import NodeReport
from reconciler.model.observed import Observed, Target
from reconciler.model.records import Records
from reconciler.planning.nodes.faults import clear_faults
from reconciler.reports.forecast import forecast
from tests.agent.node import order
from tests.support.clusters import Lab, starts
from tests.support.nvml import machines


class Cluster(Lab):
    """One node, n0, whose real agent reports and resets. Jobs are placed, and not run."""

    def __init__(self, node):
        super().__init__()
        self.node = node
        self.restart_agent()
        self.observed = Observed(
            Target("lab", "agents", ""), self.now, {"n0": node.agent.report()}, Records()
        )
        self.put("NodePool", "main", nodes=["n0"]).projects(a=8)

    def restart_agent(self):
        self.node.devices.close_driver()
        self.node.devices = MachineDevices(self.node.root)
        self.node.restart()

    def use_policy(self, pool="main", **spec):
        return self.put("GpuPolicy", "p", **spec).put("NodePool", pool, nodes=["n0"], gpuPolicy="p")

    def answer(self, name, failing=None, hooks=True):
        record = self.records.nodes[name]
        self.node.serial = record.serial
        report = self.node.assign(reset=record.order if record.phase == "resetting" else None)
        report = replace(report, carried_labels=record.labels, replicas=self.observed.nodes[name].replicas)
        self.observed = replace(self.observed, nodes={name: report})

    def preview(self):
        return forecast(self.desired, self.observed, self.now, CALENDAR).plan

    def placed(self):
        self.settle()
        return {name: job.attempt.placements[0] for name, job in self.records.jobs.items() if job.attempt}

    def gpus(self):
        self.settle()
        return self.observed.nodes["n0"].hardware.gpus


@pytest.fixture
def cluster_of(node, nvml):
    def make(cards):
        nvml.fit(cards)
        return Cluster(node)

    yield make
    node.devices.close_driver()


def test_each_name_that_the_agent_uses_is_pynvmls():
    source = "".join(path.read_text() for path in Path(gpus.__file__).parent.glob("*.py"))
    used = set(re.findall(r"\b(?:api|pynvml)\.(\w+)", source))
    assert len(used) > 30 and [name for name in used if not hasattr(pynvml, name)] == []


def test_a_dgx_has_eight_gpus_that_are_linked_alike(cluster_of):
    cluster = cluster_of(machines.dgx()).use_policy(schedule="topology")
    cluster.job("a/j", 8, constraints="gpu-model=h100,gpu-mem-gb=80")
    assert cluster.placed()["a/j"].gpus == tuple(range(8))
    assert [link.bandwidth for link in cluster.observed.nodes["n0"].hardware.links] == [900] * 28


def test_a_geforce_desktop_runs_jobs_and_is_not_drained_for_mig(cluster_of):
    cluster = cluster_of(machines.geforce_desktop()).job("a/j", constraints="gpu-model=rtx4090,gpu-mem-gb=24")
    assert list(cluster.placed()) == ["a/j"]
    cluster.delete("NodePool", "main")
    plan = cluster.use_policy("split", schedule="mig", migProfiles=["1g.6gb"]).preview()
    assert (plan.actions, plan.blocked[0].reason) == ((), "its NVIDIA GeForce RTX 4090 doesn't support MIG")


def test_a_gb10_shares_out_the_machines_memory(cluster_of):
    cluster = cluster_of(machines.unified_memory_box()).use_policy(schedule="share")
    total = psutil.virtual_memory().total
    cluster.jobs("a", 3, resources={"gpuMemory": f"{total * 2 // 5 >> 20}Mi"})
    assert (len(cluster.placed()), cluster.gpus()[0].memory) == (2, total)


def test_a_card_that_hides_its_memory_from_a_user_is_not_given_the_machines(nvml):
    nvml.fit(machines.left_in_mig_mode())
    nvml.root = False
    assert [gpu.memory >> 30 for gpu in probe().hardware.gpus] == [0, 80]


# MIG


@pytest.mark.parametrize("profiles_need_mig", [False, True])
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("h100", "3g.40gb 1g.10gb+me 1g.10gb"),
        ("h100-nvl", "3g.47gb 2g.24gb 1g.12gb 1g.12gb"),
        ("h20", "4g.48gb 3g.48gb"),
        ("gh200", "7g.96gb"),
        ("gh200-144", "3g.72gb 2g.36gb 1g.36gb"),
        ("b200", "3g.90gb 2g.45gb 1g.23gb 1g.23gb"),
        ("gb200", "3g.93gb 2g.47gb 1g.23gb 1g.23gb+me"),
        ("b300", "3g.135gb 2g.67gb 1g.34gb 1g.34gb"),
        ("gb300", "1g.35gb " * 7),
        ("rtx-pro-6000", "2g.48gb+me.all 1g.24gb-me 1g.24gb-me"),
        ("rtx-pro-6000", "1g.24gb+gfx " * 4),
    ],
)
def test_current_cards_are_split_and_each_instance_takes_a_job(
    cluster_of, nvml, kind, layout, profiles_need_mig
):
    nvml.profiles_need_mig, names = profiles_need_mig, layout.split()
    cluster = cluster_of([machines.card(kind)]).use_policy(schedule="mig", migProfiles=names)
    for number, name in enumerate(names):
        cluster.job(f"a/{number}", resources={"migProfile": name})
    assert len(starts(cluster.preview())) == len(cluster.placed()) == len(names)
    card, policy = nvml.gpus[0], cluster.records.nodes["n0"].policy
    profile_of = {each.uuid: card.profile_of(each) for each in card.instances()}
    for job, placement in cluster.placed().items():
        start = order("true", instance=placement.instance).start
        uuid = cluster.node.devices.environment(policy, start)["CUDA_VISIBLE_DEVICES"]
        assert profile_of.pop(uuid) == names[int(job[2:])]


@pytest.mark.parametrize("kind", [kind for kind, (_, _, profiles) in machines.CARDS.items() if profiles])
def test_the_table_agrees_with_the_card(nvml, kind):
    nvml.fit([machines.card(kind)])
    [gpu] = probe().hardware.gpus
    assert set(gpu.mig_profiles) in map(set, mig.tables_of(replace(gpu, mig_profiles=())))


THIRDS = {"1g.33gb": (0, 14, 2, (1, 3, 5), 3), "2g.66gb": (1, 5, 4, (3,), 1), "3g.99gb": (2, 0, 8, (0,), 1)}


@pytest.mark.parametrize("profiles_need_mig", [False, True])
def test_a_card_that_we_dont_know_is_split_and_charged_as_it_says(cluster_of, nvml, profiles_need_mig):
    nvml.profiles_need_mig = profiles_need_mig
    cluster = cluster_of([machines.custom_card("NVIDIA X900", 101000, THIRDS)])
    cluster.use_policy(schedule="mig", migProfiles=["1g.33gb", "2g.66gb"])
    cluster.job("a/j", resources={"migProfile": "2g.66gb"})
    assert list(cluster.placed()) == ["a/j"]
    assert nvml.gpus[0].layout() == [("1g.33gb", 1, 1), ("2g.66gb", 3, 2)]
    assert mig.compute_share(cluster.gpus()[0], "2g.66gb") == Fraction(2, 3)
    plan = cluster.put("GpuPolicy", "p", migProfiles=["2g.66gb", "2g.66gb"]).preview()
    assert (plan.actions, "can't be split" in plan.blocked[0].reason) == ((), True)


def test_a_gpu_left_in_mig_mode_takes_no_whole_job_until_the_mode_is_off(cluster_of, nvml):
    cluster = cluster_of(machines.left_in_mig_mode()).jobs("a", 2)
    before = nvml.gpus[0].state()
    assert [each.gpus for each in cluster.placed().values()] == [(1,)]
    [status] = cluster.node.assign(order("true", gpus=(0,))).replicas
    assert (status.state, status.message, nvml.gpus[0].state()) == ("refused", "GPU-0 is in MIG mode", before)
    nvml.gpus[0].leave_mig()
    assert len(cluster.placed()) == 2


def test_a_mig_pool_takes_over_such_a_gpu_and_gives_it_back_whole(cluster_of, nvml):
    cluster = cluster_of(machines.left_in_mig_mode()).use_policy(schedule="mig", migProfiles=["7g.80gb"])
    cluster.jobs("a", 2, resources={"migProfile": "7g.80gb"})
    assert len(starts(cluster.preview())) == len(cluster.placed()) == 2
    cluster.delete("NodePool", "main")
    cluster.delete("Job", "a/a1", "a/a2")
    cluster.put("NodePool", "whole", nodes=["n0"]).job("a/j", 2)
    assert starts(cluster.preview()) == list(cluster.placed()) == ["a/j"]
    assert [gpu.mig for gpu in nvml.gpus] == [0, 0]


@pytest.mark.parametrize(
    "wrong", [{"starts": (-1,)}, {"memory": 1 << 40}, {"compute": 0}, {"name": "\x1b[2J"}]
)
def test_a_server_refuses_a_report_with_an_impossible_mig_profile(nvml, wrong):
    hardware = probe().hardware
    gpu = replace(hardware.gpus[0], mig_profiles=(replace(hardware.gpus[0].mig_profiles[0], **wrong),))
    assert why_invalid(NodeReport(hardware)) == ""
    assert why_invalid(NodeReport(replace(hardware, gpus=(gpu,), links=()))) == "impossible MIG profiles"


# XIDs

RESTART_APP = "8 11 13 25 31 32 39-41 60 68-72 75-77 80 82-86 88 89 94 96-105 126-135 139"
IGNORE = "14 37 38 43 44 63 66 67 92 93 106-108 121 137 141 152 153 157 160 161"


def numbers(text):
    bounds = (each.split("-") for each in text.split())
    return {number for ends in bounds for number in range(int(ends[0]), int(ends[-1]) + 1)}


def test_only_xids_that_ask_for_more_than_a_restart_take_a_gpu_out(cluster_of, nvml):
    devices = cluster_of([machines.card("h100")]).node.devices
    nvml.gpus[0].recovery_action, harmless = -1, set()
    for xid in range(1, 200):
        nvml.gpus[0].raise_xid(xid)
        if not devices.inspect(()).hardware.gpus[0].fault:
            harmless.add(xid)
        devices.clear_faults(["GPU-0"])
    assert harmless == numbers(f"{RESTART_APP} {IGNORE} 45 162-165")


def test_a_harmless_xid_hides_no_later_one(cluster_of, nvml):
    cluster = cluster_of(machines.two_a100s())
    for xid in (94, 63, 95):
        nvml.gpus[1].raise_xid(xid)
    assert [gpu.xid for gpu in cluster.gpus()] == [0, 95]


def test_the_driver_says_whether_an_nvlink_error_needs_a_reset(cluster_of, nvml):
    cluster = cluster_of(machines.dgx("b200")[:2])
    nvml.gpus[1].recovery_action = 1
    for gpu in nvml.gpus:
        gpu.raise_xid(145)
        gpu.raise_xid(154)
    assert [gpu.fault for gpu in cluster.gpus()] == ["", "its driver asks for a reset"]
    nvml.gpus[1].recovery_action = 0
    assert [gpu.fault for gpu in cluster.gpus()] == ["", ""]


@pytest.mark.parametrize(
    ("node_name", "named", "changes", "cause"),
    [
        ("n1", (), {}, "there is no node 'n1'"),
        ("n0", ("2",), {}, "has no GPU '2'"),
        ("n0", ("",), {}, "has no GPU ''"),
        ("n0", ("GPU-0",), {}, "GPU GPU-0 of n0 has no fault"),
        ("n0", (), {}, "can't be cleared: it needs a reset"),
        ("n0", (), {"silent_since": 1.0}, "is silent"),
    ],
)
def test_a_fault_that_cant_be_cleared_says_why(cluster_of, nvml, node_name, named, changes, cause):
    cluster = cluster_of(machines.two_a100s())
    nvml.gpus[1].remap_pending = True
    cluster.settle()
    cluster.report("n0", **changes)
    with pytest.raises(ReconcilerError, match=cause):
        clear_faults(cluster.observed, node_name, named)


# Labels


def test_a_node_whose_label_has_become_more_exact_is_not_drained_out_of_its_pool(cluster_of, nvml):
    cluster = cluster_of([machines.custom_card("NVIDIA RTX 6000", 49140, {})]).job("a/j")
    cluster.put("NodePool", "main", nodes=None, selector="gpu-model=rtx6000")
    assert list(cluster.placed()) == ["a/j"]
    nvml.gpus[0].name = b"NVIDIA RTX 6000 Ada Generation"
    assert (cluster.settle().actions, list(cluster.running())) == ([], ["a/j"])
    assert "its gpu-model is now rtx6000ada" in cluster.preview().blocked[0].reason
    plan = cluster.put("NodePool", "main", selector="gpu-model=rtx6000ada").preview()
    assert not (plan.actions or plan.blocked)


def test_nor_is_it_moved_to_a_pool_of_all_other_cards(cluster_of, nvml):
    cluster = cluster_of([machines.custom_card("NVIDIA GeForce RTX 4070", 12282, {})]).job("a/j")
    cluster.put("NodePool", "main", nodes=None, selector="gpu-model=rtx4070")
    cluster.put("GpuPolicy", "p", schedule="share")
    cluster.put("NodePool", "rest", selector="gpu-model!=rtx4070", gpuPolicy="p")
    assert list(cluster.placed()) == ["a/j"]
    nvml.gpus[0].name = b"NVIDIA GeForce RTX 4070 Ti"
    cluster.settle()
    assert (cluster.records.nodes["n0"].pool, cluster.records.nodes["n0"].phase) == ("main", "steady")
    assert "its gpu-model is now rtx4070ti" in cluster.preview().blocked[0].reason
    plan = cluster.put("NodePool", "rest", selector="gpu-model=rtx4070ti").preview()
    assert plan.actions and "gpu-model" not in str(plan.blocked)
