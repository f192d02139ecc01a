"""The smallest changes that would let a pending job run. Each is tried before it is suggested.

Edits of the job, such as dropping a constraint or asking for less, are tried against the free room: singly, then
in pairs, then in threes. A change that may displace other jobs, such as a higher priority or quota, goes through the
real planner on a copy of the cluster. A submitted job has no file to edit, so its edits are put as a new `run`.
The jobs of a matrix in the repo share one document, so an edit is tried on all of them.
"""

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
from reconciler.model.plan import Stop
from reconciler.model.quantities import format_cpu, format_percent, format_size
from reconciler.model.selectors import Requirement
from reconciler.model.taints import Taint, Toleration
from reconciler.model.value import MILLION
from reconciler.model.wanted_jobs import capped
from reconciler.planning import queries
from reconciler.planning.blockers import Blocker
from reconciler.planning.world import World
from reconciler.reports.forecast import what_if
from reconciler.reports.outlook import starts

_MOST_COMBINED = 3
_MOST_EDITS = 16
_MOST_SUGGESTED = 4

NodesFor = Callable[[Terms], list[str]]
"""The nodes on which the job would run with these terms."""


class _Edit(NamedTuple):
    apply: Callable[[Terms], Terms]
    describe: Callable[[list[str]], str]  # given the nodes that it opens up


def remedies(world: World, job: Job, blocker: Blocker) -> list[str]:
    """Changes that would start it now. Failing those, for a job that fits nowhere, edits that let it queue."""
    if blocker.limit and blocker.limit.field == "maxParallel":
        return [as_advice(job, f"raise maxParallel of {blocker.limit.owner} above {blocker.limit.most}")]
    if blocker.checkpoint_on:
        edited = replace(job, terms=replace(job.terms, checkpoint_every=None))
        text = as_advice(job, "remove `checkpointEvery`, to start from nothing on another node")
        return [*_if_it_starts(world, edited, world.desired, text), *_stronger_claims(world, job)]

    def starts_on(terms: Terms) -> list[str]:
        return queries.nodes_to_start_on(world, replace(job, terms=terms))

    def queues_for(terms: Terms) -> list[str]:
        return queries.usable_nodes(world, terms)

    if starts_on(job.terms):
        return []
    found: list[str] = []
    for text, terms in _smallest_edits(world, job.terms, starts_on)[:_MOST_SUGGESTED]:
        if _is_in_repo_matrix(job):  # the room may go to those before it
            found += _if_it_starts(world, replace(job, terms=terms), world.desired, text)
        else:
            found.append(as_advice(job, text))
    if queues_for(job.terms):
        found += _stronger_claims(world, job)
    elif not found:
        found += (
            as_advice(job, f"{each}; it would then queue for room")
            for each, _ in _smallest_edits(world, job.terms, queues_for)
        )
    return found[:_MOST_SUGGESTED]


def as_advice(job: Job, edit: str) -> str:
    """An edit of the job, in a form that its author can follow."""
    return f"cancel it, and in a new `run` {edit}" if job.owner else edit


def _is_in_repo_matrix(job: Job) -> bool:
    return bool(job.matrix and not job.owner)


def _smallest_edits(world: World, terms: Terms, nodes_for: NodesFor) -> list[tuple[str, Terms]]:
    """Each in words, with the terms that it gives."""
    edits = list(_edits(world, terms))[:_MOST_EDITS]
    for size in range(1, _MOST_COMBINED + 1):
        found = [
            ([edit.describe(nodes) for edit in chosen], edited)
            for chosen in combinations(edits, size)
            if (nodes := nodes_for(edited := _edited(terms, chosen)))
        ]
        found += (
            ([*(edit.describe(nodes_for(reduced)) for edit in chosen), text], reduced)
            for chosen in combinations(edits, size - 1)
            for text, reduced in _reductions(_edited(terms, chosen), nodes_for)
        )
        if found:
            return [(", and ".join(parts), result) for parts, result in found]
    return []


def _edited(terms: Terms, edits: Iterable[_Edit]) -> Terms:
    for edit in edits:
        terms = edit.apply(terms)
    return terms


def _edits(world: World, terms: Terms) -> Iterator[_Edit]:
    for cause, _, _ in queries.exclusions(world, terms)[0]:
        if isinstance(cause, Requirement) and cause in terms.constraints:
            yield _drop_constraint(world, cause)
        elif isinstance(cause, Taint):
            yield _tolerate(cause)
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
    def describe(nodes: list[str]) -> str:
        values = [queries.labels_of(world, node).get(requirement.key) for node in nodes]
        counts = Counter(sorted(each for each in values if each is not None))
        counts[f"no {requirement.key}"] = values.count(None)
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
        lambda nodes: f"tolerate the taint `{toleration}`: {counted(len(nodes), 'node')} could take it",
    )


def _reductions(terms: Terms, nodes_for: NodesFor) -> Iterator[tuple[str, Terms]]:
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

        def reduced_to(amount: int, field: str = field) -> Terms:
            if field == "replicas":
                return replace(terms, replicas=amount)
            return replace(terms, request=replace(request, **{field: amount}))

        amounts = range(step, getattr(terms if field == "replicas" else request, field), step)
        if fitting := bisect_left(amounts, True, key=lambda amount: not nodes_for(reduced_to(amount))):
            best = amounts[fitting - 1]
            yield f"ask for `{name}: {show(best)}`", reduced_to(best)


def _stronger_claims(world: World, job: Job) -> Iterator[str]:
    """A higher priority, within `maxPriority`; or a higher limit or quota."""
    desired = world.desired
    top = max(each.terms.priority for each in world.jobs.values() if each.project == job.project)
    raised = capped(desired, replace(job, terms=replace(job.terms, priority=top + 1)))
    if (priority := raised.terms.priority) > job.terms.priority:
        yield from _if_it_starts(world, raised, desired, as_advice(job, f"set `priority: {priority}`"))
    for field, name, group, gpus in queries.overruns(world, job):
        project, amount = desired.projects[name], gpus * MILLION
        if field == "limit":
            limit = project.limit and max(project.limit, amount)
            project = replace(project, limit=limit, group_limits=project.group_limits | {group: amount})
            text = f"raise the limit of {name} to {gpus}"
        elif amount > project.quota.get(group, 0):
            project = replace(project, quota=project.quota | {group: amount})
            text = f"raise the quota of {name} in {group} to {gpus}"
        else:
            continue
        yield from _if_it_starts(
            world, job, replace(desired, projects=desired.projects | {name: project}), text
        )


def _if_it_starts(world: World, job: Job, desired: DesiredState, text: str) -> Iterator[str]:
    """`job` or `desired` has been edited."""
    edited = [job]
    if _is_in_repo_matrix(job) and job.terms != world.jobs[job.id].terms:
        edited = [replace(each, terms=job.terms) for each in world.jobs.values() if each.matrix == job.matrix]
        text = f"for the whole matrix {job.matrix}, {text}"
    _, actions = what_if(world, replace(desired, content_hash=f"{world.content_hash}, edited"), *edited)
    if starts(job.id, actions):
        ids = {each.id for each in edited}
        victims = [each.job for each in actions if isinstance(each, Stop) and each.claimant in ids]
        yield f"{text}, which displaces {first_few(victims)}" if victims else text
