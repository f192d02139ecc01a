"""A report comes from another machine. Only values that the planner can count with get past here."""

import math
import re
from collections.abc import Mapping

from msgspec.structs import replace

from reconciler.model.hardware import Hardware
from reconciler.model.reports import NodeReport, ReplicaStatus

_MOST_GPUS = 64
_MOST_ITEMS = 4096
_MOST_LABELS = 256
_LINE = 512
_OUTPUT = 8192
_ADDRESS = re.compile(r"[A-Za-z0-9:][A-Za-z0-9_.:%-]{0,252}")
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_PORTS = range(1 << 16)


def flaw_in(report: NodeReport) -> str:
    """Why none of it can be believed; empty where `trimmed` makes it safe."""
    if flaw := _hardware_flaw(report.hardware):
        return flaw
    if not _are_labels(report.labels):
        return "labels that are too many, too long or unprintable"
    if not _ADDRESS.fullmatch(report.address):
        return "an address that is no host name or IP address"
    if len(report.replicas) > _MOST_ITEMS or any(not 0 <= each.serial < 1 << 63 for each in report.replicas):
        return "an impossible list of replicas"
    return ""


def trimmed(report: NodeReport, highest_serial: int) -> NodeReport:
    """It lists the fields that an agent may set, so a new one is left out until it is checked here."""
    gpus = range(len(report.hardware.gpus))
    reset, carried = report.reset, list(report.carried_labels.items())[:_MOST_ITEMS]
    return NodeReport(
        hardware=_hardware(report.hardware),
        labels=report.labels,
        address=report.address,
        ready=report.ready,
        serial=report.serial if 0 <= report.serial <= highest_serial else 0,
        carried_labels={key[:_OUTPUT]: value[:_OUTPUT] for key, value in carried},
        replicas=tuple(map(_replica, report.replicas)),
        foreign=tuple(
            replace(each, name=line(each.name)) for each in report.foreign[:_MOST_ITEMS] if each.gpu in gpus
        ),
        reset=reset and replace(reset, message=line(reset.message), output=reset.output[-_OUTPUT:]),
        problem=line(report.problem),
        agent_version=line(report.agent_version or "before 0.2.0")[:64],  # the first release that reports one
    )


def line(text: str) -> str:
    text = text[:_LINE]
    return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)


def _hardware_flaw(hardware: Hardware) -> str:
    if not (0 <= hardware.cpu < 1 << 32 and 0 <= hardware.memory < 1 << 56):
        return "an impossible amount of CPU or memory"
    if len(hardware.gpus) > _MOST_GPUS or any(not 0 <= gpu.memory < 1 << 46 for gpu in hardware.gpus):
        return "impossible GPUs"
    indices = set(range(len(hardware.gpus)))
    if len(hardware.links) > _MOST_ITEMS or not all(
        0 < link.bandwidth < 1 << 31 and len(link.gpus) == len(indices.intersection(link.gpus))
        for link in hardware.links
    ):
        return "impossible links between its GPUs"
    return ""


def _hardware(hardware: Hardware) -> Hardware:
    return replace(
        hardware,
        gpus=tuple(
            replace(gpu, uuid=line(gpu.uuid), model=line(gpu.model), fault=line(gpu.fault))
            for gpu in hardware.gpus
        ),
        arch=line(hardware.arch),
        cuda_version=line(hardware.cuda_version),
        driver_version=line(hardware.driver_version),
    )


def _are_labels(labels: Mapping[str, str]) -> bool:
    return len(labels) <= _MOST_LABELS and all(line(text) == text for each in labels.items() for text in each)


def _replica(status: ReplicaStatus) -> ReplicaStatus:
    code, at, ports = status.exit_code, status.ended_at, list(status.ports.items())[:_MOST_LABELS]
    return replace(
        status,
        exit_code=code if code is None or 0 <= code <= 255 else 255,
        ended_at=at if at is not None and math.isfinite(at) and at > 0 else None,
        message=line(status.message),
        master_port=status.master_port if status.master_port in _PORTS else 0,
        ports={line(name): port for name, port in ports if port in _PORTS},
        commit=status.commit if _COMMIT.fullmatch(status.commit) else "",
        address="",  # an agent's replicas are on its node's network
    )
