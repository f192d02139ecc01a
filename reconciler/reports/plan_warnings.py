"""A plan's warnings, such as of drift or a failed reset."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from reconciler.model.diagnostics import Diagnostic
from reconciler.model.jobs import project_of
from reconciler.model.names import counted, first_few, natural_key
from reconciler.model.observed import Observed
from reconciler.model.plan import Action, Plan, Start, Stop
from reconciler.planning import queries
from reconciler.planning.nodes.node_info import drifted_labels, unusable_gpus
from reconciler.planning.world import World
from reconciler.reports.health import health_warnings

_DISPLACING = ("reclaim", "priority", "drain")


def node_warnings(world: World) -> Iterator[str]:
    """What is wrong with the nodes now, and the plan will put right."""
    for name, report in world.reports.items():
        if (record := world.records.nodes.get(name)) is None:
            continue
        for key, found in sorted(drifted_labels(report, record).items()):
            now = "was removed" if found is None else f"was changed to {found}"
            yield f"drift on {name}: the label {key}={record.labels[key]} {now}; it is put back"
        if record.phase == "failed" and record.failure:
            yield f"the last reset of {name} failed ({record.failure.message}); it is tried again"


def remaining_warnings(
    world: World, forced_before: Collection[str] = (), actions: Collection[Action] = ()
) -> Iterator[str]:
    """What is still amiss once the plan is done. `forced_before` is `forced_preemptible` from before it."""
    displaced = {each.job for each in actions if isinstance(each, Stop) and each.reason in _DISPLACING}
    found = [
        (each, f"counts as preemptible: {project_of(each)}'s jobs that aren't no longer fit its quota")
        for each in queries.forced_preemptible(world) | displaced.intersection(forced_before)
    ]
    for job_id, requirement, nodes in queries.unmet_constraints(world):
        warning = f"keeps running on {first_few(nodes)}, which no longer matches `{requirement}`"
        found.append((job_id, warning))
    found += _on_unusable_gpus(world)
    found += (
        (each.job, f"starts without its working folder: {each.folder_left}")
        for each in actions
        if isinstance(each, Start) and each.folder_left
    )
    found.sort(key=lambda each: natural_key(each[0]))
    yield from (f"{job_id} {warning}" for job_id, warning in found if job_id in world.jobs)
    yield from health_warnings(world)
    unmanaged = [name for name, goal in world.goals.items() if not goal.pool and not goal.problem]
    if unmanaged := [name for name in unmanaged if not world.reports[name].retired]:
        yield f"in no pool, and left alone: {counted(len(unmanaged), 'node')} ({first_few(unmanaged)})"


def taint_warnings(before: Observed, after: World) -> Iterator[str]:
    """No report lists the Pods of DaemonSets, so a plan can't name those that a taint evicts."""
    if after.target.backend != "kubernetes":
        return
    tainted: defaultdict[str, list[str]] = defaultdict(list)
    for name, record in after.records.nodes.items():
        old = before.records.nodes.get(name)
        for taint in record.taints:
            if taint.effect == "NoExecute" and not (old and taint in old.taints):
                tainted[str(taint)].append(name)
    for text, nodes in sorted(tainted.items()):
        where = first_few(sorted(nodes, key=natural_key))
        yield f"the taint {text} on {where} also evicts the Pods of DaemonSets that don't tolerate it"


def unplaceable_jobs(plan: Plan, after: World, diagnostics: Iterable[Diagnostic]) -> Iterator[str]:
    """Jobs that none of the cluster's nodes could ever take, unless a diagnostic or a stop already shows that."""
    shown = {_job_of(each) for each in diagnostics if each.code in ("unschedulable", "stranded")}
    shown.update(each.job for each in plan.actions if isinstance(each, Stop))
    by_reason: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for each in plan.pending:
        if not each.placeable and shown.isdisjoint(
            (each.job, name := after.jobs[each.job].matrix or each.job)
        ):
            by_reason[each.reason][name] = None
    for reason, names in by_reason.items():
        yield f"{first_few(list(names))} would wait for ever: {reason}"


def without_disproved(
    diagnostics: tuple[Diagnostic, ...], plan: Plan, after: World
) -> tuple[Diagnostic, ...]:
    """Leaves out `validate`'s warning that no pool could take a job, where one of the cluster's nodes does."""
    if not any(each.code == "unschedulable" for each in diagnostics):
        return diagnostics

    def names(job_ids: Iterable[str]) -> set[str]:
        return {after.jobs[each].matrix or each for each in job_ids if each in after.jobs}

    placed = names(job_id for job_id, record in after.records.jobs.items() if record.attempt)
    placed |= names(each.job for each in plan.pending if each.placeable)
    placed -= names(each.job for each in plan.pending if not each.placeable)
    placed -= names(job_id for job_id, _, _ in queries.unmet_constraints(after))
    return tuple(each for each in diagnostics if each.code != "unschedulable" or _job_of(each) not in placed)


def _job_of(diagnostic: Diagnostic) -> str:
    return diagnostic.message.partition(": ")[0].rpartition(" ")[2]


def _on_unusable_gpus(world: World) -> Iterator[tuple[str, str]]:
    for name, report in world.reports.items():
        record = world.records.nodes.get(name)
        if (
            record
            and queries.has_unusable_gpus(world, name)
            and (causes := unusable_gpus(report, record, world.goals[name]))
        ):
            pieces = queries.gpu_pieces(world, name)
            for gpu in sorted(causes.keys() & range(len(pieces))):
                for each in pieces[gpu]:
                    if each.job and not each.stopping:
                        yield each.job, f"keeps running on GPU {gpu} of {name}, which is {causes[gpu]}"
