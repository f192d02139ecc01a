"""Imports from Kubernetes' nodes and from listings of pools. `nodes.yaml` is the output of kubectl 1.34."""

import codecs
import json
from pathlib import Path

import pytest
import yaml

from reconciler.calendars import CALENDAR
from reconciler.control.authoring.import_cluster import import_repo
from reconciler.model.errors import ReconcilerError
from reconciler.model.hardware import GIB
from reconciler.model.membership import managed_labels, managed_taints
from reconciler.model.node_reports import NodeReport
from reconciler.model.observed import Observed, Target
from reconciler.model.records import Records
from reconciler.repo.load import load
from reconciler.reports.forecast import forecast
from tests.support.clusters import story

NODES = Path(__file__).with_name("nodes.yaml").read_text()
ITEMS = yaml.safe_load(NODES)["items"]
ACK = "ack.node.gpu.schedule"
A100 = {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB", "nvidia.com/gpu.memory": "81920"}


def imported(folder, source, name="lab"):
    content = source if isinstance(source, bytes) else json.dumps(source).encode()
    result, loaded = import_repo("source", content, folder, name), load(folder)
    assert loaded.diagnostics == ()
    return loaded.require(), "\n".join(result.warnings)


def node(name, labels=(), capacity=(), taints=()):
    return {
        "kind": "Node",
        "metadata": {"name": name, "labels": dict(labels)},
        "spec": {"taints": [{"key": key, "effect": "NoSchedule"} for key in taints]},
        "status": {"capacity": {"cpu": "8", "memory": "32Gi"} | dict(capacity)},
    }


def listing(*clusters):
    return {"data": [{"properties": {"name": name, "nodepools": pools}} for name, pools in clusters]}


def members(desired):
    return {name: list(pool.nodes) for name, pool in desired.pools.items()}


def assert_only_adopts(desired, items):
    """Against the nodes with the labels that they really have."""
    labels = {each["metadata"]["name"]: each["metadata"]["labels"] for each in items}
    reports = {name: NodeReport(each.hardware, labels[name]) for name, each in desired.machines.items()}
    plan = forecast(
        desired, Observed(Target("lab", "kubernetes", ""), 0, reports, Records()), 0, CALENDAR
    ).plan
    assert sorted(story(plan)) == sorted(
        f"relabel {name}" for each in members(desired).values() for name in each
    )
    assert plan.blocked == ()


def test_kubectl_s_nodes_become_pools_with_exceptions(tmp_path):
    desired, warnings = imported(tmp_path, NODES.encode())
    assert members(desired) == {"a100": ["gpu-0", "gpu-1", "gpu-2"], "t4-cgpu": ["cn-beijing.10.0.0.1"]}
    pool, shared = desired.pools["a100"], desired.pools["t4-cgpu"]
    assert (pool.labels, list(desired.nodes)) == ({"env": "pytorch", "rack": "007"}, ["gpu-2"])
    assert managed_labels(desired, pool, "gpu-2") == {"env": "pytorch", "rack": "no", ACK: "default"}
    assert list(map(str, managed_taints(desired, pool, "gpu-2"))) == [
        "broken:NoExecute",
        "spot=true:NoSchedule",
    ]
    assert (shared.labels, shared.policy.schedule, shared.policy.placement) == (
        {"build": "1.10"},
        "cgpu",
        "spread",
    )
    hardware = desired.machines["cn-beijing.10.0.0.1"].hardware
    assert (hardware.cpu, hardware.memory) == (7910, 32 * GIB)
    assert [(gpu.model, gpu.memory) for gpu in hardware.gpus] == [("Tesla-T4", 15 * GIB)] * 2
    assert "control-plane nodes are left in no pool: control" in warnings
    assert_only_adopts(desired, ITEMS)


FORMS = {
    "json": json.dumps({"kind": "List", "items": ITEMS}, indent="\t").encode(),
    "api": json.dumps({"kind": "NodeList", "items": [each | {"kind": None} for each in ITEMS]}).encode(),
    "jq items": json.dumps(ITEMS[::-1]).encode(),
    "jq each": "\n".join(map(json.dumps, ITEMS)).encode(),
    "documents": yaml.safe_dump_all(ITEMS, explicit_end=True).encode(),
    "flow": yaml.safe_dump({"kind": "List", "items": ITEMS}, default_flow_style=True).encode(),
    "unquoted": NODES.replace('"007"', "007").replace('"no"', "no").replace('"1.10"', "1.10").encode(),
    "powershell": codecs.BOM_UTF16_LE + NODES.replace("\n", "\r\n").encode("utf-16-le"),
    "bom": codecs.BOM_UTF8 + NODES.encode(),
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_repo(tmp_path, content):
    assert imported(tmp_path / "a", content) == imported(tmp_path / "b", NODES.encode())


def test_taints_that_nodes_share_and_a_cloud_s_groups_make_pools(tmp_path):
    items = [node(f"n{at}", taints=["spot"] * (at > 1)) for at in range(4)]
    items += [node("n4", taints=["spot", "bad", "node.kubernetes.io/unreachable"])]
    items += [node("n5", {"eks.amazonaws.com/nodegroup": "batch", "mem-gb": "lots"})]
    desired, warnings = imported(tmp_path, items)
    assert members(desired) == {"cpu": ["n0", "n1"], "cpu-2": ["n2", "n3", "n4"], "batch": ["n5"]}
    assert list(map(str, desired.nodes["n4"].taints)) == ["bad:NoSchedule"]
    assert "left out: mem-gb=lots" in warnings


def test_a_node_whose_policy_cannot_be_told_is_left_alone(tmp_path):
    two = A100 | {"nvidia.com/gpu.count": "2"}
    instances = {"nvidia.com/mig-1g.10gb": "4", "nvidia.com/mig-3g.40gb": "2"}
    items = [
        node("mig", two | {ACK: "mig"}, instances),
        node("uneven", two | {ACK: "mig"}, {"nvidia.com/mig-1g.10gb": "3"}),
        node("unlabelled", two, instances),
        node("sliced", two, {"nvidia.com/gpu.shared": "8"}),
        node("mps", two | {ACK: "mps"}),
    ]
    desired, warnings = imported(tmp_path, items)
    assert members(desired) == {"a100-mig": ["mig"]}
    assert desired.pools["a100-mig"].policy.mig_profiles == ("3g.40gb", "1g.10gb", "1g.10gb")
    assert all(name in warnings for name in ("uneven", "unlabelled", "sliced", "mps"))
    assert_only_adopts(desired, items)


@pytest.mark.parametrize("memory", ["32G", "32e9", "32000000000000m", 32_000_000_000])
def test_one_node_with_any_quantity(tmp_path, memory):
    desired, warnings = imported(tmp_path, node("a", capacity={"memory": memory, "nvidia.com/gpu": 4}))
    hardware = desired.machines["a"].hardware
    assert (hardware.memory, len(hardware.gpus), hardware.gpus[0].model) == (32 * 10**9, 4, "unknown")
    assert "memory is not stated" in warnings


def test_a_listing_gives_its_pools(tmp_path):
    pools = [
        {
            "name": "spot",
            "labels": ["v=1.10", "kubernetes.io/os=linux", f"{ACK}=share"],
            "taints": ["a=b:NoExecute"],
        },
        {"name": "Général 1", "labels": {"n": 7, "on": True}, "taints": None},
    ]
    desired, warnings = imported(tmp_path, listing(("test", []), ("prod", pools)), "prod")
    spot = desired.pools["spot"]
    assert (spot.labels, str(*spot.taints), spot.policy.schedule) == ({"v": "1.10"}, "a=b:NoExecute", "share")
    assert desired.pools["General-1"].labels == {"n": "7", "on": "true"}
    assert (desired.cluster.name, desired.cluster.schedule_label) == ("prod", ACK)
    assert "names no nodes" in warnings


def test_counts_that_another_program_saved_with_a_point(tmp_path):
    desired, _ = imported(tmp_path, [{"name": "a", "labels": [], "schedule": "", "nodes": 2.0, "gpus": 8.0}])
    assert len(desired.machines["stand-in-a"].hardware.gpus) == 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b" \n", "is empty"),
        (b"NAME STATUS\ngpu-0 Ready\n", "is not a snapshot, a list of nodes or a listing of pools"),
        (NODES[: NODES.index("\nkind: List")].encode(), "may be cut short"),
        (FORMS["json"][:-9], "invalid JSON: it ends too early"),
        (b'// exported\n{"data": []}', "source:1: invalid JSON: it can't have comments"),
        (b'{"data": [],\n}', "invalid JSON: a comma has nothing after it"),
        (b'{"kind": "List", "kind": "Node"}', "'kind' appears twice"),
        (b"kind: List\nitems:\n\t- a", "source:3: this line is indented with a tab"),
        (b"[" * 100_000, "nests too deeply"),
        ({"kind": "List", "items": []}, "lists no nodes"),
        ({"kind": "List", "items": [{"kind": "Pod"}]}, r"items\[0\]: this is a Pod, not a Node"),
        ({"kind": "NodeList", "metadata": {"continue": "x"}, "items": ITEMS}, "one page of a longer list"),
        ({"apiVersion": "reconciler/v1", "kind": "Node"}, "already a document"),
        ([node("a"), node("a")], "listed twice"),
        (node("../a"), "metadata.name: '../a' is not a valid name"),
        (node("a") | {"spec": {"taints": "x"}}, "spec.taints: expected a list"),
        (listing(("a", []), ("b", [])), "several clusters"),
        ([{"name": "a", "labels": ["x"]}], r"\[0\].labels\[0\]: 'x' is not key=value"),
        ([{"name": "a", "taints": ["x=y"]}], "has no effect"),
        ([{"name": "a", "labels": [], "schedule": "", "nodes": "n/a"}], "nodes: 'n/a' is not a whole number"),
        ([{"job": "a/b", "state": "running"}], "this is not a pool"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_source_names_the_cause_and_writes_nothing(tmp_path, source, message):
    with pytest.raises(ReconcilerError, match=message):
        imported(tmp_path / "out", source)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("pools.yaml", "# mine", "already has pools.yaml"),
        ("a.yaml", "{apiVersion: reconciler/v1, kind: Cluster, metadata: {name: a}}", "wouldn't load beside"),
        (".reconcilerignore", "machines.yaml", "would hide machines.yaml"),
    ],
)
def test_what_is_in_the_folder_is_left_alone(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ReconcilerError, match=message):
        imported(tmp_path, NODES.encode())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: text}
