"""Reads `kubectl get nodes` into a survey. A node that would need a reset, or could be misused, gets no pool."""

from collections.abc import Iterator, Mapping, Sequence

from reconciler.model.desired import SimulatedMachine
from reconciler.model.errors import BadValue
from reconciler.model.hardware import Hardware
from reconciler.model.policy import NO_POLICY, Policy
from reconciler.model.taints import merge_taints
from reconciler.repo.documents.fields import LONGEST_NODE_NAME, check_name
from reconciler.repo.importing.grouping import UnpooledNode, group_into_pools
from reconciler.repo.importing.input_value import SOURCES, InputValue
from reconciler.repo.importing.kubernetes_hardware import DISCOVERED, NodeHardware
from reconciler.repo.importing.survey import (
    FoundNode,
    Survey,
    is_kubernetes_own,
    known_schedule,
    plain_policy,
    policy_keys,
)

_CONTROL_PLANE = ("node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master")
_NODE_GROUPS = (
    "alibabacloud.com/nodepool-id",
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "karpenter.sh/nodepool",
    "kubernetes.azure.com/agentpool",
)


def is_kubernetes(given: InputValue) -> bool:
    return given.has("kind") or given.has("items") or given.has("apiVersion")


def survey_nodes(inputs: Sequence[InputValue]) -> Survey:
    nodes: dict[str, InputValue] = {}
    for node in (each for given in inputs for each in _nodes(given)):
        if nodes.setdefault(name := _name(node), node) is not node:
            raise node.error(f"the node {name!r} is listed twice")
    if not nodes:
        raise inputs[0].error("it lists no nodes", "Check kubectl's context and selector.")
    survey = Survey(keys=policy_keys(node["metadata"]["labels"].texts() for node in nodes.values()))
    found = (_survey_node(survey, name, nodes[name]) for name in sorted(nodes))
    survey.pools = group_into_pools(filter(None, found))
    if any(pool.policy.schedule != "default" for pool in survey.pools):
        survey.remark("the GpuPolicies have no hooks; add those that set up a new node")
    return survey


def _nodes(given: InputValue) -> Iterator[InputValue]:
    kind = given["kind"].text()
    is_list = kind in ("List", "NodeList")
    if given["metadata"]["continue"].text():
        raise given.error(
            "this is one page of a longer list", "Export all of it with `kubectl get nodes -o yaml`."
        )
    for item in given["items"].items() if is_list else [given]:
        # The API leaves the kind out of a NodeList's items.
        found = item["kind"].text() or ("Node" if kind == "NodeList" else "")
        if item["apiVersion"].text().startswith("reconciler/"):
            raise item.error("this is already a document of a cluster repo", "Copy it into the repo.")
        if not found:
            raise item.error("it has no kind, so it may be cut short")
        if found != "Node":
            raise item.error(f"this is a {found}, not a Node", SOURCES)
        yield item


def _name(node: InputValue) -> str:
    name = node["metadata"]["name"]
    try:
        return check_name(name.text(), LONGEST_NODE_NAME)
    except BadValue as error:
        raise name.error("it is missing" if name.is_missing else error.message) from error


def _survey_node(survey: Survey, name: str, node: InputValue) -> UnpooledNode | None:
    labels, reader = node["metadata"]["labels"].texts(), NodeHardware(node)
    taints, hardware = [each.taint() for each in node["spec"]["taints"].items()], reader.read()
    schedule_key = survey.keys[0]
    reported = {schedule_key: labels[schedule_key]} if known_schedule(labels.get(schedule_key, "")) else {}
    if hardware.arch != "x64":
        reported["arch"] = hardware.arch
    survey.machines[name] = SimulatedMachine(hardware, reported)
    if not (hardware.cpu and hardware.memory):
        survey.remark("no CPU or memory is stated, so the SimulatedNode has the default", name)
    if hardware.gpus and not hardware.gpus[0].memory:
        survey.remark("the GPUs' memory is not stated, so the SimulatedNode has the default", name)
    if any(taint.key in _CONTROL_PLANE for taint in taints):
        survey.remark("control-plane nodes are left in no pool", name)
        return None
    policy = _policy(survey, name, labels, reader, hardware)
    if policy is None:
        return None
    if node["spec"]["unschedulable"].text().lower() == "true":
        survey.remark("kubectl's cordons stay with Kubernetes, and are not in the repo", name)
    own = {
        key: value
        for key, value in labels.items()
        if not is_kubernetes_own(key) and not key.startswith(DISCOVERED)
    }
    kept = merge_taints(taint for taint in taints if not is_kubernetes_own(taint.key))
    group = next(filter(None, map(labels.get, _NODE_GROUPS)), "")
    return UnpooledNode(FoundNode(name, survey.settable(own), kept), hardware, policy, group)


def _policy(
    survey: Survey, name: str, labels: Mapping[str, str], reader: NodeHardware, hardware: Hardware
) -> Policy | None:
    key, placement_key = survey.keys
    schedule = known_schedule(labels.get(key) or "default")
    if schedule is None:
        survey.remark(
            f"{key}={labels[key]} is not a schedule that reconciler knows, so these are left in no pool", name
        )
    elif schedule == "default" and reader.is_divided:
        survey.remark(
            f"these offer parts of GPUs but their {key} doesn't say how, so they are in no pool", name
        )
    elif schedule != "mig":
        return plain_policy(schedule, labels.get(placement_key)) if key in labels else NO_POLICY
    elif profiles := reader.mig_profiles(hardware):
        return plain_policy(schedule, None, profiles)
    else:
        survey.remark("the MIG instances of each GPU can't be worked out, so these are left in no pool", name)
    return None
