"""The smallest changes that would let a pending job run. Each is tried before it is suggested."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations
from typing import NamedTuple

from msgspec.structs import replace

from reconciler.model.desired import DesiredState
from reconciler.model.hardware import GIB
from reconciler.model.jobs import Job, Request, Terms
from reconciler.model.names import counted, first_few
from reconciler.model.plan import Start, Stop
from reconciler.model.quantities import format_cpu, format_percent, format_size
from reconciler.model.selectors import Requirement
from reconciler.model.taints import Taint, Toleration
from reconciler.model.value import MILLION
from reconciler.planning.world import World
from reconciler.reports.forecast import forecast
from reconciler.reports.obstacles import lasting_sieves
from reconciler.scheduling.eligibility import eligible_nodes, full_matrix
from reconciler.scheduling.placement import has_room

_MOST_AT_ONCE = 3
_MOST_EDITS = 16
_MOST_SUGGESTED = 4

Test = Callable[[Terms], int]
"""The nodes on which a job with these terms would run."""


class _Edit(NamedTuple):
    apply: Callable[[Terms], Terms]
    describe: Callable[[int], str]  # given the nodes that it opens up


def remedies(world: World, job: Job) -> list[str]:
    """Edits that would start it now. Failing those, for a job that fits nowhere, edits that let it queue."""
    state = world.state
    if matrix := full_matrix(state, job):
        return [f"raise maxParallel of {matrix.owner} above {matrix.most}"]
    if (queued := state.queue.get(job.id)) and queued.past.checkpoint_on:
        return [
            "remove `checkpointEvery`, to start from nothing on another node",
            *_changes_of_rank(world, job),
        ]
    held = {node for job_id, hold in state.holds.items() if job_id != job.id for node in hold.nodes}
    unheld = ~state.nodes.mask_of(held)

    def starts_on(terms: Terms) -> int:
        masks = (mask & unheld for mask in eligible_nodes(state, replace(job, terms=terms)))
        return sum(mask for mask in masks if has_room(state, terms, mask))

    def queues_for(terms: Terms) -> int:
        return sum(scope.mask for scope in state.nodes.scopes(terms).values())

    if starts_on(job.terms):
        return []
    found = _smallest_edits(world, job.terms, starts_on)
    if queues_for(job.terms):
        found += _changes_of_rank(world, job)
    elif not found:
        found += (
            f"{each}; it would then queue for room" for each in _smallest_edits(world, job.terms, queues_for)
        )
    return found[:_MOST_SUGGESTED]


def _smallest_edits(world: World, terms: Terms, test: Test) -> list[str]:
    edits = list(_edits(world, terms))[:_MOST_EDITS]
    for size in range(1, _MOST_AT_ONCE + 1):
        found = [
            [edit.describe(nodes) for edit in chosen]
            for chosen in combinations(edits, size)
            if (nodes := test(_edited(terms, chosen)))
        ]
        found += (
            [*(edit.describe(nodes) for edit in chosen), text]
            for chosen in combinations(edits, size - 1)
            for text, nodes in _reductions(_edited(terms, chosen), test)
        )
        if found:
            return [", and ".join(parts) for parts in found]
    return []


def _edited(terms: Terms, edits: Iterable[_Edit]) -> Terms:
    for edit in edits:
        terms = edit.apply(terms)
    return terms


def _edits(world: World, terms: Terms) -> Iterator[_Edit]:
    for sieve in lasting_sieves(world, terms):
        if not sieve.failing:
            continue
        if isinstance(sieve.cause, Requirement) and sieve.cause in terms.constraints:
            yield _drop_constraint(world, sieve.cause)
        elif isinstance(sieve.cause, Taint):
            yield _tolerate(sieve.cause)
    if terms.same_label:
        yield _Edit(
            lambda each: replace(each, same_label=""), lambda _: f"drop `sameLabel: {terms.same_label}`"
        )
    if not terms.preemptible:
        yield _Edit(lambda each: replace(each, preemptible=True), lambda _: "set `preemptible: true`")
    if terms.request.gpus:
        yield from _other_modes(terms.request)


def _other_modes(request: Request) -> Iterator[_Edit]:
    whole = Request(request.gpus, cpu=request.cpu, memory=request.memory)
    if request.mode != "whole":
        yield _ask_for("whole GPUs, with `gpus` alone", whole)
    if request.mode in ("whole", "mig"):
        yield _ask_for("`gpuMemory: 100%`", replace(whole, gpu_memory_share=MILLION))
    elif request.mode == "memory":
        yield _ask_for("`gpuCompute: 100%` too", replace(request, gpu_compute=MILLION))
    else:
        yield _ask_for("no `gpuCompute`", replace(request, gpu_compute=0))


def _ask_for(text: str, request: Request) -> _Edit:
    return _Edit(lambda terms: replace(terms, request=request), lambda _: f"ask for {text}")


def _drop_constraint(world: World, requirement: Requirement) -> _Edit:
    def describe(nodes: int) -> str:
        values = world.state.nodes.labels.values(requirement.key)
        counts = Counter({value: (mask & nodes).bit_count() for value, mask in sorted(values.items())})
        counts[f"no {requirement.key}"] = (nodes & ~sum(values.values())).bit_count()
        have = [
            f"{counted(n, 'node')} {'has' if n == 1 else 'have'} {value}"
            for value, n in counts.most_common()
            if n
        ]
        return f"drop `{requirement}`: {first_few(have)}"

    def apply(terms: Terms) -> Terms:
        return replace(terms, constraints=tuple(each for each in terms.constraints if each != requirement))

    return _Edit(apply, describe)


def _tolerate(taint: Taint) -> _Edit:
    toleration = Toleration(taint.key, taint.value or None)
    return _Edit(
        lambda terms: replace(terms, tolerations=(*terms.tolerations, toleration)),
        lambda nodes: (
            f"tolerate the taint `{toleration}`: {counted(nodes.bit_count(), 'node')} could take it"
        ),
    )


def _reductions(terms: Terms, test: Test) -> Iterator[tuple[str, int]]:
    """For each amount, the largest smaller one that would do."""
    request = terms.request
    for field, name, step, show in (
        ("replicas", "replicas", 1, str),
        ("gpus", "gpus", 1, str),
        ("gpu_memory", "gpuMemory", GIB, format_size),
        ("gpu_memory_share", "gpuMemory", MILLION // 100, format_percent),
        ("gpu_compute", "gpuCompute", MILLION // 100, format_percent),
        ("cpu", "cpu", 1000, format_cpu),
        ("memory", "memory", GIB, format_size),
    ):

        def nodes_at(amount: int, field: str = field) -> int:
            if field == "replicas":
                return test(replace(terms, replicas=amount))
            return test(replace(terms, request=replace(request, **{field: amount})))

        amounts = range(step, getattr(terms if field == "replicas" else request, field), step)
        if fitting := bisect_left(amounts, True, key=lambda amount: not nodes_at(amount)):
            best = amounts[fitting - 1]
            yield f"ask for `{name}: {show(best)}`", nodes_at(best)


def _changes_of_rank(world: World, job: Job) -> Iterator[str]:
    """These may displace others, so each goes through the real planner."""
    desired, project = world.desired, world.desired.projects[job.project]
    top = max(each.terms.priority for each in world.jobs.values() if each.project == job.project)
    raised = replace(job, terms=replace(job.terms, priority=top + 1))
    yield from _if_it_starts(
        world, job, replace(desired, jobs=desired.jobs | {job.id: raised}), f"set `priority: {top + 1}`"
    )
    for group, scope in world.state.nodes.scopes(job.terms).items():
        account = world.state.accounts.by_project[job.project][group]
        for limit in account.limits:
            if limit.used + scope.charge > limit.most:
                needed = -(-(limit.used + scope.charge) // world.state.unit)
                owner = desired.projects[limit.owner]
                lifted = replace(
                    owner,
                    limit=owner.limit and max(owner.limit, needed * MILLION),
                    group_limits=owner.group_limits | {group: needed * MILLION},
                )
                edited = replace(desired, projects=desired.projects | {owner.name: lifted})
                yield from _if_it_starts(world, job, edited, f"raise the limit of {owner.name} to {needed}")
        needed = -(-(account.used + scope.charge) // world.state.unit)
        if needed * MILLION > project.quota.get(group, 0):
            richer = replace(project, quota=project.quota | {group: needed * MILLION})
            edited = replace(desired, projects=desired.projects | {project.name: richer})
            yield from _if_it_starts(
                world, job, edited, f"raise the quota of {project.name} in {group} to {needed}"
            )


def _if_it_starts(world: World, job: Job, edited: DesiredState, text: str) -> Iterator[str]:
    edited = replace(edited, content_hash=f"{world.content_hash}, edited")
    actions = forecast(edited, world.observed(), world.now).plan.actions
    if any(isinstance(each, Start) and each.job == job.id for each in actions):
        victims = [each.job for each in actions if isinstance(each, Stop) and each.claimant == job.id]
        yield f"{text}, which displaces {first_few(victims)}" if victims else text
