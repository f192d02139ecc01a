"""Why a job is not running: what rules out each node, and the verdict in one line."""

from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import NamedTuple

from reconciler.model.jobs import Job, Request, Terms
from reconciler.model.names import counted, first_few
from reconciler.model.policy import MODE_TAKEN
from reconciler.model.quantities import format_cpu, format_duration, format_percent, format_size
from reconciler.model.records import JobRecord
from reconciler.model.selectors import Requirement
from reconciler.model.taints import Taint
from reconciler.planning.jobs.placeholders import is_placeholder
from reconciler.planning.world import World
from reconciler.scheduling.accounts import Limit
from reconciler.scheduling.eligibility import candidates, full_matrix
from reconciler.scheduling.nodes import node_terms
from reconciler.scheduling.placement import has_room
from reconciler.scheduling.queue import NO_PAST, QueuedJob
from reconciler.scheduling.resources import FreeResources, NodeType


class Sieve(NamedTuple):
    """One condition, and the nodes that fail it."""

    cause: Requirement | Taint | str  # or "policy", "gpus", "cpu", "memory", "sameLabel", "service"
    text: str
    failing: int


@lru_cache(1024)
def describe_request(request: Request) -> str:
    parts = [describe_gpus(request)] if request.gpus else []
    if request.cpu:
        parts.append(f"{format_cpu(request.cpu)} CPU")
    if request.memory:
        parts.append(f"{format_size(request.memory)} memory")
    return ", ".join(parts) or "nothing"


def describe_gpus(request: Request) -> str:
    if request.mig_profile:
        return f"a {request.mig_profile} instance"
    gpus = counted(request.gpus, "GPU")
    if request.mode == "whole":
        return gpus
    part = format_size(request.gpu_memory) if request.gpu_memory else format_percent(request.gpu_memory_share)
    compute = f" and {format_percent(request.gpu_compute)} compute" if request.gpu_compute else ""
    return f"{part}{compute} of {'a GPU' if request.gpus == 1 else 'each of ' + gpus}"


def shortage(kind: NodeType, room: FreeResources, request: Request) -> str:
    """The resource that one replica lacks in this room; empty where it fits."""
    if kind.fit(room, request):
        return ""
    if not kind.takes_mode(request):
        return "policy"
    if not kind.fit(FreeResources(request.cpu, request.memory, room.slots), request):
        return "gpus"
    return "cpu" if request.cpu > room.cpu else "memory"


def lasting_sieves(world: World, terms: Terms) -> Iterator[Sieve]:
    """What rules out nodes in pools, whatever runs on them."""
    index, cluster, request = world.state.nodes, world.desired.cluster, terms.request
    managed = sum(index.groups.values())
    for requirement in dict.fromkeys(terms.constraints + cluster.default_constraints):
        yield Sieve(requirement, f"not `{requirement}`", managed & ~index.labels.matching(requirement))
    repelling = index.labels.repelling(terms.tolerations + cluster.default_tolerations)
    for taint in sorted(repelling, key=str):
        if taint.effect != "PreferNoSchedule":
            yield Sieve(taint, f"tainted `{taint}`", managed & repelling[taint])
    if terms.same_label:
        labelled = sum(index.labels.values(terms.same_label).values())
        yield Sieve("sameLabel", f"without the label `{terms.same_label}`", managed & ~labelled)
    short = dict.fromkeys(("policy", "gpus", "cpu", "memory", ""), 0)
    for (kind, empty), nodes in index.empties.items():
        short[shortage(kind, empty, request)] |= nodes & managed
    takers = " or ".join(schedule for schedule, mode in MODE_TAKEN.items() if mode == request.mode)
    yield Sieve("policy", f"under a GPU policy other than {takers}", short["policy"])
    yield Sieve("gpus", f"too small for {describe_gpus(request)}", short["gpus"])
    yield Sieve("cpu", f"too small for {format_cpu(request.cpu)} CPU", short["cpu"])
    yield Sieve("memory", f"too small for {format_size(request.memory)} memory", short["memory"])
    serving = (index.open | index.arriving) & ~(0 if terms.preemptible else index.waiting)
    yield Sieve("service", "out of service, or waiting for a rollout", managed & ~serving)


class Verdict(NamedTuple):
    reason: str
    placeable: bool = True


class Verdicts:
    """Jobs with the same terms wait for the same reason, so it is worked out once."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._limited = {account.name for account in world.state.accounts.all if account.limits}
        self._known: dict[Hashable, Verdict] = {}

    def of(self, job: Job, record: JobRecord) -> Verdict:
        world = self._world
        if is_placeholder(job.launch.command):
            return Verdict("its command is a placeholder; fill it in from the original job")
        if record.not_before is not None:
            wait = format_duration(max(round(record.not_before - world.now), 1))
            ending = "it didn't run" if record.exit_code is None else f"exit code {record.exit_code}"
            cause = record.message or ending
            return Verdict(f"backing off for {wait} after its last attempt ({cause})")
        if record.attempt:
            silent = world.sync.silent_nodes(record.attempt)
            where = f" on {first_few(silent)}, from which there is no word" if silent else ""
            return Verdict(f"waits for its last attempt to exit{where}")
        if world.paused:
            return Verdict(f"nothing starts yet: {world.paused}")
        if record.claim:
            nodes = first_few(list(dict.fromkeys(each.node for each in record.claim.placements)))
            return Verdict(f"starts on {nodes} once the room promised to it is free")
        if matrix := full_matrix(world.state, job):
            return Verdict(f"its matrix is at its maxParallel of {matrix.most}")
        queued = world.state.queue.get(job.id) or QueuedJob.of(job.id, job, 0, NO_PAST, ())
        if queued.past.checkpoint_on:
            nodes = first_few(list(dict.fromkeys(queued.past.checkpoint_on)))
            return Verdict(f"waits for room on {nodes}, where its checkpoint is")
        is_own = record.hold or not job.terms.preemptible or job.project in self._limited
        key = (
            job.terms.request,
            node_terms(job.terms),
            queued.past.refused_by,
            is_own and job.project,
            record.hold is not None,
        )
        if (verdict := self._known.get(key)) is None:
            verdict = self._known[key] = self._judge(queued, record)
        return (
            verdict._replace(reason=f"{verdict.reason}; {self._probation(job, record)}")
            if queued.past.on_probation
            else verdict
        )

    def _probation(self, job: Job, record: JobRecord) -> str:
        world, probation = self._world, record.probation
        if (unmet := world.prerequisites.unmet(job)) or not (probation and probation.until):
            return f"it takes only free room, as {unmet}"
        left = format_duration(max(round(probation.until - world.now), 1))
        return f"for {left} it takes only free room, after {counted(probation.failures, 'failed start')}"

    def _judge(self, queued: QueuedJob, record: JobRecord) -> Verdict:
        state, terms = self._world.state, queued.job.terms
        if not (options := candidates(state, queued)):
            return self._unplaceable(terms)
        masks = [each.eligible for each in options]
        if not any(masks):
            return Verdict(self._limit_reached(options[0].limits))
        if any(has_room(state, terms, mask) for mask in masks):
            if not any(has_room(state, terms, each.eligible & each.preferred) for each in options):
                return Verdict(
                    f"the only free room is on {first_few(queued.past.refused_by)}, which refused it"
                )
            holders = [job_id for job_id in sorted(state.holds) if job_id != queued.id]
            return Verdict(
                f"the free room is held for {first_few(holders)}" if holders else "starts at the next apply"
            )
        wanted = describe_request(terms.request)
        if terms.replicas > 1:
            wanted = f"{terms.replicas} replicas of {wanted}"
        nodes = counted(sum(masks).bit_count(), "node")
        held = "; room is being held for it" if record.hold else ""
        return Verdict(f"no room for {wanted} on the {nodes} that it can use{held}")

    def _limit_reached(self, limits: tuple[Limit, ...]) -> str:
        of_gpus = (each for each in reversed(limits) if each.field != "maxParallel")
        tightest = min(of_gpus, key=lambda each: (each.most - each.used, each.field))
        in_use = f"{self._world.gpus(tightest.used)} of {self._world.gpus(tightest.most)} GPUs are in use"
        if tightest.field == "limit":
            return f"it would take {tightest.owner} past its limit: {in_use}"
        owner = "" if tightest is limits[-1] else f" of {tightest.owner}"
        return f"it isn't preemptible, and such jobs must stay within the quota{owner}: {in_use}"

    def _unplaceable(self, terms: Terms) -> Verdict:
        index = self._world.state.nodes
        left = sum(index.groups.values())
        if not left:
            return Verdict("no node is in a pool", self._fits_a_goal(terms))
        causes = []
        for sieve in lasting_sieves(self._world, terms):
            if failing := sieve.failing & left:
                causes.append(f"{failing.bit_count():,} {sieve.text}")
                left &= ~failing
        placeable = bool(index.scopes_among(terms, -1)) or self._fits_a_goal(terms)
        if not left:
            return Verdict(f"no node can take it: {'; '.join(causes)}", placeable)
        one = f"one `{terms.same_label}`" if terms.same_label else "one quota group"
        nodes = counted(left.bit_count(), "node")
        return Verdict(
            f"{terms.replicas} replicas don't fit within {one} of the {nodes} that it can use, even empty",
            placeable,
        )

    def _fits_a_goal(self, terms: Terms) -> bool:
        """Whether a node whose transition is held up could take a replica afterwards."""
        world = self._world
        return any(
            world.checkpoints.will_take(name, terms)
            for name in world.blocked.keys() | world.budgets.waiting.keys()
        )
