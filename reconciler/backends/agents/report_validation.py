"""Checks and bounds an agent's report, so that no bad value from another machine reaches the planner."""

import math
import re
from collections.abc import Mapping
from typing import TypeVar, get_args

from msgspec.structs import asdict, replace

from reconciler.agent.supervisor.files import EXIT_UNKNOWN, KILLED
from reconciler.model import mig
from reconciler.model.folders import JobFolder
from reconciler.model.hardware import Hardware
from reconciler.model.node_reports import CheckResult, Enforced, NodeReport, ReplicaStatus
from reconciler.model.policy import MOST_CHECKS
from reconciler.model.value import Value
from reconciler.wire.folders import FolderAnswer

V = TypeVar("V", bound=Value)

_MOST_GPUS = 64
_MOST_ITEMS = 4096
_MOST_LABELS = 256
_LINE = 512
_OUTPUT = 8192
_ADDRESS = re.compile(r"[A-Za-z0-9:][A-Za-z0-9_.:%-]{0,252}")
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_PORTS = range(1 << 16)


def why_invalid(report: NodeReport) -> str:
    """Why the whole report must be rejected; empty if `sanitized` can make it safe."""
    if problem := _why_invalid_hardware(report.hardware):
        return problem
    if not _are_labels(report.labels):
        return "labels that are too many, too long or unprintable"
    if not _ADDRESS.fullmatch(report.address):
        return "an address that is no host name or IP address"
    if len(report.replicas) > _MOST_ITEMS or any(not 0 <= each.serial < 1 << 63 for each in report.replicas):
        return "an impossible list of replicas"
    return ""


def sanitized(report: NodeReport, highest_serial: int) -> NodeReport:
    """It lists the fields that an agent may set, so a new one is left out until it is checked here."""
    gpus = range(len(report.hardware.gpus))
    reset, carried = report.reset, list(report.carried_labels.items())[:_MOST_ITEMS]
    return NodeReport(
        hardware=replace(_printable(report.hardware), gpus=tuple(map(_printable, report.hardware.gpus))),
        labels=report.labels,
        address=report.address,
        ready=report.ready,
        serial=report.serial if 0 <= report.serial <= highest_serial else 0,
        carried_labels={key[:_OUTPUT]: value[:_OUTPUT] for key, value in carried},
        replicas=tuple(map(_replica, report.replicas)),
        foreign=tuple(_printable(each) for each in report.foreign[:_MOST_ITEMS] if each.gpu in gpus),
        reset=reset and replace(reset, message=printable_line(reset.message), output=reset.output[-_OUTPUT:]),
        problem=printable_line(report.problem),
        agent_version=printable_line(report.agent_version or "before 0.2.0")[:64],  # those report none
        keeps_time=True,  # agents that don't say so do too
        low_disk=printable_line(report.low_disk),
        enforces=tuple(each for each in get_args(Enforced) if each in (report.enforces or ())),
        working_folders="move" if report.working_folders == "move" else "stay",
        checks=report.checks and tuple(map(_check_result, report.checks[:MOST_CHECKS])),
    )


def sanitized_folders(node: str, answer: FolderAnswer) -> FolderAnswer:
    folders = tuple(
        JobFolder(
            node, each.serial, printable_line(each.job), tuple(map(printable_line, each.paths)), each.size
        )
        for each in answer.folders
        if 0 <= each.serial < 1 << 63 and 0 <= each.size < 1 << 63
    )
    serials = tuple(each for each in answer.serials if 0 <= each < 1 << 63)
    return FolderAnswer(answer.id, serials, folders, printable_line(answer.problem))


def printable_line(text: str) -> str:
    text = text[:_LINE]
    return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)


def _why_invalid_hardware(hardware: Hardware) -> str:
    if not (0 <= hardware.cpu < 1 << 32 and 0 <= hardware.memory < 1 << 56):
        return "an impossible amount of CPU or memory"
    if len(hardware.gpus) > _MOST_GPUS or any(not 0 <= gpu.memory < 1 << 46 for gpu in hardware.gpus):
        return "impossible GPUs"
    if any(
        len(gpu.mig_profiles) > 64 or not all(map(mig.is_usable, gpu.mig_profiles)) for gpu in hardware.gpus
    ):
        return "impossible MIG profiles"
    indices = set(range(len(hardware.gpus)))
    if len(hardware.links) > _MOST_ITEMS or not all(
        0 < link.bandwidth < 1 << 31 and len(link.gpus) == len(indices.intersection(link.gpus))
        for link in hardware.links
    ):
        return "impossible links between its GPUs"
    return ""


def _printable(value: V) -> V:
    """With each of its text fields made a printable line."""
    texts = {name: printable_line(each) for name, each in asdict(value).items() if isinstance(each, str)}
    return replace(value, **texts)


def _are_labels(labels: Mapping[str, str]) -> bool:
    return len(labels) <= _MOST_LABELS and all(
        printable_line(text) == text for each in labels.items() for text in each
    )


def _check_result(result: CheckResult) -> CheckResult:
    return replace(_printable(result), output=result.output[-_OUTPUT:])


def _replica(status: ReplicaStatus) -> ReplicaStatus:
    if (status.state, status.message, status.interrupted) == ("vanished", KILLED, False):  # from release 0.1
        status = replace(status, state="exited", message=EXIT_UNKNOWN)
    code, at, ports = status.exit_code, status.ended_at, list(status.ports.items())[:_MOST_LABELS]
    return replace(
        status,
        exit_code=code if code is None or 0 <= code <= 255 else 255,
        ended_at=at if at is not None and math.isfinite(at) and at > 0 else None,
        message=printable_line(status.message),
        master_port=status.master_port if status.master_port in _PORTS else 0,
        ports={printable_line(name): port for name, port in ports if port in _PORTS},
        commit=status.commit if _COMMIT.fullmatch(status.commit) else "",
        folder_stays=status.folder_stays and printable_line(status.folder_stays),
        address="",  # an agent's replicas are on its node's network
    )
