"""Which nodes a pending job may start on now, if they have room. Every rule that starts a job asks here."""

from functools import reduce
from math import inf
from operator import or_

from msgspec import Struct

from reconciler.model.jobs import Job, Terms
from reconciler.scheduling.accounts import Account, Limit
from reconciler.scheduling.nodes import Scope
from reconciler.scheduling.queue import FIRST_ATTEMPT, EarlierAttempts, QueuedJob
from reconciler.scheduling.state import SchedulerState


class Candidate(Struct):
    """A pending job in one quota group."""

    queued: QueuedJob
    terms: Terms
    account: Account
    scope: Scope
    limits: tuple[Limit, ...]
    usable: int  # nodes, by their labels, taints and size and agent, by where its checkpoint is, and by reservations
    eligible: int  # those of them on which it passes no limit
    preferred: int  # the usable ones that haven't refused it, unless all have
    avoided: int  # it goes there only if there is no other room


def candidate(state: SchedulerState, queued: QueuedJob, group: str) -> Candidate | None:
    """None where no node of the group could take it."""
    job = queued.job
    if (scope := state.nodes.scopes(job.terms).get(group)) is None:
        return None
    account = state.accounts.by_project[job.project][group]
    limits, usable = state.accounts.limits_on(job, account), scope.mask
    if queued.past.checkpoint_on:
        home = state.nodes.mask_of(queued.past.checkpoint_on)
        usable = home if home & usable == home else 0
    if queued.past.needs_a_fill:
        usable &= ~state.nodes.old_agents
    if state.reservations.coming:
        usable &= ~reduce(or_, state.reservations.closed_to(job).values(), 0)
    eligible = usable & scope.within(_headroom(limits)) if limits else usable
    preferred = usable
    if queued.past.refused_by:
        preferred = usable & ~state.nodes.mask_of(queued.past.refused_by) or usable
    avoided = scope.avoided | state.nodes.closing_under(job, state.now)
    return Candidate(queued, job.terms, account, scope, limits, usable, eligible, preferred, avoided)


def candidates(state: SchedulerState, queued: QueuedJob) -> list[Candidate]:
    found = (candidate(state, queued, group) for group in state.nodes.scopes(queued.job.terms))
    return [each for each in found if each]


def eligible_nodes(state: SchedulerState, job: Job) -> list[int]:
    """In each group, for a job with no past."""
    past = EarlierAttempts(needs_a_fill=True) if job.launch.upload else FIRST_ATTEMPT
    return [each.eligible for each in candidates(state, QueuedJob.of(job.id, job, 0, past, ()))]


def _headroom(limits: tuple[Limit, ...]) -> float:
    """The highest charge that passes none of the limits; below zero where even no charge would."""
    headroom = inf
    for limit in limits:
        if limit.field != "maxParallel":
            headroom = min(headroom, max(limit.most - limit.used, 0))
        elif limit.used >= limit.most:
            return -1
    return headroom


def full_matrix(state: SchedulerState, job: Job) -> Limit | None:
    matrix = state.accounts.matrix_limit(job)
    return matrix if matrix and matrix.excess(0) > 0 else None
