"""Joins the nodes' latest samples with the jobs that run there."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from reconciler.model.jobs import Request
from reconciler.model.records import JobAttempt
from reconciler.model.samples import GpuSample, NodeSample, ReplicaSample
from reconciler.model.top import GpuUse, JobUse, ReplicaUse
from reconciler.planning import queries
from reconciler.planning.world import World

Number = TypeVar("Number", int, float)


def busy_weight(request: Request, booked: float) -> float:
    """The GPUs that are busy at a utilisation of 1, where `booked` is the charge for one of a job's GPUs.

    A MIG instance's utilisation is of that instance. A job's on a shared GPU is of the whole GPU.
    """
    return booked if request.mig_profile else 1.0


def job_uses(world: World, job_ids: Iterable[str], samples: Mapping[str, NodeSample]) -> Iterator[JobUse]:
    sampled = {(name, x.serial, x.rank): x for name, node in samples.items() for x in node.replicas}
    for job in job_ids:
        record, owner = world.records.jobs.get(job), world.owner_of(job)
        if not (record and (attempt := record.attempt)):
            yield JobUse(job, owner, False, 0, 0, None, None, None, None, None, None, None, False, (), None)
            continue
        replicas = tuple(_replicas(attempt, sampled, samples))
        gpus = [gpu for each in replicas for gpu in each.gpus]
        known = [each.utilisation for each in gpus if each.utilisation is not None]
        booked = queries.gpus_of(world, job)
        of_each = booked / (len(gpus) or 1)
        yield JobUse(
            job=job,
            owner=owner,
            running=True,
            gpus=booked,
            measured_gpus=round(of_each * len(known), 6),
            busy_gpus=round(sum(known) * busy_weight(attempt.request, of_each), 6) if known else None,
            utilisation=round(sum(known) / len(known), 6) if known else None,
            gpu_memory=whole_sum([each.memory_used for each in gpus]),
            power=whole_sum([each.power for each in gpus]),
            temperature=max((x.temperature for x in gpus if x.temperature is not None), default=None),
            cpu=whole_sum([each.cpu for each in replicas]),
            memory=whole_sum([each.memory for each in replicas]),
            simulated=any(each.simulated for each in replicas),
            replicas=replicas,
            history=None,
        )


def _replicas(
    attempt: JobAttempt,
    sampled: Mapping[tuple[str, int, int], ReplicaSample],
    samples: Mapping[str, NodeSample],
) -> Iterator[ReplicaUse]:
    for rank, place in enumerate(attempt.placements):
        found = sampled.get((place.node, attempt.serial, rank))
        sample = found or ReplicaSample(attempt.serial, rank)
        padded = (*sample.gpus, *[GpuSample()] * len(place.gpus))
        gpus = tuple(
            GpuUse(index, each.utilisation, each.memory_used, each.power, each.temperature)
            for index, each in zip(place.gpus, padded, strict=False)
        )
        is_simulated = found is not None and samples[place.node].simulated
        yield ReplicaUse(rank, place.node, gpus, sample.cpu, sample.memory, is_simulated)


def whole_sum(parts: Sequence[Number | None]) -> Number | None:
    """Unknown if any part is."""
    known = [each for each in parts if each is not None]
    return sum(known) if known and len(known) == len(parts) else None
