"""Expands SimulatedNode documents into nodes with hardware."""

import hashlib

from reconciler.model.desired import SimulatedMachine
from reconciler.model.hardware import Gpu, GpuLink, Hardware
from reconciler.model.simulated_load import JobLoad
from reconciler.repo import limits
from reconciler.repo.documents.entries import Entry
from reconciler.repo.documents.nodes import SimulatedNodeSpec
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.resolve.label_rules import LabelRules


def resolve_machines(inventory: Inventory, rules: LabelRules) -> dict[str, SimulatedMachine]:
    machines: dict[str, SimulatedMachine] = {}
    gpus = 0
    for name, entry in sorted(inventory.simulated.items()):
        spec = entry.spec
        rules.check_labels(entry, reported=True)
        count = 1 if spec.count is None else spec.count
        if len(machines) + count > limits.SIMULATED_NODES or gpus + count * spec.gpus > limits.SIMULATED_GPUS:
            message = (
                f"this passes the limit of {limits.SIMULATED_NODES:,} simulated nodes"
                f" or {limits.SIMULATED_GPUS:,} simulated GPUs"
            )
            inventory.error(entry, ("count",), "limit", message, "Simulate fewer.")
            continue
        gpus += count * spec.gpus
        if spec.gpus and spec.gpu_memory == 0:
            hint = "Write a size like 80Gi."
            inventory.error(entry, ("gpuMemory",), "bad-value", "a GPU needs memory", hint)
        links, labels = _links(inventory, entry), dict(sorted(spec.labels.items()))
        load = tuple(JobLoad(each.jobs, each.utilisation, each.gpu_memory) for each in spec.load)
        for node in [name] if spec.count is None else [f"{name}-{index}" for index in range(count)]:
            first = inventory.machines.setdefault(node, entry)
            if first is not entry:
                inventory.duplicate(entry, f"the node {node!r}", first)
                continue
            cards = tuple(
                Gpu(_uuid(node, index), spec.gpu_model, spec.gpu_memory or 0) for index in range(spec.gpus)
            )
            machines[node] = SimulatedMachine(
                Hardware(spec.cpu, spec.memory, cards, links, simulated=True), labels, load
            )
    return machines


def _uuid(node: str, index: int) -> str:
    """Stored in records and typed in disabledGpus, so it must never vary by release."""
    digits = hashlib.sha256(f"{node}/{index}".encode()).hexdigest()
    return f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"


def _links(inventory: Inventory, entry: Entry[SimulatedNodeSpec]) -> tuple[GpuLink, ...]:
    links = set()
    for index, link in enumerate(entry.spec.gpu_links):
        gpus = tuple(sorted(set(link.gpus)))
        if "gpus" not in entry.bad_fields and (len(gpus) < 2 or gpus[-1] >= entry.spec.gpus):
            message = f"a link joins two or more of the node's {entry.spec.gpus} GPUs"
            inventory.error(entry, ("gpuLinks", index, "gpus"), "bad-value", message, "Indices start at 0.")
        links.add(GpuLink(gpus, link.bandwidth))
    return tuple(sorted(links, key=lambda link: (link.bandwidth, link.gpus)))
