"""Samples the local back end's nodes: this machine, or the simulated ones that declare a load."""

import time
from collections.abc import Callable, Mapping

from reconciler.agent.replicas import run_folder
from reconciler.agent.sampling.meter import PlacedReplica
from reconciler.agent.sampling.sampler import Sampler
from reconciler.backends.local.folder import StateFolder
from reconciler.backends.local.nodes import LocalAgents
from reconciler.model.records import Records
from reconciler.model.samples import NodeSample

_ONE_OFF_SECONDS = 0.5


class _Placements:
    """The replicas on each node, worked out again only when the records have been replaced."""

    def __init__(self, folder: StateFolder, records: Callable[[], Records]) -> None:
        self._folder = folder
        self._records = records
        self._read: Records | None = None
        self._by_node: dict[str, list[PlacedReplica]] = {}

    def __call__(self) -> Mapping[str, list[PlacedReplica]]:
        if (records := self._records()) is not self._read:
            self._read, self._by_node = records, {}
            for job, attempt in ((job, each.attempt) for job, each in records.jobs.items() if each.attempt):
                for rank, place in enumerate(attempt.placements):
                    folder = run_folder(self._folder.node(place.node), attempt.serial, rank)
                    replica = PlacedReplica(attempt.serial, rank, job, place.gpus, folder)
                    self._by_node.setdefault(place.node, []).append(replica)
        return self._by_node


def sampler_of(
    folder: StateFolder, nodes: LocalAgents, records: Callable[[], Records], clock: Callable[[], float]
) -> Sampler:
    return Sampler(nodes.meters(), _Placements(folder, records), clock)


def sample_once(folder: StateFolder, nodes: LocalAgents, records: Records) -> dict[str, NodeSample]:
    """For a command that has no writer to ask. It watches for a moment, if there is anything to measure."""
    meters, placements = nodes.meters(), _Placements(folder, lambda: records)
    real = [name for name, meter in meters.items() if not meter.is_simulated]
    for name in real:
        nodes.report(name)  # it opens the driver, unless a reset needs that closed
    sampler = Sampler(meters, placements)
    sampler.read()
    if real or placements().keys() & meters.keys():
        time.sleep(_ONE_OFF_SECONDS)
        sampler.read()
    return sampler.take()
