"""Checks and bounds an agent's sample. A figure that can't be true becomes unknown."""

from reconciler.model.node_reports import NodeReport
from reconciler.model.samples import SAMPLE_LIFETIME, NodeSample, ReplicaSample, plausible_gpu, within

_MOST_CORES = 1 << 16
_MOST_BYTES = 1 << 56


def sanitized_sample(sample: NodeSample, report: NodeReport, now: float) -> NodeSample | None:
    """None where it is old, or not of the node that the report describes."""
    gpus = len(report.hardware.gpus)
    if not (abs(now - sample.at) < SAMPLE_LIFETIME and sample.seconds > 0 and len(sample.gpus) == gpus):
        return None
    reported = {(each.serial, each.rank) for each in report.replicas}
    replicas = {
        key: each
        for each in sample.replicas
        if (key := (each.serial, each.rank)) in reported and len(each.gpus) <= gpus
    }
    return NodeSample(
        min(sample.at, now),
        min(sample.seconds, SAMPLE_LIFETIME),
        tuple(map(plausible_gpu, sample.gpus)),
        tuple(map(_replica, replicas.values())),
        sample.simulated or report.hardware.simulated,
    )


def _replica(sample: ReplicaSample) -> ReplicaSample:
    gpus = tuple(map(plausible_gpu, sample.gpus))
    return ReplicaSample(
        sample.serial, sample.rank, gpus, within(sample.cpu, _MOST_CORES), within(sample.memory, _MOST_BYTES)
    )
