"""Why a pending job doesn't start, in plain values. Like `queries`, it changes nothing."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from reconciler.model.jobs import Job, Terms
from reconciler.model.records import JobRecord
from reconciler.planning.world import World
from reconciler.scheduling.eligibility import Candidate, candidates, full_matrix
from reconciler.scheduling.nodes import node_terms
from reconciler.scheduling.placement import has_room
from reconciler.scheduling.queue import FIRST_ATTEMPT, QueuedJob


def _reserved_for_firm_jobs(world: World, job: Candidate) -> int:
    """What a reservation would add to the quota of a job that isn't preemptible."""
    own = (each for each in world.state.reservations.coming if job.account in each.leaves)
    return max((each.firm_left for each in own if each.nodes & job.usable), default=0)


def kept_out_by(world: World, queued: QueuedJob) -> list[str]:
    """The jobs whose held room it may neither take nor borrow."""
    accesses = map(world.scheduler.holds.access, candidates(world.state, queued))
    return [hold.holder.queued.id for access in accesses for hold in access.closed_by]


class LimitInUse(NamedTuple):
    field: Literal["limit", "quota", "maxParallel"]  # a quota limits only the jobs that aren't preemptible
    owner: str  # a project or a matrix
    used: float  # GPUs, or jobs of a matrix
    most: float


class Blocker(Struct, eq=False):
    """Why a pending job doesn't start. `cause` is the first of these that holds:

    nodes    no node that is in service, and not kept for a reservation, could take it, even if empty
    limit    it would pass `limit`
    room     the nodes that it can use are too busy
    refusal  the only free room is on nodes that have refused it
    hold     there is free room, which is kept for the jobs in `held_for`, if any
    """

    cause: Literal["nodes", "limit", "room", "refusal", "hold"]
    terms: Terms
    has_hold: bool
    checkpoint_on: tuple[str, ...]  # the nodes that it waits for, as only they have its checkpoint
    refused_by: tuple[str, ...]
    on_probation: bool
    needs_a_fill: bool = False  # so it can't use the nodes whose agents are too old
    usable_nodes: int = 0
    limit: LimitInUse | None = None
    held_for: tuple[str, ...] = ()
    reserved_for: tuple[str, ...] = ()  # the reservations that keep it off some of its nodes


class Blockers:
    """Finds why each pending job doesn't start (its `Blocker`). The world must have just stepped, and not change.

    A plan asks this of every waiting job, so jobs that are alike share one answer, which is one object.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._limited = {account.name for account in world.state.accounts.all if account.limits}
        self._known: dict[Hashable, Blocker] = {}

    def of(self, job_id: str, job: Job, record: JobRecord) -> Blocker:
        terms = job.terms
        queued = self._world.state.queue.get(job_id) or QueuedJob.of(job_id, job, 0, FIRST_ATTEMPT, ())
        has_hold = record.hold is not None
        project = job.project if not terms.preemptible or job.project in self._limited else ""
        capped_matrix = job.max_parallel and job.matrix
        key: tuple[Hashable, ...] = (
            terms.request,
            node_terms(terms),
            queued.past,
            has_hold,
            project,
            capped_matrix,
        )
        if self._world.state.reservations.coming:
            key = (*key, job.project, terms.timeout, job.grace_period)
        blocker = self._known.get(key) or self._known.setdefault(key, self._find(queued, has_hold))
        if blocker.cause != "hold":
            return blocker
        # Whom a hold keeps out depends on more of the job, and within the holder's project on its place in the queue.
        place = queued.order if job.project in self._world.scheduler.holds.projects else record.first_seen
        own_key = (
            blocker,
            job.project,
            terms,
            place,
            job.owner,
            job.grace_period,
            job.launch.has_outside_storage,
        )
        if own_key not in self._known:
            held_for = tuple(sorted(set(kept_out_by(self._world, queued))))
            self._known[own_key] = replace(blocker, held_for=held_for)
        return self._known[own_key]

    def _find(self, queued: QueuedJob, has_hold: bool) -> Blocker:
        state, terms, past = self._world.state, queued.job.terms, queued.past
        blocker = Blocker("nodes", terms, has_hold, past.checkpoint_on, past.refused_by, past.on_probation)
        blocker.needs_a_fill = past.needs_a_fill
        could_use = sum(scope.mask for scope in state.nodes.scopes(terms).values())
        closed = state.reservations.closed_to(queued.job) if state.reservations.coming else {}
        blocker.reserved_for = tuple(sorted(name for name, nodes in closed.items() if nodes & could_use))
        options = [each for each in candidates(state, queued) if each.usable]
        masks = [each.eligible for each in options]
        if matrix := full_matrix(state, queued.job):
            blocker.cause = "limit"
            blocker.limit = LimitInUse(matrix.field, matrix.owner, matrix.used, matrix.most)
        elif not options:
            pass
        elif not any(masks):
            of_gpus = (each for each in reversed(options[0].limits) if each.field != "maxParallel")
            tightest = min(of_gpus, key=lambda each: (each.most - each.used, each.field))
            reserved = _reserved_for_firm_jobs(self._world, options[0]) if tightest.field == "quota" else 0
            if 0 < tightest.excess(options[0].scope.charge) <= reserved:
                blocker.cause, blocker.usable_nodes = "room", options[0].usable.bit_count()
            else:
                amounts = map(self._world.gpus, (tightest.used, tightest.most + reserved))
                blocker.cause, blocker.limit = "limit", LimitInUse(tightest.field, tightest.owner, *amounts)
        elif not any(has_room(state, terms, mask) for mask in masks):
            blocker.cause, blocker.usable_nodes = "room", sum(masks).bit_count()
        elif not any(has_room(state, terms, each.eligible & each.preferred) for each in options):
            blocker.cause = "refusal"
        else:
            blocker.cause = "hold"
        return blocker
