"""Points out the nodes on which unrelated jobs keep failing. Nothing else follows from it.

The evidence is how each job last ended. A failure counts against a node only if it came after the last success there,
and if neither the job nor its matrix has failed elsewhere too. Jobs are unrelated only if they are different people's:
a job of the repo counts as its project's.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from reconciler.model.jobs import project_of
from reconciler.model.names import first_few, natural_key
from reconciler.model.records import JobRecord
from reconciler.planning.world import World

_PERIOD = 24 * 3600.0
_FEWEST_PEOPLE = 3


class _Failure(NamedTuple):
    job: str
    node: str
    at: float


def suspect_nodes(world: World) -> dict[str, str]:
    """By node, the evidence in words."""
    last_success: dict[str, float] = {}
    by_matrix: defaultdict[str, list[_Failure]] = defaultdict(list)
    for job_id, record in world.records.jobs.items():
        if (at := record.ended_at) is None or at < world.now - _PERIOD:
            continue
        if record.outcome == "succeeded":
            for each in record.last_placements:
                last_success[each.node] = max(at, last_success.get(each.node, at))
        elif job := world.jobs.get(job_id):
            by_matrix[job.matrix or job_id] += (_Failure(job_id, node, at) for node in _failed_on(record))
    against: defaultdict[str, list[str]] = defaultdict(list)
    for failures in by_matrix.values():
        for job_id, node, at in failures if len({each.node for each in failures}) == 1 else ():
            known = world.records.nodes.get(node)
            if known and node in world.reports and at > max(known.since, last_success.get(node, -inf)):
                against[node].append(job_id)
    suspects = {
        node: sorted(jobs, key=natural_key)
        for node, jobs in against.items()
        if len({_person(world, each) for each in jobs}) >= _FEWEST_PEOPLE
    }
    used = last_success.keys() | {each.node for failures in by_matrix.values() for each in failures}
    if len(suspects) > 1 and 2 * len(suspects) > len(used):  # the cause is something that they share
        return {}
    return {
        node: f"{len(jobs)} jobs of different people or projects have failed on it in a row"
        f" ({first_few(list({_person(world, each): each for each in jobs}.values()))})"
        for node, jobs in sorted(suspects.items(), key=lambda each: natural_key(each[0]))
    }


def suspect_warnings(world: World) -> Iterator[str]:
    for node, evidence in suspect_nodes(world).items():
        if world.goals[node].is_active:
            yield f"{node} may be faulty: {evidence}; `reconciler cordon {node}` closes it"


def _failed_on(record: JobRecord) -> set[str]:
    """A job that ran out of time says nothing of its node, and one on several nodes doesn't say which."""
    if record.outcome == "cancelled":
        return set()
    nodes = {each.node for each in record.last_placements}
    is_retried = record.outcome is None and record.retries and record.not_before and record.exit_code
    has_failed = (record.outcome == "failed" or is_retried) and record.message != "timed out"
    return set(record.refused_by) | (nodes if has_failed and len(nodes) == 1 else set())


def _person(world: World, job_id: str) -> str:
    return world.owner_of(job_id) or f"{project_of(job_id)}/"
